"""Finds a model by its preset's name, or reads its shape from a Hugging Face config.json."""

import re
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from shoal._files import read_text
from shoal._names import Names, advice, is_on, printable, quoted
from shoal.errors import UsageError
from shoal.units import MIB
from shoal.workloads._model import PRESETS, Model

MAX_LAYERS = 10_000
_PRESET_NAMES = Names(PRESETS, mixtral="mixtral-8x7b")
_UNGATED = frozenset(
    {
        "gpt2",
        "gptj",
        "gpt_neo",
        "gpt_neox",
        "gpt_bigcode",
        "opt",
        "bloom",
        "falcon",
        "mpt",
        "phi",
        "starcoder2",
    }
    | {"bert", "roberta", "nemotron"}
)
# Their configs leave the key out.
_TIED = frozenset(
    {"gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "starcoder2", "bert", "roberta"}
)


_GATED = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "deepseek",
    "gemma",
    "phi3",
    "olmo",
    "granite",
    "kimi_k2",
)
# Where one of these is not 1, only some layers have experts.
_EXPERT_PERIODS = (
    "interleave_moe_layer_step",
    "expert_layer_period",
    "decoder_sparse_step",
    "moe_layer_freq",
)
_OTHER_LAYERS = re.compile("mamba|hybrid|^linear_|^(ffn|attn)_config$|^mlp_only_layers$")


class _Config:
    def __init__(self, path: Path) -> None:
        self._path = path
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

    def number(self, *keys: str, default: int | None = None, most: int = 1 << 24) -> int:
        """Of the first of `keys` that is set. Families of models differ in their names."""
        for key in keys:
            if (value := self.values.get(key)) is None:
                continue
            text, least = str(value).strip().removesuffix(".0"), 1 if default is None else 0
            if not (text.isascii() and text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
                raise UsageError(
                    f"{self._path}: {key}: {quoted(value)} is not a whole number from {least} to {most}"
                )
            return int(text) or default or 0
        if default is None:
            raise UsageError(
                f"{self._path}: it has no {' or '.join(keys)}; is it a transformer's config.json?"
            )
        return default


def _check_layout(config: _Config, path: Path, experts: int) -> None:
    """A key that is passed over would silently make it another model."""
    for key, value in config.values.items():
        is_unread = not experts and re.search("moe|expert", key)
        if value and (is_unread or _OTHER_LAYERS.search(key) or (key in _EXPERT_PERIODS and value != 1)):
            raise UsageError(f"{path}: {quoted(key)} describes layers that Shoal cannot derive")


def _read_model(path: Path, notes: list[str]) -> Model:
    config = _Config(path)
    number, family = config.number, str(config.values.get("model_type", "")).strip().lower()
    if config.values.get("is_encoder_decoder") is True:
        raise UsageError(
            f"{path}: is_encoder_decoder is true, and only models with one stack of layers are known"
        )
    hidden, heads = (
        number("hidden_size", "n_embd", "d_model"),
        number("num_attention_heads", "n_head", "n_heads"),
    )
    ffn = number("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
    experts = number("n_routed_experts", "num_local_experts", "num_experts", default=0)
    _check_layout(config, path, experts)
    if family not in _UNGATED and not family.startswith(_GATED):
        notes.append(
            f"the model_type {quoted(family)} is not known, so its layers are taken to be like Llama's"
        )
    has_one_key_head = config.values.get("multi_query") is True and not config.values.get(
        "new_decoder_architecture"
    )
    expert_ffn = number("moe_intermediate_size", default=ffn) if experts else 0
    kv_rank, rope_dim = number("kv_lora_rank", default=0), number("qk_rope_head_dim", default=0)
    head_dim = (
        number("qk_nope_head_dim") + rope_dim
        if kv_rank
        else number("head_dim", default=max(hidden // heads, 1))
    )
    tied = config.values.get("tie_word_embeddings", family in _TIED or family.startswith("gemma"))
    return Model(
        name=printable(path.resolve().parent.name if path.name == "config.json" else path.stem),
        layers=number("num_hidden_layers", "n_layer", "num_layers", "n_layers", most=MAX_LAYERS),
        hidden=hidden,
        heads=heads,
        kv_heads=1 if has_one_key_head else number("num_key_value_heads", "num_kv_heads", default=heads),
        head_dim=head_dim,
        ffn=ffn,
        vocab=number("vocab_size"),
        gated=family not in _UNGATED,
        tied=is_on(tied if isinstance(tied, bool) else str(tied), f"{path}: tie_word_embeddings"),
        experts=experts,
        top_k=number("num_experts_per_tok", "experts_per_token", most=experts) if experts else 0,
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
    if preset := _PRESET_NAMES.find(text):
        return PRESETS[preset]
    path = Path(text[:4000])
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError:
        is_folder = exists = False
    if not exists:
        raise UsageError(
            f"--model: {quoted(text)} is neither a config.json nor a preset; {advice(text, PRESETS)}"
        )
    return _read_model(path / "config.json" if is_folder else path, notes)
