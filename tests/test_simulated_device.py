"""The callback on a second device equals the CPU's, and seldom waits for that device.

To add a case, add a line to `SCENARIOS`. All of them run in one subprocess; to debug one, run
`python -m tests.test_simulated_device NAME`, which lets its error through.
"""

import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_ctc import CDAN, CIC, MCC, Domain, DomainAdaptation
from lightning_ctc.functional import _portable
from tests import simulated_device
from tests.helpers import (
    LOSSES,
    PRIOR,
    SIZES,
    Manual,
    Model,
    Spy,
    blobs,
    fit,
    loader,
    sgd,
    sharpening_losses,
    target_rows,
)
from tests.processes import apart, script
from tests.tasks.dense import label_sets, pictures, pixel_net, sentences, token_net

pytestmark = pytest.mark.skipif(not simulated_device.IS_POSSIBLE, reason="this torch has no backends in Python")

#: The longest run is one epoch, in whose last step but one the prior is solved for a second time.
STEPS, ROWS = 12, 24


def classes(shift=1.5, counts=(96, 96, 96), spread=0.7):
    """The source's tensors and the target's."""
    return blobs(list(counts), spread=spread), blobs([80, 30, 10][: len(counts)], shift=shift, seed=1, spread=spread)[
        :1
    ]


def numbers():
    (x, _), target = classes()
    return (x, x[:, 0] - x[:, 1]), target


@dataclass
class Scenario:
    """`options` makes the callback's arguments. `action` is what the diagnosis must be, if that matters."""

    model: Callable = Model
    options: Callable = dict
    data: Callable = classes
    action: str | None = None
    steps: int = 4
    trainer: dict = field(default_factory=dict)
    resumes: bool = False
    #: Why its ordinary steps may read.
    reads: str = ""


def using(make_losses, **options):
    return lambda: {"losses": make_losses(), "optimizer": sgd, **options}


def stepping(loss, **options):
    class Stepping(Model):
        def training_step(self, batch, batch_idx):
            return loss(self, *batch)

    return lambda: Stepping(**options)


def around(make_net, loss):
    class Around(Model):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = make_net(), nn.Identity()

        def training_step(self, batch, batch_idx):
            return loss(self(batch[0]), batch[1])

    return Around


def tags(shares, seed):
    found = sentences(shares, 5 * ROWS, seed=seed)
    return found["input_ids"], found["labels"].clamp_min(0)


def mixup(model, x, y):
    logits = model(x.lerp(x.roll(1, 0), 0.3))
    return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y.roll(1))


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def val_dataloader(self):
        return loader(*blobs([4, 4, 4]))


