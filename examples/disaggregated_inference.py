"""Prefill in one process and decode in another, with the paged KV cache moved between them.

    python examples/disaggregated_inference.py "The capital of France is" "Once upon a time"

It needs `transformers`. At the end it checks that one process gives the same tokens.
"""

import argparse
import json
import multiprocessing
import random
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from shoal.p2p import Agent, Blocks, Notification, Region

PAGE_TOKENS, PAGES = 16, 128


class PagedCache:
    """For each layer, keys and values in pages. A request's pages are wherever there was room."""

    def __init__(self, config: Any, seed: int) -> None:
        heads = config.num_attention_heads
        self.pool = torch.zeros(
            config.num_hidden_layers, 2, PAGES, PAGE_TOKENS, heads, config.hidden_size // heads
        )
        self.free = random.Random(seed).sample(range(PAGES), PAGES)

    def allocate(self, tokens: int) -> list[int]:
        return [self.free.pop() for _ in range(0, tokens, PAGE_TOKENS)]

    def blocks(self, region: Region, pages: list[int]) -> Blocks:
        """Those pages of every layer's keys and values, in this pool or in a peer's."""
        numbers = torch.arange(self.pool.shape[:3].numel()).view(-1, PAGES)[:, pages]
        return region.split(self.pool[0, 0, 0].nbytes)[numbers]

    @staticmethod
    def _slots(pages: list[int], tokens: int) -> torch.Tensor:
        return (torch.tensor(pages)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()[:tokens]

    def store(self, pages: list[int], cache: DynamicCache) -> None:
        slots = self._slots(pages, cache.get_seq_length())
        for pool, layer in zip(self.pool.flatten(2, 3), cache.layers, strict=True):
            pool[:, slots] = torch.cat([layer.keys, layer.values]).transpose(1, 2)

    def load(self, pages: list[int], tokens: int) -> DynamicCache:
        cache = DynamicCache()
        for index, pool in enumerate(self.pool.flatten(2, 3)):
            cache.update(*pool[:, self._slots(pages, tokens)].transpose(1, 2).split(1), index)
        return cache


def load(name: str) -> tuple[Any, Any]:
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)


def prefill(name: str, prompts: list[str], pipe: Connection) -> None:
    model, tokenizer = load(name)
    cache = PagedCache(model.config, seed=1)
    with Agent("prefill") as agent:
        agent.register(cache.pool, "kv")
        pipe.send_bytes(agent.metadata())
        decoder = agent.add_peer(pipe.recv_bytes())
        for prompt in prompts:
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            output = model(ids, past := DynamicCache())
            cache.store(pages := cache.allocate(ids.shape[1]), past)
            request = {"pages": pages, "tokens": ids.shape[1], "first": int(output.logits[0, -1].argmax())}
            agent.notify(decoder, json.dumps(request))
            # This comes only once the decoder has its copy.
            (done,) = agent.notifications(timeout=600)
            cache.free += json.loads(done.message)


def next_request(agent: Agent, prefiller: BaseProcess) -> Notification:
    while not (news := agent.notifications(timeout=0.2)):
        if not prefiller.is_alive():
            raise SystemExit("the prefill process has failed")
    return news[0]


def decode(model: Any, agent: Agent, cache: PagedCache, news: Notification, new_tokens: int) -> list[int]:
    request = json.loads(news.message)
    pages = cache.allocate(request["tokens"])
    local = cache.blocks(agent.regions["kv"], pages)
    remote = cache.blocks(agent.peers[news.sender]["kv"], request["pages"])
    agent.read(local, remote, notify=json.dumps(request["pages"])).wait()
    print(f"moved {len(local)} blocks, {local.nbytes} bytes, by {agent.peers[news.sender].link}")
    past, tokens = cache.load(pages, request["tokens"]), [request["first"]]
    cache.free += pages
    while len(tokens) < new_tokens:
        tokens.append(int(model(torch.tensor([tokens[-1:]]), past).logits[0, -1].argmax()))
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "prompts", nargs="*", default=["A shoal of fish moves as one body, because each fish"]
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="of the GPT-2 family")
    parser.add_argument("--new-tokens", type=int, default=20)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    prefiller = context.Process(target=prefill, args=(options.model, options.prompts, far_end), daemon=True)
    prefiller.start()
    far_end.close()

    model, tokenizer = load(options.model)
    most = min(model.config.max_position_embeddings - options.new_tokens, PAGES * PAGE_TOKENS)
    if not all(1 <= len(tokenizer(prompt).input_ids) <= most for prompt in options.prompts):
        parser.error(f"with {options.new_tokens} new tokens, each prompt must have 1 to {most} tokens")
    cache = PagedCache(model.config, seed=2)
    with Agent("decode") as agent:
        agent.register(cache.pool, "kv")
        agent.add_peer(pipe.recv_bytes())
        pipe.send_bytes(agent.metadata())
        for prompt in options.prompts:
            tokens = decode(model, agent, cache, next_request(agent, prefiller), options.new_tokens)
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            alone = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=len(tokens),
                eos_token_id=None,
            )
            if tokens != alone[0, ids.shape[1] :].tolist():
                raise SystemExit("one process gives other tokens")
            print(f"{prompt + tokenizer.decode(tokens)!r}\nthe same {len(tokens)} tokens as in one process")
    prefiller.join()


if __name__ == "__main__":
    main()
