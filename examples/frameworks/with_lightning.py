"""torchrun --nproc-per-node 2 with_lightning.py [BACKEND]"""

import sys

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from task import Model, samples, summary
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


strategy = DDPStrategy(process_group_backend=sys.argv[1] if sys.argv[1:] else "shoal")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, barebones=True)
trainer.fit(module := Module(), DataLoader(samples(), batch_size=4))
trainer.print(summary(module))
