"""Fine-tunes distilgpt2 with Accelerate, on CPUs. It knows nothing of Shoal.

torchrun --nproc-per-node 2 examples/fine_tune.py [STEPS]
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
FISH = ["Herring", "Sardines", "Anchovies", "Mackerel", "Minnows", "Sprats"]
PLACES = ["near the reef", "under the ice", "in the bay", "along the coast"]


def main(steps: int) -> None:
    accelerator = Accelerator(cpu=True)
    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    text = " ".join(f"{fish} swim in a shoal {place}, and turn as one." for place in PLACES for fish in FISH)
    tokens = torch.tensor(tokenizer(text).input_ids)
    windows = tokens.unfold(0, 16, 2)[: 2 * steps * accelerator.num_processes]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(windows, 2, shuffle=True))
    model.train()
    for step, batch in enumerate(batches):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses = accelerator.gather(loss.detach())
        accelerator.print(f"step {step}: loss {losses.mean():.6f}")
    accelerator.end_training()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8)
