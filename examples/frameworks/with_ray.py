"""python with_ray.py [BACKEND]"""

import sys
import tempfile
from pathlib import Path

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader, prepare_model
from task import Model, samples, summary
from torch.utils.data import DataLoader


def train(config: dict[str, str]) -> None:
    model = prepare_model(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in prepare_data_loader(DataLoader(samples(), batch_size=4)):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    if ray.train.get_context().get_world_rank() == 0:
        Path(config["result"]).write_text(summary(model))


ray.init(num_cpus=2, include_dashboard=False)
with tempfile.TemporaryDirectory() as folder:
    TorchTrainer(
        train,
        train_loop_config={"result": f"{folder}/result"},
        torch_config=TorchConfig(backend=sys.argv[1] if sys.argv[1:] else "shoal"),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=folder),
    ).fit()
    print(Path(folder, "result").read_text())
