"""What the recipes for segmentation, tagging and several labels share: one run without the callback, and one with."""

import argparse
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset

from lightning_ctc import DomainAdaptation

Data = dict[str, Tensor]


class Scored(L.LightningModule):
    """A subclass adds `training_step`, and `score(data)`, which reads the target's labels only after training."""

    batch_size = 32

    def configure_optimizers(self) -> Any:
        adam = torch.optim.Adam(self.parameters(), 5e-3)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, self.trainer.max_steps)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--report", type=Path, help="where to write the last run's report")
    return parser


def run_both(make: Callable[[], Scored], source: Data, target: Data, score: str, options: argparse.Namespace) -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    unlabelled = StackDataset(**{key: values for key, values in target.items() if key != "labels"})
    for name in ("No adaptation", "The defaults"):
        scores = []
        for seed in options.seeds:
            torch.manual_seed(seed)
            model = make()
            adapt = DomainAdaptation(unlabelled, batch_size=model.batch_size)
            trainer = L.Trainer(
                max_steps=options.steps, devices=1, barebones=True, callbacks=[adapt] if name == "The defaults" else []
            )
            size = min(model.batch_size, len(source["labels"]))
            trainer.fit(model, DataLoader(StackDataset(**source), size, shuffle=True, drop_last=True))
            with torch.no_grad():
                scores.append(100 * float(model.eval().score(target)))
        print(f"{name}: {score} {sum(scores) / len(scores):.1f}")
    print(adapt.diagnosis.reason)
    if options.report:
        adapt.write_report(options.report)
