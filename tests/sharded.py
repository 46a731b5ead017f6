"""FSDP2 scenarios. `launch` runs them on two ranks; so does `python -m tests.sharded NAME`, to debug one.

In one process a scenario shards nothing and takes the whole global batch, and is its own reference.
"""

import os
import sys
import tempfile
import traceback
from datetime import timedelta
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict  # Once, before the ranks are forked.
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_ctc import CDAN, CTC, MMD, DomainAdaptation
from lightning_ctc.distributed import rank, world_size
from tests.helpers import CLASSES, FEATURES, WIDTH, blobs, fit, loader, sgd
from tests.processes import apart

TIMEOUT, ROWS = timedelta(seconds=30), 48


class Net(nn.Module):
    """Three classes do not divide between two ranks, so the head's shards are uneven."""

    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm1d if norm else nn.Identity
        self.first = nn.Sequential(nn.Linear(WIDTH, FEATURES), nn.Tanh())
        self.second = nn.Sequential(nn.Linear(FEATURES, FEATURES), middle(FEATURES), nn.Tanh())
        self.head = nn.Linear(FEATURES, CLASSES)
        self.scale = nn.Parameter(torch.ones(FEATURES))
        self.recomputes = False

    def forward(self, x, labels=None):
        hidden = self.first(x) * self.scale
        hidden = hidden + (
            checkpoint(self.second, hidden, use_reentrant=False) if self.recomputes else self.second(hidden)
        )
        logits = self.head(hidden * self.scale)
        return logits if labels is None else F.cross_entropy(logits, labels)


#: What is passed to `fully_shard`, in order.
LAYOUTS = {
    "nested": lambda model, net: [net.first, net.second, net.head, net],
    "whole": lambda model, net: [net],
    "root": lambda model, net: [net.first, net.second, model],
    "grouped": lambda model, net: [net.first, [net.second, net.head], net],
    "incomplete": lambda model, net: [net.first, net.second],
}


