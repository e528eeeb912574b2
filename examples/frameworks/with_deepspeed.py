"""torchrun --nproc-per-node 2 with_deepspeed.py [BACKEND]"""

import sys

import deepspeed
import torch
from task import Model, samples, summary

deepspeed.init_distributed(dist_backend=sys.argv[1] if sys.argv[1:] else "shoal")
model = Model()
engine, _, batches, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
    training_data=samples(),
    config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}},
)
for batch in batches:
    engine.backward(engine(**batch)["loss"])
    engine.step()
if engine.global_rank == 0:
    print(summary(model))
