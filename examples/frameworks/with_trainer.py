"""SHOAL_REPLACE=gloo torchrun --nproc-per-node 2 with_trainer.py"""

import tempfile

from task import Model, samples, summary
from transformers import Trainer, TrainingArguments

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", report_to=[], save_strategy="no")
    trainer = Trainer(Model(), arguments, train_dataset=samples())
    trainer.train()
if trainer.is_world_process_zero():
    print(summary(trainer.model))
