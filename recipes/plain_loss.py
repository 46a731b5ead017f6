"""A loss in your own training_step, with logging and a report: python recipes/plain_loss.py"""

import lightning as L
import torch
import torch.nn.functional as F
from drop_in import Classifier, hidden_labels, source, target, target_rows
from torch import Tensor

from lightning_ctc import CTC, Domain, LossMonitor


class Adapting(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.align = CTC(num_features=32, num_classes=3, ramp_steps=200)

    def training_step(self, batch: list[list[Tensor]], batch_idx: int) -> Tensor:
        (x, y), (unlabelled,) = batch
        features, target_features = self.backbone(torch.cat([x, unlabelled])).split([len(x), len(unlabelled)])
        logits = self.head(features)
        aligned = self.align(
            Domain(features, logits, y), Domain(target_features, self.head(target_features)), head=self.head
        )
        return F.cross_entropy(logits, y) + aligned


if __name__ == "__main__":
    model, monitor = Adapting(), LossMonitor()
    trainer = L.Trainer(max_steps=200, devices=1, callbacks=[monitor], logger=False, enable_checkpointing=False)
    trainer.fit(model, [source, target])
    monitor.write_report("runs/plain_loss.html")
    print(f"Target accuracy: {(model.eval()(target_rows).argmax(1) == hidden_labels).float().mean():.1%}")
    print("Estimated class balance:", model.align.target_prior)
