"""Tensor-parallel decoding of Hugging Face's GPT-2, on Shoal and gloo. Run it under torchrun.

The layers are split as in Megatron and vLLM, with one all_reduce after each attention block and each MLP.
"""

from functools import partial

import torch
import torch.distributed as dist
from harness import Batch, heading, race, ratio, row
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel

MODEL, PROMPT, NEW_TOKENS = "openai-community/gpt2", "A school of fish swims together because", 16


def own_part(whole: Tensor, dim: int, fused: int = 1) -> nn.Parameter:
    parts = [each.chunk(dist.get_world_size(), dim)[dist.get_rank()] for each in whole.chunk(fused, dim)]
    return nn.Parameter(torch.cat(parts, dim))


def split_columns(layer: nn.Module, fused: int = 1) -> None:
    layer.weight, layer.bias = own_part(layer.weight, 1, fused), own_part(layer.bias, 0, fused)
    layer.nf = len(layer.bias)


class Decoder:
    def __init__(self) -> None:
        self.model = GPT2LMHeadModel.from_pretrained(MODEL)
        self.prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
        self.generate(None)
        self.right = self.tokens
        for block in self.model.transformer.h:
            split_columns(block.attn.c_attn, fused=3)
            split_columns(block.mlp.c_fc)
            block.attn.split_size //= dist.get_world_size()
            for layer in (block.attn.c_proj, block.mlp.c_proj):
                layer.weight = own_part(layer.weight, 0)
                layer.bias *= dist.get_rank() == 0
                layer.register_forward_hook(lambda _, __, output: dist.all_reduce(output, group=self.group))

    def generate(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        self.tokens = self.model.generate(**self.prompt, **length, do_sample=False, pad_token_id=0)

    def on(self, group: dist.ProcessGroup) -> Batch:
        calls = [partial(self.generate, group)]
        return Batch(calls, lambda: None, lambda: self.tokens.equal(self.right), partial(dist.barrier, group))


@torch.no_grad()
def main() -> None:
    dist.init_process_group("shoal")
    decoder = Decoder()
    shoal, gloo = race(
        {name: decoder.on(dist.new_group(backend=name)) for name in ("shoal", "gloo")}
    ).values()
    heading(f"Tokens a second, {dist.get_world_size()} ranks", ["model", "Shoal", "gloo", "speed-up"])
    row([MODEL, f"{NEW_TOKENS / shoal:.3g}", f"{NEW_TOKENS / gloo:.3g}", ratio(gloo / shoal)])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
