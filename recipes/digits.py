"""LeNet from MNIST to USPS, through LightningCLI. USPS's test split is read only by the final test.

python recipes/digits.py --config recipes/digits.yaml                     # downloads with torchvision
python recipes/digits.py --config recipes/digits.yaml --data.arrays DIR   # local arrays
python recipes/digits.py --config recipes/digits.yaml --trainer.callbacks null   # no adaptation
"""

from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from benchmarks.sampling import skew
from lightning.pytorch.cli import LightningCLI
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class LeNet(L.LightningModule):
    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.lr = lr
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(20, 50, 5), nn.Dropout2d(0.5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Dropout(0.5)),
        )
        self.head = nn.Linear(500, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("target_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=5e-4)


class MnistToUsps(L.LightningDataModule):
    """Digits at 28 x 28.

    Args:
        arrays: A folder of mnist_t10k.npz, usps_train.npz and usps_test.npz, each with images `x` and labels `y`.
        download_to: Where torchvision downloads to, without `arrays`.
        imbalance: Skew both USPS splits, so that the commonest class is this many times the rarest.
        batch_size: Images of each domain a step.
    """

    def __init__(
        self, arrays: str | None = None, download_to: str = "data", imbalance: float = 1, batch_size: int = 64
    ) -> None:
        super().__init__()
        self.arrays, self.download_to, self.imbalance, self.batch_size = arrays, download_to, imbalance, batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.read("mnist_t10k"), self.batch_size, shuffle=True, drop_last=True)

    def target_dataloader(self) -> DataLoader:
        images = skew(self.read("usps_train"), self.imbalance, 0).tensors[0]
        return DataLoader(TensorDataset(images), self.batch_size, shuffle=True)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(skew(self.read("usps_test"), self.imbalance, 0), 512)

    def read(self, name: str) -> TensorDataset:
        if self.arrays is not None:
            stored = np.load(Path(self.arrays, f"{name}.npz"))
            images, labels = stored["x"], stored["y"]
        else:
            from torchvision.datasets import MNIST, USPS

            data = (MNIST if "mnist" in name else USPS)(self.download_to, train=name != "usps_test", download=True)
            images, labels = data.data, data.targets
        images = F.interpolate(torch.as_tensor(images)[:, None] / 127.5 - 1, 28, mode="bilinear")
        return TensorDataset(images, torch.as_tensor(labels).long())


if __name__ == "__main__":
    cli = LightningCLI(LeNet, MnistToUsps, run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, cli.datamodule)
    cli.trainer.test(cli.model, cli.datamodule)
