"""The wide benchmark's data and layers: eighteen families of real domain pairs, each under four conditions."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sampling import skew_common_classes
from suite import Cell
from torch import Tensor, nn
from torch.utils.data import TensorDataset

CONDITIONS = ("natural", "skewed", "both skewed", "balance only")


def mlp(norm: type[nn.Module]) -> Callable[[Tensor], list[nn.Module]]:
    return lambda row: [nn.Dropout(0.25), nn.Linear(len(row), 64), norm(64), nn.ReLU()]


def signal_cnn(row: Tensor) -> list[nn.Module]:
    step = max(1, row.shape[1] // 32)
    return [
        *(nn.Conv1d(len(row), 16, 2 * step + 1, stride=step, padding=step), nn.BatchNorm1d(16), nn.ReLU()),
        *(nn.Conv1d(16, 32, 5, stride=2, padding=2), nn.BatchNorm1d(32), nn.ReLU()),
        *(nn.AvgPool1d(4), nn.Flatten(), nn.Dropout(0.25), nn.Linear(128, 64), nn.ReLU()),
    ]


def digit_cnn(row: Tensor) -> list[nn.Module]:
    stem = [nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()]
    return [*stem, nn.Flatten(), *mlp(nn.BatchNorm1d)(torch.empty(512))]


def at_16_pixels(images: Tensor) -> Tensor:
    return F.interpolate((images / images.max()).unsqueeze(1), size=16, mode="bilinear", antialias=True)


class Family(NamedTuple):
    """`layers` end in 64 features. With `scaled`, each channel is standardised by the source's statistics."""

    folder: str
    pairs: str
    layers: Callable[[Tensor], list[nn.Module]]
    scaled: bool = False
    transform: Callable[[Tensor], Tensor] = torch.clone
    steps: int = 400


FAMILIES = {
    "digits": Family("digits", "mnist_t10k>usps_train usps_train>mnist_t10k", digit_cnn, False, at_16_pixels, 800),
    "photos": Family("office_caltech_resnet18", "amazon>webcam webcam>caltech", mlp(nn.BatchNorm1d)),
    "office31": Family("office31_resnet50", "amazon>webcam dslr>amazon", mlp(nn.BatchNorm1d)),
    "surf": Family("surf", "caltech>amazon amazon>webcam", mlp(nn.BatchNorm1d), True, lambda x: F.normalize(x.sqrt())),
    "reviews": Family("reviews_lsa", "books>kitchen electronics>dvd", mlp(nn.LayerNorm)),
    "heart": Family("heart", "cleveland>hungarian cleveland>va", mlp(nn.Identity), True),
    "activity": Family("activity", "subject06>subject23 subject09>subject18 subject12>subject16", signal_cnn, True),
    "gas": Family("gas", "batch01>batch02 batch01>batch06 batch06>batch09", mlp(nn.Identity), True, torch.asinh),
    "speech": Family("speech", "jackson>theo lucas>yweweler", signal_cnn, True),
    "defects": Family("defects", "ant>poi xalan>jedit", mlp(nn.BatchNorm1d), True),
    "income": Family("income", "private>self_employed_inc federal_gov>self_employed", mlp(nn.Identity), True),
    "ecg": Family("ecg", "record200>record233 record203>record106", signal_cnn, True),
    "spam": Family("spam", "psy>eminem lmfao>katyperry", mlp(nn.LayerNorm)),
    "weather": Family("weather", "decade1>decade5 decade4>decade2", mlp(nn.BatchNorm1d), True),
    "eeg": Family("eeg", "subject_a>subject_b subject_d>subject_c", mlp(nn.BatchNorm1d), True),
    "posture": Family("posture", "room1_men>room2_women room2_women>room1_women", mlp(nn.LayerNorm), True),
    "languages": Family("languages", "indonesian>minangkabau javanese>indonesian", mlp(nn.BatchNorm1d)),
    "appeals": Family(
        "appeals", "colorado_wildfires>alberta_floods typhoon_pablo>australia_bushfire", mlp(nn.LayerNorm)
    ),
}

CELLS = [Cell(name, pair, kind) for name, own in FAMILIES.items() for pair in own.pairs.split() for kind in CONDITIONS]
TWO_CLASSES = {"reviews", "heart", "defects", "income", "ecg", "spam", "weather"}
GROUPS = {"multiclass": FAMILIES.keys() - TWO_CLASSES, "binary": TWO_CLASSES, "shifted": CONDITIONS[:3]}


@functools.cache
def read(root: Path, family: Family, domain: str) -> TensorDataset:
    stored = np.load(root / family.folder / f"{domain}.npz")
    return TensorDataset(family.transform(torch.from_numpy(stored["x"]).float()), torch.from_numpy(stored["y"]).long())


def make_pair(root: Path, cell: Cell, seed: int) -> list[TensorDataset]:
    family, (_, pair, condition) = FAMILIES[cell.family], cell
    source, target = (read(root, family, domain) for domain in pair.split(">"))
    seed += zlib.crc32(pair.encode())
    if condition == "balance only":
        halves = torch.randperm(len(source), generator=torch.Generator().manual_seed(seed)).chunk(2)
        source, target = TensorDataset(*source[halves[0]]), TensorDataset(*source[halves[1]])
    target = target if condition == "natural" else skew_common_classes(target, seed)
    source = skew_common_classes(source, seed + 1000) if condition == "both skewed" else source
    if not family.scaled:
        return [source, target]
    rows = source.tensors[0]
    spread, mean = torch.std_mean(rows, [dim for dim in range(rows.ndim) if dim != 1], keepdim=True)
    spread = torch.where(spread > 0, spread, 1)
    return [TensorDataset((data.tensors[0] - mean) / spread, data.tensors[1]) for data in (source, target)]
