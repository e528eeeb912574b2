"""Finds a model by its preset's name, or reads its shape from a Hugging Face config.json."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from shoal._files import read_text
from shoal._names import Names, parse_bool, printable, quoted, suggest_choices
from shoal.errors import UsageError
from shoal.units import MIB
from shoal.workloads._model import PRESETS, Model
from shoal.workloads._plan import MAX_LAYERS, is_whole_number

_PRESET_NAMES = Names(PRESETS, mixtral="mixtral-8x7b")
# These model types tie the head to the embedding by default, so their configs leave tie_word_embeddings out.
_TIED = {"gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "starcoder2", "bert", "roberta"}
# These types have an MLP of two matrices. The types that match _GATED are known to have three, as Llama does.
_UNGATED = _TIED | {"gptj", "gpt_neox", "phi", "nemotron"}
_GATED = re.compile("llama|mistral|mixtral|qwen2|qwen3|deepseek|gemma|phi3|olmo|granite|kimi_k2")
# If a key that matches this is not 1, only some layers have experts.
_MOE_PERIOD = re.compile("interleave_moe_layer_step|expert_layer_period|decoder_sparse_step|moe_layer_freq")
_OTHER_LAYERS = re.compile("mamba|hybrid|^linear_|^(ffn|attn)_config$|^mlp_only_layers$")


class _Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = from_json(read_text(path, MIB))
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"{path}: not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise UsageError(f"{path}: not a model's config.json, which is an object")
        inner = content.get("text_config")
        merged = content | inner if isinstance(inner, dict) else content
        self.values: dict[str, Any] = {key.strip().lower(): value for key, value in merged.items()}

    def number(self, *keys: str, default: int | None = None, maximum: int = 1 << 24) -> int:
        """Returns the value of the first of `keys` that is set, since model types use different keys."""
        for key in keys:
            if (value := self.values.get(key)) is None:
                continue
            text, minimum = str(value).strip().removesuffix(".0"), 1 if default is None else 0
            if not is_whole_number(text, minimum, maximum):
                problem = f"{quoted(value)} is not a whole number from {minimum} to {maximum}"
                raise UsageError(f"{self.path}: {key}: {problem}")
            return int(text) or default or 0
        if default is None:
            raise UsageError(
                f"{self.path}: it has no {' or '.join(keys)}; is it a transformer's config.json?"
            )
        return default


def _refuse_unknown_layers(config: _Config, experts: int) -> None:
    """Raises for keys that describe layers which `Model` lacks. Ignoring them would give a different model."""
    for key, value in config.values.items():
        is_unread = not experts and re.search("moe|expert", key)
        if value and (is_unread or _OTHER_LAYERS.search(key) or (_MOE_PERIOD.fullmatch(key) and value != 1)):
            raise UsageError(f"{config.path}: {quoted(key)} describes layers that Shoal cannot derive")


def _read_model(path: Path, notes: list[str]) -> Model:
    config = _Config(path)
    number, get = config.number, config.values.get
    model_type = str(get("model_type", "")).strip().lower()
    if get("is_encoder_decoder") is True:
        raise UsageError(
            f"{path}: is_encoder_decoder is true, and only models with one stack of layers are known"
        )
    hidden = number("hidden_size", "n_embd", "d_model")
    heads = number("num_attention_heads", "n_head", "n_heads")
    ffn = number("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
    experts = number("n_routed_experts", "num_local_experts", "num_experts", default=0)
    _refuse_unknown_layers(config, experts)
    if model_type not in _UNGATED and not _GATED.match(model_type):
        notes.append(
            f"the model_type {quoted(model_type)} is not known, so its layers are taken to be like Llama's"
        )
    is_multi_query = get("multi_query") is True and not get("new_decoder_architecture")
    expert_ffn = number("moe_intermediate_size", default=ffn) if experts else 0
    kv_rank, rope_dim = number("kv_lora_rank", default=0), number("qk_rope_head_dim", default=0)
    even_split = max(hidden // heads, 1)
    head_dim = number("qk_nope_head_dim") + rope_dim if kv_rank else number("head_dim", default=even_split)
    tied = get("tie_word_embeddings", model_type in _TIED or model_type.startswith("gemma"))
    return Model(
        name=printable(path.resolve().parent.name if path.name == "config.json" else path.stem),
        layers=number("num_hidden_layers", "n_layer", "num_layers", "n_layers", maximum=MAX_LAYERS),
        hidden=hidden,
        heads=heads,
        kv_heads=1 if is_multi_query else number("num_key_value_heads", "num_kv_heads", default=heads),
        head_dim=head_dim,
        ffn=ffn,
        vocab=number("vocab_size"),
        gated=model_type not in _UNGATED,
        tied=parse_bool(tied if isinstance(tied, bool) else str(tied), f"{path}: tie_word_embeddings"),
        experts=experts,
        top_k=number("num_experts_per_tok", "experts_per_token", maximum=experts) if experts else 0,
        expert_ffn=expert_ffn,
        shared_ffn=number(
            "shared_expert_intermediate_size", default=number("n_shared_experts", default=0) * expert_ffn
        ),
        dense_layers=number("first_k_dense_replace", default=0),
        kv_rank=kv_rank,
        q_rank=number("q_lora_rank", default=0),
        rope_dim=rope_dim if kv_rank else 0,
        value_dim=number("v_head_dim") if kv_rank else 0,
    )


def find_model(text: str, notes: list[str]) -> Model:
    """Warnings for the user are appended to `notes`."""
    if preset := _PRESET_NAMES.find(text):
        return PRESETS[preset]
    path = Path(text[:4000])
    if not os.path.exists(path):
        raise UsageError(
            f"--model: {quoted(text)} is neither a config.json nor a preset; {suggest_choices(text, PRESETS)}"
        )
    return _read_model(path / "config.json" if path.is_dir() else path, notes)
