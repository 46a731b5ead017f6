"""Twelve real regression pairs. Even seeds use BatchNorm, and odd ones LayerNorm."""

from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from scipy.io import loadmat
from suite import Cell, Scores, Suite, Trial
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ctc import DomainAdaptation

STEPS = 400
#: One name by itself is WiFi's own pair, or else a domain whose other half is the target, with mostly high labels.
PAIRS = {
    "wifi": "t1t2 t2t3 hallway1 hallway2",
    "air": "dingling_winter>guanyuan_summer gucheng_summer>gucheng_winter "
    "guanyuan_winter>dingling_winter gucheng_winter",
    "bikes": "summer_2011>winter_2012 winter_2011>summer_2011 autumn_2011>autumn_2012 summer_2012",
}


class Regressor(L.LightningModule):
    def __init__(self, width: int, norm: type[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.25), nn.Linear(width, 64), norm(64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.mse_loss(self.layers(batch[0])[:, 0], batch[1])

    def configure_optimizers(self) -> object:
        optimizer = torch.optim.Adam(self.parameters(), 2e-3)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS), "interval": "step"}
        ]


def read(folder: Path, pair: str) -> list[Tensor]:
    """The source's rows and labels, and the target's."""
    if folder.name == "wifi":
        stored = loadmat(folder / f"{pair}.mat")
        return [torch.tensor(stored[key]).float().squeeze() for key in ("X1", "Y1", "X2", "Y2")]
    parts = [torch.tensor(np.load(folder / f"{name}.npz")[key]).float() for name in pair.split(">") for key in "xy"]
    if len(parts) == 4:
        return parts
    (x, y), rank = parts, parts[1][1::2].argsort().argsort()
    kept = torch.rand(len(rank)) < 10 ** (rank / len(rank) - 1)
    return [x[::2], y[::2], x[1::2][kept], y[1::2][kept]]


def run(trial: Trial) -> Scores:
    """The gain is the percentage by which the mean absolute error falls."""
    torch.manual_seed(trial.seed)
    x, y, rows, truth = read(trial.data / trial.cell.family, trial.cell.pair)
    is_wifi = trial.cell.family == "wifi"
    # Signal strengths share one unit.
    spread = x.std() if is_wifi else x.std(0).where(x.std(0) > 0, 1.0)
    x, rows = ((own - x.mean(0)) / spread for own in (x, rows))
    model = Regressor(x.shape[1], nn.LayerNorm if trial.seed % 2 else nn.BatchNorm1d)
    adapt = None if trial.method == "none" else DomainAdaptation(TensorDataset(rows), batch_size=64)
    source = DataLoader(TensorDataset(x, (y - y.mean()) / y.std()), 64, shuffle=True, drop_last=True)
    L.Trainer(max_steps=STEPS, accelerator="cpu", callbacks=adapt, barebones=True).fit(model, source)
    errors = (model.eval().layers(rows)[:, 0].detach() * y.std() + y.mean() - truth).abs()
    scores = {"within 3 m": 100 * float((errors <= 3).float().mean())} if is_wifi else {}
    if adapt is None:
        # In the label's own unit, so not to be averaged over the pairs.
        return scores | {"error": [float(errors.mean())]}
    return {"gain": 100 * (1 - float(errors.mean()) / trial.scores_of("none")["error"][0])} | scores


CELLS = [Cell(name, pair) for name, pairs in PAIRS.items() for pair in pairs.split()]
SUITES = [Suite("regression", "12 pairs with a number to predict", CELLS, ("defaults", "none"), run, harm=5)]