class Wide(Model):
    """More features than remembered rows, for which some losses take another path."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Linear(6, 160), nn.Tanh()), nn.Linear(160, 3)


class Alone(Model):
    def __init__(self):
        super().__init__()
        self.losses = nn.ModuleList(make(**SIZES) for make in LOSSES.values())
        self.register_buffer("target", target_rows())

    def training_step(self, batch, batch_idx):
        fs, ft = self.backbone(batch[0]), self.backbone(self.target)
        source, target = Domain(fs, self.head(fs), batch[1]), Domain(ft, self.head(ft))
        terms = (loss(source, target, progress=0.5, head=self.head) for loss in self.losses)
        return sum(terms, F.cross_entropy(source.logits, batch[1]))


SCENARIOS = {
    "correct": Scenario(Validated, data=lambda: classes(0.0), action="correct", resumes=True),
    "sharpen": Scenario(lambda: Model(norm=True), action="sharpen", steps=10, resumes=True),
    "refine": Scenario(data=lambda: classes(0.5, spread=0.3), action="refine", steps=6),
    "watch": Scenario(options=using(list), action="watch"),
    "wide features": Scenario(Wide, using(lambda: sharpening_losses()), steps=STEPS),
    "every loss": Scenario(options=using(lambda: [make() for make in LOSSES.values()], prior="mmd"), resumes=True),
    "every loss alone": Scenario(Alone, options=None, steps=2),
    "bbse": Scenario(options=using(lambda: [CDAN()], prior="bbse", reweight=True)),
    "rlls": Scenario(options=using(lambda: [MCC()], prior="rlls"), steps=2),
    "mlls": Scenario(options=using(lambda: [MCC()], prior="mlls"), steps=1, reads="EM stops when it has converged"),
    "known prior": Scenario(
        lambda: Manual(norm=True), using(lambda: [CIC()], prior=PRIOR, batch_norm="target"), steps=8
    ),
    "dropout": Scenario(lambda: Model(dropout=0.2), using(lambda: [CDAN()]), trainer={"gradient_clip_val": 0.1}),
    "mixup": Scenario(stepping(mixup), using(lambda: [CIC()])),
    "loss by hand": Scenario(
        stepping(lambda model, x, y: -model(x).log_softmax(1).gather(1, y[:, None]).mean()), using(lambda: [MCC()])
    ),
    "binary": Scenario(
        stepping(lambda model, x, y: F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float()), outputs=1),
        data=lambda: classes(0.0, (144, 144)),
        action="correct",
    ),
    "regression by default": Scenario(
        stepping(lambda model, x, y: F.mse_loss(model(x)[:, 0], y), outputs=1), data=numbers
    ),
    "regression": Scenario(
        stepping(lambda model, x, y: F.mse_loss(model(x)[:, 0], y), outputs=1),
        using(lambda: [CIC()]),
        data=numbers,
        action="align",
        resumes=True,
    ),
    "multilabel": Scenario(
        stepping(lambda model, x, y: F.binary_cross_entropy_with_logits(model(x), y)),
        data=lambda: (label_sets([0.5, 0.3, 0.2], 5 * ROWS), label_sets([0.2, 0.3, 0.6], 5 * ROWS, seed=1)[:1]),
        resumes=True,
    ),
    "segmentation": Scenario(
        around(pixel_net, F.cross_entropy),
        data=lambda: (pictures([0.6, 0.3, 0.1], 5 * ROWS), pictures([0.2, 0.3, 0.5], 5 * ROWS, seed=1)[:1]),
    ),
    "tagging": Scenario(
        around(token_net, lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten())),
        lambda: {"mask": lambda batch: batch[0] > 0},
        data=lambda: (tags([0.6, 0.3, 0.1], 0), tags([0.2, 0.3, 0.5], 1)[:1]),
    ),
    "unknown classes": Scenario(
        options=lambda: {"unknown_classes": True}, reads="it counts the rows that it sets aside"
    ),
    "labelled target": Scenario(options=lambda: {"labelled_target": loader(*blobs([2, 2, 2], shift=1.5))}, steps=8),
}


WITH_DETOURS = ("every loss", "wide features")


class Waits(L.Callback):
    """Collects the reads and uploads of the steps that do not trace, diagnose, log or save."""

    def __init__(self, adapt):
        self.adapt, self.found, self.ordinary_steps = adapt, [], 0
        self.known, self.excuses_next = None, True

    def on_train_batch_end(self, trainer, model, *args):
        log, planner = simulated_device.log, self.adapt and self.adapt._fit.run.planner
        known = planner.found if planner else None
        diagnosed, self.known = known is not self.known, known
        if not (self.excuses_next or diagnosed or trainer.is_last_batch):
            uploads = [f"upload at {place}" for place in log.uploads if not place.startswith(_BATCH_TRANSFER)]
            self.found, self.ordinary_steps = self.found + log.reads + uploads, self.ordinary_steps + 1
        # A diagnosis that chooses joint BatchNorm makes the next step trace.
        self.excuses_next = diagnosed and any(isinstance(layer, nn.BatchNorm1d) for layer in model.modules())
        log.reads.clear()
        log.uploads.clear()

    def on_save_checkpoint(self, *args):
        """It is written after this callback has seen the step end."""
        self.excuses_next = True


_BATCH_TRANSFER = ("loop_hooks.py", simulated_device.OUTSIDE)


def train(scenario, device, *callbacks, ckpt_path=None):
    model, (source, target) = scenario.model(), scenario.data()
    adapt = scenario.options and DomainAdaptation(loader(*target, batch_size=ROWS), seed=0, **scenario.options())
    waits, source = Waits(adapt), loader(*source, batch_size=ROWS)
    options = {"max_steps": scenario.steps, "enable_checkpointing": bool(callbacks), **scenario.trainer, **device}
    fit(model, *filter(None, [adapt, waits, *callbacks]), source=source, ckpt_path=ckpt_path, **options)
    result = {"model": model.cpu().state_dict()}
    if adapt:
        assert scenario.action in (None, adapt.diagnosis and adapt.diagnosis.action), adapt.diagnosis
        result |= {"prior": adapt.target_prior, "interval": adapt.target_prior_interval}
    return {name: value for name, value in result.items() if value is not None}, waits


def on_both(name):
    """With `resumes`, each device also goes on from the checkpoint that the other wrote halfway."""
    scenario, found, half = SCENARIOS[name], {}, SCENARIOS[name].steps // 2
    devices = {"cpu": dict, "device": simulated_device.trainer_options}
    for side, device in devices.items():
        saving = [ModelCheckpoint(f"{name}/{side}", "{step}", every_n_train_steps=half, save_top_k=-1)]
        result, waits = train(scenario, device(), *saving * scenario.resumes)
        found[side] = [result]
    for side, other in zip(devices, reversed(devices), strict=True) if scenario.resumes else ():
        found[side].append(train(scenario, devices[side](), ckpt_path=f"{name}/{other}/step={half}.ckpt")[0])
    return found | {"waits": waits.found, "ordinary steps": waits.ordinary_steps}


def for_mps():
    """For test_mps_operators.py: what the scenarios have run, and then some as the library would run them on MPS."""
    log = simulated_device.log
    found = {"operators": dict(log.operators), "float64": sorted(log.float64)}
    log.operators.clear()
    with mock.patch.object(_portable, "LIMITED", {simulated_device.NAME}):
        results = {name: train(SCENARIOS[name], simulated_device.trainer_options())[0] for name in WITH_DETOURS}
    return found | {"results": results, "operators with detours": dict(log.operators)}


def autocast_in_a_loss():
    class Noting(Spy):
        def compute(self, *args):
            seen.append(torch.is_autocast_enabled(simulated_device.NAME))
            return super().compute(*args)

    seen, precision = [], {"plugins": [MixedPrecision("bf16-mixed", simulated_device.NAME)]}
    train(Scenario(options=using(lambda: [Noting()]), steps=1, trainer=precision), simulated_device.trainer_options())
    return seen


def mixup_on_the_device():
    class Mixing(Model):
        def training_step(self, batch, batch_idx):
            share, labels = torch.rand(len(batch[1]), 1, device=self.device), F.one_hot(batch[1], 3).float()
            return F.cross_entropy(self(batch[0].lerp(batch[0].flip(0), share)), labels.lerp(labels.flip(0), share))

    adapt = DomainAdaptation(loader(blobs([90, 20, 10], seed=1)[0], batch_size=ROWS))
    fit(
        Mixing(),
        adapt,
        source=loader(*blobs([40] * 3), batch_size=ROWS),
        max_steps=2,
        **simulated_device.trainer_options(),
    )
    return [adapt.diagnosis.found]


def the_device_itself():
    x, log, refused = torch.ones(3).to(simulated_device.NAME), simulated_device.log, []
    for mix in (
        lambda: x + torch.ones(3),
        lambda: torch.ones(3)[x.long()],
        lambda: torch.stack([x[0], torch.ones(())]),
    ):
        with pytest.raises(RuntimeError) as error:
            mix()
        refused.append("device" in str(error.value))
    counts = []
    for work in (lambda: x * torch.tensor(2.0), x.tolist, lambda: bool(x[0]), lambda: x[x > 0], x.unique):
        log.reads.clear()
        work()
        counts.append(len(log.reads))
    return refused, counts


def everything():
    found, others = (
        {},
        {work.__name__: work for work in (for_mps, autocast_in_a_loss, mixup_on_the_device, the_device_itself)},
    )
    for name, work in ({name: partial(on_both, name) for name in SCENARIOS} | others).items():
        try:
            found[name] = work()
        except Exception:
            found[name] = traceback.format_exc()
    return found


@pytest.fixture(scope="session")
def on_device(tmp_path_factory):
    """xdist's workers share one launch."""
    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "simulated"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "found.pt").exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                apart(script, __file__)
    return torch.load(folder / "found.pt")


