"""Fine-tune a timm backbone with CTC and CDAN on several devices, validate, and keep the best checkpoint.

    python recipes/finetune.py --config recipes/finetune.yaml
    python recipes/finetune.py --config recipes/finetune.yaml --data.source=DIR --data.target=DIR --model.classes=31

Without folders it adapts from MNIST to the UCI digits, which come with the `demo` extra.
"""

import lightning as L
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_ctc.app.demo import load_digits, long_tail


class FineTuned(L.LightningModule):
    """It knows nothing of adaptation."""

    def __init__(self, backbone: str, classes: int, pretrained: bool = True, lr: float = 1e-3) -> None:
        super().__init__()
        self.net, self.lr = timm.create_model(backbone, pretrained, num_classes=classes), lr

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


class Domains(L.LightningDataModule):
    """``source`` and ``target`` are folders of class folders. The target's classes are never read."""

    def __init__(
        self, source: str | None = None, target: str | None = None, size: int = 32, batch_size: int = 32
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        prepare = v2.Compose(
            [
                v2.Resize((size, size)),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.RGB(),
                v2.Normalize([0.45] * 3, [0.25] * 3),
            ]
        )
        labelled: Dataset
        if source is None and target is None:
            (x, y), (other, hidden) = load_digits()
            labelled, self.target = (
                TensorDataset(prepare(x), y),
                TensorDataset(prepare(other[long_tail(hidden, 10, 0)])),
            )
        else:
            labelled, self.target = ImageFolder(source, prepare), ImageFolder(target, prepare)
        self.train, self.held_out = random_split(labelled, [0.9, 0.1], torch.Generator().manual_seed(0))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, self.batch_size)

    def target_dataloader(self) -> DataLoader:
        return DataLoader(self.target, self.batch_size)


if __name__ == "__main__":
    cli = LightningCLI(FineTuned, Domains, run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, cli.datamodule)
    if cli.trainer.is_global_zero:
        print(f"The model to ship is in {cli.trainer.checkpoint_callback.best_model_path}")
