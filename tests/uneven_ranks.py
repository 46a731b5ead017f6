"""Run on two ranks: what differs between them is drawn at random, and each notes its collective calls."""

import random

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_ctc import CDAN, CTC, DomainAdaptation
from tests.helpers import blobs

STEPS = 6
DIFFERENCES = ("hooks", "padding", "soft labels", "batch sizes", "absent class", "uneven streams")
calls = []


class Synced(nn.BatchNorm1d):
    """It stands for SyncBatchNorm, which needs a GPU, and communicates on each call in training mode."""

    def forward(self, x):
        if self.training:
            calls.append("norm")
            output = super().forward(x)
            if output.requires_grad:
                output.register_hook(lambda _: calls.append("norm's gradient"))
            return output
        return super().forward(x)


class Net(L.LightningModule):
    def __init__(self, is_dense, mixes_at):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv1d(6, 8, 1), Synced(8), nn.ReLU(), nn.Conv1d(8, 8, 1), Synced(8), nn.ReLU())
        self.head, self.is_dense, self.mixes_at = nn.Linear(8, 3), is_dense, mixes_at

    def loss(self, batch, is_soft):
        features = self.body(batch[0]).mT
        if self.is_dense:
            return F.cross_entropy(self.head(features).mT, batch[1][:, None].expand(-1, features.shape[1]))
        return F.cross_entropy(self.head(features.mean(1)), 0.1 + 0.7 * F.one_hot(batch[1], 3) if is_soft else batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch, batch_idx in self.mixes_at)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch, False), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return zip(self.rows)


def one_run(train, recipe, seed, rank):
    kinds = random.Random(seed).sample(DIFFERENCES, 3)
    own = random.Random(2 * seed + rank)

    def differs(kind):
        return kind in kinds and rank == seed % 2

    def signals(rows, length):
        return rows[..., None].expand(-1, -1, length).clone()

    batches = []
    for step in range(STEPS):
        x, y = blobs([0 if differs("absent class") else 50, 50, 50], spread=0.5, seed=10 * step + rank)
        rows, length = (
            own.randint(40, 100) if "batch sizes" in kinds else 100,
            own.choice([3, 4, 4]) if differs("padding") else 4,
        )
        batches.append((signals(x[:rows], length), y[:rows]))
    target = signals(blobs([90, 60, 30], spread=0.5, shift=1.0, seed=1)[0], 4)
    target = DataLoader(Stream(target[: 100 + 80 * rank]) if "uneven streams" in kinds else list(zip(target)), 20)
    model = Net(recipe == "dense", own.sample(range(STEPS), 3) if differs("soft labels") else [])
    for module in model.modules() if differs("hooks") else ():
        module.register_forward_hook(lambda *_: None)
    adapt = DomainAdaptation(target, losses=[CTC(), CDAN()] if recipe == "ctc_cdan" else None)
    saving = ModelCheckpoint(f"{recipe}_{seed}", monitor="val_loss")
    train(
        model,
        adapt,
        saving,
        source=DataLoader(batches, None),
        validation=DataLoader(batches[:1], None),
        max_steps=STEPS,
        val_check_interval=3,
        enable_checkpointing=True,
    )
    return kinds, adapt.diagnosis.action


def every_run(train, rank):
    def noting(name, original):
        def noted(*args, **kwargs):
            tensors = [x for x in args if isinstance(x, torch.Tensor) and "object" not in name]
            calls.append((name, [(tuple(x.shape), str(x.dtype)) for x in tensors]))
            return original(*args, **kwargs)

        return noted

    for name in ("all_gather", "all_reduce", "broadcast", "all_gather_object", "broadcast_object_list", "barrier"):
        setattr(dist, name, noting(name, getattr(dist, name)))
    found = {}
    for seed, recipe in enumerate(["default", "ctc_cdan", "dense"] * 4):
        calls.clear()
        found[recipe, seed] = (*one_run(train, recipe, seed, rank), list(calls))
    return found