def outcome(on_device, name):
    if isinstance(on_device[name], str):
        pytest.fail(on_device[name], pytrace=False)
    return on_device[name]


def test_the_device_refuses_mixed_tensors_and_counts_reads(on_device):
    assert outcome(on_device, "the_device_itself") == ([True] * 3, [0, 1, 1, 1, 1])


def test_losses_run_outside_any_devices_autocast(on_device):
    assert outcome(on_device, "autocast_in_a_loss") == [False]


def test_mixup_that_is_drawn_on_the_device_is_seen(on_device):
    assert "mixes its rows" in outcome(on_device, "mixup_on_the_device")[0]


# The device draws other random numbers.
@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "dropout"])
def test_the_device_equals_the_cpu(on_device, name):
    found = outcome(on_device, name)
    torch.testing.assert_close(found["device"], found["cpu"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [name for name, scenario in SCENARIOS.items() if not scenario.reads])
def test_an_ordinary_step_never_waits_for_the_device(on_device, name):
    found = outcome(on_device, name)
    assert found["ordinary steps"] > 0, "Every step was excused. Give the scenario more `steps`."
    assert found["waits"] == []


if __name__ == "__main__":
    simulated_device.register()
    if sys.argv[1:]:
        print(on_both(sys.argv[1]))
    else:
        torch.save(everything(), "found.pt")
