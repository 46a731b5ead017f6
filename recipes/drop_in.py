"""One callback adapts a model that knows nothing about it: python recipes/drop_in.py"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ctc import DomainAdaptation


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU())
        self.head = nn.Linear(32, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def sample(shares: list[float], offset: float) -> tuple[Tensor, Tensor]:
    labels = torch.multinomial(torch.tensor(shares), 960, replacement=True)
    return 3 * F.one_hot(labels, 8) + 0.6 * torch.randn(960, 8) + offset * F.one_hot(torch.tensor(2), 8), labels


torch.manual_seed(0)
source = DataLoader(TensorDataset(*sample([1 / 3] * 3, offset=0)), 64, shuffle=True)
target_rows, hidden_labels = sample([0.6, 0.3, 0.1], offset=2.5)
target = DataLoader(TensorDataset(target_rows), 64)

if __name__ == "__main__":
    model, adapt = Classifier(), DomainAdaptation(target)
    L.Trainer(max_steps=200, devices=1, callbacks=[adapt], logger=False, enable_checkpointing=False).fit(model, source)
    print(f"Target accuracy: {(model.eval()(target_rows).argmax(1) == hidden_labels).float().mean():.1%}")
    print("Estimated class balance:", adapt.target_prior)
