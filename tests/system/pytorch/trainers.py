"""A few steps under each trainer, in a group that has been made first. Each gives the weights."""

import os
from functools import partial

import accelerate
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from tests.system.pytorch import models


def samples():
    return torch.randn(24, 13, generator=torch.Generator().manual_seed(1))


class Loss(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = models.network()

    def forward(self, x):
        return {"loss": self.network(x).square().mean()}

    def training_step(self, batch):
        return self(batch)["loss"]

    def validation_step(self, batch):
        self.log("score", self.global_rank + 1.0, sync_dist=True)  # a mean of an integer count

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(folder):
    strategy = DDPStrategy(
        process_group_backend=dist.get_backend(), cluster_environment=TorchElasticEnvironment()
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        default_root_dir=folder,
        **quiet,
    )
    trainer.fit(model := Loss(), DataLoader(samples(), 4), DataLoader(samples(), 4))
    assert trainer.callback_metrics["score"] == 1.5
    return model.parameters()


def with_accelerate(folder):
    accelerator, model = accelerate.Accelerator(cpu=True), Loss()
    model, optimizer, batches = accelerator.prepare(
        model, model.configure_optimizers(), DataLoader(samples(), 4)
    )
    for batch in batches:
        accelerator.backward(loss := model(batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    losses = accelerator.gather(loss.detach())
    assert len(losses) == 2
    return [losses, accelerator.reduce(loss.detach(), "mean"), *model.parameters()]


def with_transformers(folder):
    arguments = TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=4, use_cpu=True, report_to=[]
    )
    assert arguments.world_size == 2
    Trainer(model := Loss(), arguments, train_dataset=[{"x": x} for x in samples()]).train()
    return model.parameters()


def compiled_ddp(folder):
    model = DistributedDataParallel(models.network())
    return models.train(torch.compile(model, backend="aot_eager"))[4:]


def compiled_calls(folder):
    def calls(x):
        dist.all_reduce(x := x + dist.get_rank())
        work = dist.all_reduce(x := x * 2, async_op=True)
        work.wait()
        dist.broadcast(x := x + dist.get_rank(), 1, async_op=True).get_future().wait()
        dist.barrier()
        return x + 1

    result = torch.compile(calls, backend="aot_eager")(torch.ones(2))
    assert result.tolist() == [14, 14]  # (3 * 2 * 2 + 1) + 1

    def in_one_graph(x):
        dist.all_reduce(x := x + dist.get_rank())
        dist.all_gather_single(whole := torch.empty(4), x)
        return whole + 1

    return [result, torch.compile(in_one_graph, backend="aot_eager", fullgraph=True)(result)]


def run(program, folder):
    os.environ.update(LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    accelerate.state.AcceleratorState._reset_state(True)  # It remembers the last group.
    torch.compiler.reset()
    results = models.run(program, f"{folder}/{dist.get_backend()}")
    untrained = next(models.network().parameters()).detach().numpy()
    assert not any(
        x.shape == untrained.shape and (x == untrained).all() for x in results[program.__name__]
    )
    return results


def programs(folder):
    each = (with_lightning, with_accelerate, with_transformers, compiled_ddp, compiled_calls)
    return [partial(run, program, folder) for program in each]