class Sharded(L.LightningModule):
    def __init__(self, layout="nested", loss=None, norm=False, recomputes=False, **sharding):
        super().__init__()
        self.net, self.layout, self.sharding = Net(norm), layout, sharding
        self.net.recomputes, self.loss = recomputes, loss or usual_loss

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for part in LAYOUTS[self.layout](self, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"], **self.sharding)

    def forward(self, *args):
        return self.net(*args)

    def training_step(self, batch, batch_idx):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


class Validated(Sharded):
    """Validation leaves the outermost module's weights gathered, just before the bias is corrected."""

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def val_dataloader(self):
        return source()


def usual_loss(model, x, y):
    return F.cross_entropy(model(x).float(), y)


def loss_inside(model, x, y):
    return model(x, y)


def loss_by_hand(model, x, y):
    return -model(x).log_softmax(1).gather(1, y[:, None]).mean()


def source():
    """Each rank's batch is its share of one process's."""
    parts = [torch.cat([rows.chunk(world_size())[rank()] for rows in x.split(ROWS)]) for x in blobs([32] * 3)]
    return loader(*parts, batch_size=ROWS // world_size())


def target(shift=1.5):
    return loader(blobs([64, 24, 8], shift=shift, seed=1)[0], batch_size=ROWS // world_size())


def fsdp(**options):
    return ModelParallelStrategy(**{"data_parallel_size": 2, "tensor_parallel_size": 1, "timeout": TIMEOUT} | options)


def train(model, adapt, *callbacks, strategy=fsdp, batches=source, **options):
    ranks = {"strategy": strategy(), "devices": 2} if world_size() > 1 else {}
    options = {"max_steps": 3, "use_distributed_sampler": False, "enable_checkpointing": bool(callbacks)} | options
    fit(model, adapt, *callbacks, source=batches(), **ranks, **options)
    weights = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in model.state_dict().items()}
    # The defaults' losses have no parameters, and remember rows in rank order, which is no part of the result.
    state = adapt.state_dict()["objective"] if adapt.diagnosis is None else {}
    ours = {name: x for name, x in state.items() if name.startswith("losses") and x.ndim == 2}
    return {"model": weights, "ours": ours, "prior": adapt.target_prior, "interval": adapt.target_prior_interval}


def using(*losses, **options):
    return DomainAdaptation(target(), losses=list(losses), optimizer=sgd, seed=0, **options)


def defaults(action, model):
    adapt = DomainAdaptation(target(0.0 if action == "correct" else 1.5), seed=0)
    found = train(model, adapt)
    assert adapt.diagnosis.action == action, adapt.diagnosis
    assert action != "correct" or adapt.state_dict()["correction"]["shifts"]
    return found


def resumed(make_adapt, folder, **strategy):
    """Two ranks end their run after an epoch, and go on from its checkpoint. One process never stops."""
    # Under `max_steps`, Lightning itself would resume in the middle of the finished epoch.
    options = {"strategy": partial(fsdp, **strategy), "max_epochs": 2, "max_steps": -1}
    if world_size() == 1:
        return train(Sharded(), make_adapt(), **options)
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    train(Sharded(), make_adapt(), saving, Stopping(), **options)
    assert os.path.isdir(saving.best_model_path) == strategy.get("save_distributed_checkpoint", True)
    return train(Sharded(), make_adapt(), ckpt_path=saving.best_model_path, **options)


class Stopping(L.Callback):
    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = trainer.global_step == 2


class OneBatch(IterableDataset):
    """In a sample of the target, the second rank gets nothing."""

    def __iter__(self):
        yield blobs([16, 6, 2], seed=1)[0]


def streamed(strategy):
    return train(Sharded(), DomainAdaptation(DataLoader(OneBatch(), None), seed=0), strategy=strategy, max_steps=2)


def uneven(strategy):
    """Tracing takes more backward passes on the rank with more rows."""
    batches = [tuple(x[: (20, 3)[rank()]] for x in blobs([8] * 3, seed=rank()))]
    return train(Sharded(), using(MMD()), strategy=strategy, batches=lambda: DataLoader(batches, None), max_steps=2)


def joint(strategy):
    adapt = using(CTC(), batch_norm="joint")
    found = train(Sharded(norm=True, reshard_after_forward=True), adapt, strategy=strategy, max_steps=2)
    assert adapt.state_dict()["batch_norm"] == "joint"
    return found


def beside_ddp(scenario):
    """For what no single process equals. tests/test_distributed.py vouches for DDP."""
    return scenario(fsdp), scenario(partial(DDPStrategy, timeout=TIMEOUT, broadcast_buffers=False))


def refusal(work):
    try:
        work()
    except (RuntimeError, FloatingPointError, ValueError) as error:
        return str(error)
    return "Nothing was refused."


def shrinking(model, x, y):
    model.net.first[0].weight.detach().mul_(0.9)
    return usual_loss(model, x, y)


def peeking(model, x, y):
    return F.cross_entropy(model(x + y[:, None]), y)


class Spoiling(L.Callback):
    """Only the second rank's shard."""

    def on_train_epoch_end(self, trainer, model):
        model.net.head.weight.detach().to_local().mul_(torch.nan if rank() else 1.0)


FREED = {"reshard_after_forward": True}
LIKE_ONE_PROCESS = {
    "sharpened": lambda: defaults("sharpen", Sharded()),
    "corrected": lambda: defaults("correct", Validated("root")),
    "parameters": lambda: train(
        Sharded(), using(CTC(), CDAN()), gradient_clip_val=0.5, accumulate_grad_batches=2, max_steps=2
    ),
    "projection": lambda: train(Sharded("root"), using(CTC(components=4))),
    "features only": lambda: train(Sharded("whole", **FREED), using(MMD())),
    "loss inside": lambda: train(Sharded("nested", loss_inside, recomputes=True, **FREED), using(CDAN())),
    "loss by hand": lambda: train(Sharded("grouped", loss_by_hand, **FREED), using(CTC(), CDAN())),
    "resumed": lambda: resumed(lambda: using(CTC(), CDAN()), "parameters"),
    "resumed from one file, after correcting": lambda: resumed(
        lambda: DomainAdaptation(target(0.0), seed=0), "corrected", save_distributed_checkpoint=False
    ),
}
LIKE_DDP = {
    "joint": lambda: beside_ddp(joint),
    "uneven rows": lambda: beside_ddp(uneven),
    "an empty sample": lambda: beside_ddp(streamed),
}
#: Each with some words of its error.
REFUSED = {
    "tensor parallelism": lambda: train(Sharded(), using(), strategy=partial(ModelParallelStrategy, timeout=TIMEOUT)),
    "covers 'net.scale'": lambda: train(Sharded("incomplete"), using()),
    "changes sharded weights": lambda: train(Sharded(loss=shrinking), using(MMD())),
    "reach the output of the head": lambda: train(Sharded(loss=peeking), using(MMD())),
    "no checkpoint was written": lambda: train(
        Sharded(), using(MMD()), Spoiling(), ModelCheckpoint("spoiled"), max_steps=1
    ),
}
SCENARIOS = {
    **LIKE_ONE_PROCESS,
    **LIKE_DDP,
    "bfloat16": lambda: train(Sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16)), using(CTC(), CDAN())),
    **{words: partial(refusal, work) for words, work in REFUSED.items()},
}


def run_rank(names):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    found = {}
    try:
        for name in names:
            found[name] = SCENARIOS[name]()
    except Exception:
        # The ranks may now be out of step, so nothing more can run.
        found |= dict.fromkeys(set(names) - set(found), f"{name} failed:\n{traceback.format_exc()}")
    torch.save(found, f"rank_{rank()}.pt")


def launch(names):
    """What each rank ends each scenario with."""
    apart(run_rank, names, ranks=2)
    return [torch.load(f"rank_{number}.pt") for number in (0, 1)]


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        print(*launch(sys.argv[1:])[0].values())
