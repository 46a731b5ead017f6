"""Check that N devices train to the same weights as one, with every loss at once.

python recipes/check_devices.py --devices 8
"""

import argparse
import os
import sys
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ctc import CDAN, CIC, CTC, DANN, MCC, MMD, DomainAdaptation, NeighborAgreement

ROWS_PER_DEVICE, TOLERANCE = 8, 1e-5


class Classifier(L.LightningModule):
    def __init__(self, batch_norm: bool) -> None:
        super().__init__()
        norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(6, 16), norm, nn.Tanh(), nn.Linear(16, 3))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.05)


def train(accelerator: str, devices: int, rows: int) -> Tensor:
    """Every step's global batch is the whole source and the whole target. Returns the weights and the prior."""
    torch.manual_seed(0)
    labels = torch.arange(rows) % 3
    source = TensorDataset(torch.randn(rows, 6) + 2 * F.one_hot(labels, 6), labels)
    target = TensorDataset(torch.randn(rows, 6) + 2 * F.one_hot(labels // 2, 6) + 0.5)
    losses = [MMD(), CIC(), CTC(components=8), DANN(), CDAN(mapping="random"), MCC(memory=0.9)]
    # Which rows are remembered, once there are more than fit, depends on their order.
    losses.append(NeighborAgreement(memory=rows))
    adapt = DomainAdaptation(
        target, batch_size=rows // devices, losses=losses, optimizer=lambda ours: torch.optim.SGD(ours, 0.05), seed=0
    )
    model = Classifier(batch_norm=accelerator == "cuda")
    ranks: dict[str, Any] = {"strategy": "ddp", "sync_batchnorm": accelerator == "cuda"} if devices > 1 else {}
    trainer = L.Trainer(
        accelerator=accelerator,
        devices=devices,
        precision="64-true",
        max_steps=10,
        callbacks=[adapt],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **ranks,
    )
    trainer.fit(model, DataLoader(source, rows // devices))
    return torch.cat([*(weight.detach().cpu().flatten() for weight in model.parameters()), adapt.target_prior])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument(
        "--accelerator", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    rows = ROWS_PER_DEVICE * options.devices
    # Lightning starts the other ranks by running this file again; only the first process trains the reference.
    reference = None if "LOCAL_RANK" in os.environ else train(options.accelerator, 1, rows)
    weights = train(options.accelerator, options.devices, rows)
    if reference is not None:
        how = " with SyncBatchNorm" if options.accelerator == "cuda" else ""
        gap = float((weights - reference).abs().max())
        if not gap <= TOLERANCE:
            sys.exit(f"{options.devices} devices DIFFER from one: weights or priors are up to {gap:.1e} apart.")
        print(f"{options.devices} devices equal one{how}, to {gap:.1e}.")


if __name__ == "__main__":
    main()
