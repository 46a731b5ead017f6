"""Small networks, trained from nothing on eighteen families of real data."""

from collections.abc import Sequence
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from families import CELLS, FAMILIES, GROUPS, make_pair
from methods import METHODS, callback_for, same_as_defaults
from scoring import score
from suite import Scores, Suite, Trial
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ctc import DomainAdaptation

BATCH = 64


class Network(L.LightningModule):
    """A family's layers, for rows like ``row``, and a head."""

    def __init__(self, family: str, row: Tensor, classes: int, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(*FAMILIES[family].layers(row), nn.Linear(64, classes))
        self.steps = FAMILIES[family].steps

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> dict[str, Any]:
        adam = torch.optim.Adam(self.parameters(), lr=0.002)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=self.steps)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}

    def fitted(self, source: Sequence[Tensor], adapt: DomainAdaptation | None = None) -> "Network":
        L.Trainer(max_steps=self.steps, accelerator="cpu", callbacks=adapt, barebones=True).fit(self, batches(source))
        return self

    @torch.no_grad()
    def logits(self, rows: Tensor) -> Tensor:
        return self.eval().layers(rows)


class Batches(TensorDataset):
    """Fetches a batch in one indexing operation: with these small models, loading would dominate."""

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(indices)]


def batches(data: Sequence[Tensor]) -> DataLoader:
    return DataLoader(Batches(*data), min(BATCH, len(data[0])), shuffle=True, drop_last=True, collate_fn=list)


def count_classes(*labels: Tensor) -> int:
    return 1 + int(torch.cat(labels).max())


def run(trial: Trial) -> Scores:
    if usual := same_as_defaults(trial):
        return usual
    source, (rows, truth) = (own.tensors for own in make_pair(trial.data, trial.cell, trial.seed))
    model = Network(trial.cell.family, rows[0], count_classes(source[1], truth), trial.seed)
    model.fitted(source, adapt := callback_for(trial.method, TensorDataset(rows), BATCH))
    return score(trial, lambda: model.logits(rows), truth, adapt)


SUITES = [Suite("wide", "small networks on 18 families, under four kinds of shift", CELLS, METHODS, run, GROUPS)]
