"""Pretrained backbones, fine-tuned as teams do it: augmented, validated on the source, and shipped at their best."""

import csv
import functools
import gzip
import tempfile
import zlib
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from methods import METHODS, callback_for, same_as_defaults
from PIL import Image
from sampling import skew_common_classes
from scoring import score
from suite import Cell, Scores, Suite, Trial
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision.transforms import v2

STEPS, BATCH, PIXELS, TOKENS = 120, 32, 112, 64
#: Each job's pretrained model, its learning rate, and its cells. Without a second domain, the first is split in two.
PHOTOS = "office_caltech amazon>caltech:skewed", "office_caltech webcam>amazon:natural"
PHOTOS += ("office_caltech caltech>:balance only",)
JOBS = {
    "mobilenet": (
        "mobilenetv3_small_100.lamb_in1k",
        3e-4,
        (*PHOTOS, "office_caltech amazon>webcam:natural", "solar mono>poly:even"),
    ),
    "vit": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 2e-4, PHOTOS),
    "bert": (
        "google/bert_uncased_L-2_H-128_A-2",
        3e-4,
        (
            "reviews_text books>kitchen:skewed",
            "spam psy>eminem:natural",
            "appeals colorado_floods>typhoon_pablo:natural",
            "appeals alberta_floods>australia_bushfire:skewed",
        ),
    ),
}


class Tuned(L.LightningModule):
    """A new head, at ten times the backbone's rate. Of the ViT only the last two blocks train."""

    def __init__(self, job: str, classes: int) -> None:
        super().__init__()
        name, self.rate, _ = JOBS[job]
        if job == "bert":
            from transformers import AutoModel

            self.backbone = AutoModel.from_pretrained(name, add_pooling_layer=False).train()
            self.backbone.embeddings.requires_grad_(False)
            width = self.backbone.config.hidden_size
        else:
            self.backbone = timm.create_model(name, True, num_classes=0, img_size=PIXELS if job == "vit" else None)
            self.scale = v2.Normalize(self.backbone.pretrained_cfg["mean"], self.backbone.pretrained_cfg["std"])
            width = self.backbone.head_hidden_size
            self.backbone.to(memory_format=torch.channels_last)
        if job == "vit":
            self.backbone.requires_grad_(False).blocks[-2:].requires_grad_(True)
        self.head = nn.Linear(width, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_floating_point():
            return self.head(self.backbone(self.scale(inputs)))
        is_word = inputs.ne(0)
        states = self.backbone(inputs, attention_mask=is_word).last_hidden_state
        return self.head((states * is_word.unsqueeze(2)).sum(1) / is_word.sum(1, keepdim=True))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self) -> dict[str, Any]:
        groups = [{"params": self.backbone.parameters()}, {"params": self.head.parameters(), "lr": 10 * self.rate}]
        adam = torch.optim.AdamW(groups, lr=self.rate)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=STEPS)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


class Prepared(TensorDataset):
    """Pictures are cropped and mirrored at random, or only resized. Tokens stay as they are."""

    def __init__(self, *tensors: Tensor, augmented: bool = False) -> None:
        super().__init__(*tensors)
        steps = (
            [v2.RandomResizedCrop(PIXELS, (0.25, 1)), v2.RandomHorizontalFlip()] if augmented else [v2.Resize(PIXELS)]
        )
        self.transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        inputs, *label = super().__getitem__(index)
        return self.transform(inputs) if inputs.ndim == 3 else inputs, *label


@functools.cache
def read(path: Path, job: str) -> TensorDataset:
    if job == "bert":
        from transformers import AutoTokenizer

        with gzip.open(f"{path}.csv.gz", "rt", encoding="utf-8", newline="") as file:
            texts, names = zip(*((row["text"], row["label"]) for row in csv.DictReader(file)), strict=True)
        tokenize = AutoTokenizer.from_pretrained(JOBS[job][0])
        inputs = tokenize(list(texts), padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
        inputs = inputs.input_ids
    elif path.is_dir():
        files = sorted(path.glob("*/*"))
        pictures = [v2.functional.pil_to_tensor(Image.open(x).convert("RGB").resize((128, 128))) for x in files]
        inputs, names = torch.stack(pictures), [file.parent.name for file in files]
    else:
        stored = np.load(f"{path}.npz")
        inputs, names = torch.from_numpy(stored["x"]).expand(-1, 3, -1, -1), stored["y"]
    return TensorDataset(inputs, torch.from_numpy(np.unique(names, return_inverse=True)[1]))


def in_two(data: TensorDataset, share: float, seed: int) -> list[TensorDataset]:
    first = int(share * len(data))
    parts = random_split(data, [first, len(data) - first], torch.Generator().manual_seed(seed))
    return [TensorDataset(*data[part.indices]) for part in parts]


def run(trial: Trial) -> Scores:
    if usual := same_as_defaults(trial):
        return usual
    (job, _, condition), (folder, pair) = trial.cell, trial.cell.pair.split()
    seed = trial.seed + zlib.crc32(f"{folder}:{pair}:{condition}".encode()) % 1000
    domains = [read(trial.data / folder / name, job) for name in pair.split(">") if name]
    source, target = domains if len(domains) == 2 else in_two(domains[0], 0.4, seed)
    if condition == "even":
        sizes = target.tensors[1].bincount()
        order = target.tensors[1].argsort(stable=True).split(sizes.tolist())
        target = TensorDataset(*target[torch.cat([rows[: sizes.min()] for rows in order])])
    rows, truth = (target if condition in ("natural", "even") else skew_common_classes(target, seed)).tensors
    source, held_out = in_two(source, 0.8, seed)

    torch.manual_seed(seed)
    model, adapt = Tuned(job, int(truth.max()) + 1), callback_for(trial.method, Prepared(rows), BATCH)
    with tempfile.TemporaryDirectory() as scratch:
        best = ModelCheckpoint(scratch, monitor="val_loss")
        options = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        options |= {"val_check_interval": 20, "check_val_every_n_epoch": None, "num_sanity_val_steps": 0}
        trainer = L.Trainer(max_steps=STEPS, devices=1, callbacks=[adapt, best] if adapt else best, **options)
        training = DataLoader(Prepared(*source.tensors, augmented=True), BATCH, shuffle=True, drop_last=True)
        trainer.fit(model, training, DataLoader(Prepared(*held_out.tensors), 128))
        shipped = torch.load(best.best_model_path, "cpu")
    model.cpu().eval().load_state_dict(shipped["state_dict"])
    if adapt is not None:
        adapt.load_state_dict(shipped["callbacks"]["DomainAdaptation"])

    @torch.no_grad()
    def predict() -> Tensor:
        return torch.cat([model(inputs) for (inputs,) in DataLoader(Prepared(rows), 128)])

    return score(trial, predict, truth, adapt) | {"best step": float(shipped["global_step"])}


CELLS = [Cell(job, *cell.split(":")) for job, (_, _, cells) in JOBS.items() for cell in cells]
SUITES = [Suite("finetune", "three pretrained backbones, scored at their best checkpoint", CELLS, METHODS, run)]
