"""Digits, photos and solar cells, and the features of photos."""

import bz2
import gzip
from importlib.resources import files
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.io import loadmat
from sklearn.datasets import load_svmlight_file

from originals.files import member, members, reading, save, shuffled

OFFICE = ("amazon", "dslr", "webcam")
SURF = {domain: f"{domain}_SURF_L10.mat" for domain in OFFICE} | {"caltech": "Caltech10_SURF_L10.mat"}
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def digits(out: Path, images: Path, labels: Path, usps_train: Path, usps_test: Path) -> None:
    with reading(images):
        x = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    with reading(labels):
        save(out / "mnist_t10k", x, np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8, offset=8))
    for domain, path in ("usps_train", usps_train), ("usps_test", usps_test):
        with reading(path), bz2.open(path) as file:
            x, y = load_svmlight_file(file, n_features=256, zero_based=False)
            pixels = np.rint((x.toarray() + 1) * 127.5).astype(np.uint8)
            save(out / domain, pixels.reshape(-1, 16, 16), y.astype(int) - 1)


def photos(archive: Path, domain: str) -> dict[tuple[str, str], IO[bytes]]:
    """Files by class and name. The pattern admits only plain names, so they are safe to write to."""
    found = members(archive, rf"{domain}/(images/)?[\w-]+/[\w-]+\.jpg")
    return {tuple(name.split("/")[-2:]): file for name, file in found.items()}


def office_caltech(out: Path, archive: Path) -> None:
    for domain in (*OFFICE, "caltech"):
        for (label, name), file in photos(archive, domain).items():
            photo = Image.open(file)
            scale = min(1, 160 / min(photo.size))
            photo = photo.resize([round(side * scale) for side in photo.size], Image.Resampling.LANCZOS)
            (out / domain / label).mkdir(parents=True, exist_ok=True)
            photo.save(out / domain / label / name, quality=85)


def backbone(name: str) -> torch.nn.Module:
    import timm  # Only two of the folders need it.

    return timm.create_model(name, pretrained=True, num_classes=0).eval()


@torch.inference_mode()
def features(model: torch.nn.Module, archive: Path, domain: str, side: int, crop: int) -> tuple[np.ndarray, np.ndarray]:
    found, rows = photos(archive, domain), []
    middle = slice((side - crop) // 2, (side + crop) // 2)
    for file in found.values():
        photo = Image.open(file).convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        pixels = (torch.tensor(np.array(photo))[middle, middle] / 255 - IMAGENET_MEAN) / IMAGENET_STD
        rows.append(model(pixels.permute(2, 0, 1)[None]))
    return torch.cat(rows).half().numpy(), np.unique([label for label, _ in found], return_inverse=True)[1]


def office_caltech_resnet18(out: Path, archive: Path) -> None:
    model = backbone("resnet18.a1_in1k")
    for domain in (*OFFICE, "caltech"):
        save(out / domain, *features(model, archive, domain, side=160, crop=160))


def office31_resnet50(out: Path, archive: Path) -> None:
    model = backbone("resnet50.a1_in1k")
    for domain in OFFICE:
        save(out / domain, *features(model, archive, domain, side=256, crop=224), seed=0)


def office_caltech_surf(out: Path, archive: Path) -> None:
    for name in SURF.values():
        (out / name).write_bytes(member(archive, name).read())


def surf(out: Path, archive: Path) -> None:
    for domain in "amazon", "caltech", "webcam":
        arrays = loadmat(member(archive, SURF[domain]))
        save(out / domain, arrays["fts"].astype(np.uint8), arrays["labels"].ravel().astype(int) - 1)


def solar(out: Path) -> None:
    root = files("elpv_dataset") / "data"
    table = pd.read_csv(root / "labels.csv", sep=r"\s+", names=["path", "defect", "silicon"])
    for seed, silicon in enumerate(["mono", "poly"]):
        cells = table[table.silicon == silicon]
        cells = cells.iloc[shuffled(len(cells), 0, most=950)]
        x = np.stack([Image.open(root / path).resize((64, 64), Image.Resampling.LANCZOS) for path in cells.path])
        save(out / silicon, x[:, None], cells.defect > 0.5, seed)
