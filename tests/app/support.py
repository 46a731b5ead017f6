"""Small pictures, and the command line run in this process or in a fork of it."""

import csv
import multiprocessing
import os
import sys
from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image

from lightning_ctc.app.cli import main

COLORS = {"=red": (200, 40, 40), "grün": (40, 200, 40), "blue, <b>": (40, 40, 200)}
PICTURE = np.repeat(np.repeat(np.array([[0, 80, 160], [240, 255, 40]], np.uint8), 16, 0), 16, 1)
SMALL = ["--backbone=test_resnet", "--pretrained=false", "--image_size=32", "--batch_size=12"]
SMALL += ["--trainer.accelerator=cpu", "--trainer.devices=1"]
FIT = ["fit", "--source=source", "--target=target", "--output=run", *SMALL, "--trainer.max_steps=2"]


def paint(folder, counts, brightness):
    rng = np.random.default_rng(brightness)
    for (name, color), count in zip(COLORS.items(), counts, strict=True):
        for index in range(count):
            (folder / name).mkdir(parents=True, exist_ok=True)
            pixels = (np.array(color) + brightness + rng.normal(0, 25, (40, 48, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"image {index}.png")


def save(*names, pixels=PICTURE, kind="PNG"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name, kind)


def fit(*flags):
    """Flags that are given replace those of ``FIT``."""
    main(replaced(flags))


def replaced(flags):
    names = {str(flag).partition("=")[0] for flag in flags} & {"--source", "--target"}
    return [flag for flag in FIT if flag.partition("=")[0] not in names] + list(flags)


def start_fit(*flags):
    return start(*replaced(flags))


def start(*arguments):
    """In a process group of its own, with its output in ``job.log``. A fork need not import torch again."""

    def job():
        os.setpgid(0, 0)
        sys.stdout = sys.stderr = open("job.log", "a", encoding="utf-8")  # noqa: SIM115
        main(arguments)

    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def checkpoint(run="run"):
    return torch.load(f"{run}/checkpoints/last.ckpt", weights_only=True)


def edit_run(run, change):
    """``change(hyperparameters, weights)``"""
    stored = checkpoint(run)
    change(stored["hyper_parameters"], stored["state_dict"])
    torch.save(stored, f"{run}/checkpoints/last.ckpt")


def predicted(run, images, *flags):
    """The paths and the probabilities that ``predict`` writes."""
    main(["predict", run, images, "--output=all.csv", "--probabilities", *flags])
    rows = [list(row.values()) for row in read_csv("all.csv")]
    return [row[0] for row in rows], np.array([row[3:] for row in rows], np.float32)


def contents(folder="run"):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


class Act(L.Callback):
    """Runs ``Act.action(trainer, model)`` at the hook named ``Act.hook``. Pass ``ACT`` to add it."""

    hook = action = None

    def _reach(self, hook, trainer, model):
        if hook == Act.hook:
            Act.action(trainer, model)

    def on_train_start(self, trainer, model):
        self._reach("start", trainer, model)

    def on_before_backward(self, trainer, model, loss):
        self._reach("backward", trainer, model)

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self._reach("step", trainer, model)

    def on_validation_batch_end(self, trainer, model, *_):
        self._reach("validation", trainer, model)


ACT = "--trainer.callbacks+=tests.app.support.Act"
