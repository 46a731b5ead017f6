"""Scenarios that run in real processes: `torchrun -m tests.ranks NAME`. Each rank saves what it ends with.

Called with one process, a scenario works on the whole global batch, and is its own reference.
"""

import contextlib
import copy
import dataclasses
import os
import pkgutil
import sys
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_ctc import CDAN, CTC, MMD, Domain, DomainAdaptation, adapt_model, distributed
from lightning_ctc.priors import BBSE, MLLS
from tests import uneven_ranks
from tests.capture.steps import Stepping, in_order
from tests.helpers import (
    LOSSES,
    SIZES,
    Manual,
    Model,
    blobs,
    loader,
    make_trainer,
    sgd,
    sharpening_losses,
    target_rows,
    without_verdicts,
)
from tests.tasks.dense import label_sets, pictures, pixel_net, sentences, token_net, unlabelled

RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
NODES = RANKS // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def mine(rows, sizes=None):
    return rows.chunk(RANKS)[RANK] if sizes is None or RANKS == 1 else rows.split(sizes)[RANK]


def source_batches(sizes=None):
    """Each batch is sorted by class, so every rank lacks one."""
    batches = []
    for seed in range(4):
        x, y = blobs([4, 4, 4], seed=seed)
        batches.append((mine(x[y.argsort()], sizes), mine(y.sort().values, sizes)))
    return DataLoader(batches, batch_size=None)


def train(model, *callbacks, source=None, validation=None, ckpt_path=None, **options):
    ranks = (
        {"strategy": DDPStrategy(timeout=timedelta(seconds=61)), "devices": RANKS // NODES, "num_nodes": NODES}
        if RANKS > 1
        else {}
    )
    trainer = make_trainer(*callbacks, use_distributed_sampler=False, **ranks, **options)
    with without_verdicts():
        trainer.fit(model, source or source_batches(), validation, ckpt_path=ckpt_path)


def target():
    return loader(target_rows(24), batch_size=12 // RANKS, shuffle=True)


def in_callback(make_losses, model_class=Model, trainer=None, **options):
    model = model_class()
    # Rank zero's seed is the reference's; the others must follow it.
    torch.manual_seed(RANK)
    adapt = DomainAdaptation(target(), losses=make_losses(), optimizer=sgd, **options)
    train(model, adapt, **trainer or {})
    state = adapt.state_dict()["objective"]
    # Rows are remembered in rank order, which is no part of the result.
    state = {
        key: x
        for key, x in state.items()
        if not key.endswith(("keys", "votes", ".rows", "probabilities", "source_rows", "target_logits"))
    }
    return {"model": model.state_dict(), "ours": state, "prior": adapt.target_prior}


class Alone(Model):
    def __init__(self, makers, sizes=None):
        super().__init__()
        torch.manual_seed(RANK)
        self.losses, self.sizes = torch.nn.ModuleDict({name: make(**SIZES) for name, make in makers.items()}), sizes
        self.gradients = {}

    def training_step(self, batch, batch_idx):
        fs, ft = self.backbone(batch[0]), self.backbone(mine(target_rows(), self.sizes and self.sizes[::-1]))
        source = Domain(fs, self.head(fs), batch[1])
        # A mean over uneven ranks is not the global mean, so there only our terms count.
        task_loss = F.cross_entropy(source.logits, batch[1]) * (self.sizes is None)
        values = {name: loss(source, Domain(ft, self.head(ft)), head=self.head) for name, loss in self.losses.items()}
        for name, value in values.items():
            (gradient,) = torch.autograd.grad(value, self.backbone[0].weight, retain_graph=True)
            self.gradients[name] = self.trainer.strategy.reduce(gradient)
        return task_loss + sum(values.values())


def alone(makers, sizes=None):
    """Each loss's last gradient is compared too, so that a failure names the loss."""
    model = Alone(makers, sizes)
    train(model, source=source_batches(sizes))
    assert not [name for name, gradient in model.gradients.items() if gradient.abs().max() < 1e-4]
    priors = {name: loss.target_prior for name, loss in model.losses.items()}
    return {"gradients": model.gradients, "model": model.state_dict()} | priors


class OurTermsOnly(Model):
    def training_step(self, batch, batch_idx):
        return 0 * super().training_step(batch, batch_idx)


def uneven_in_callback(sizes):
    model, losses = OurTermsOnly(), [make() for make in LOSSES.values()]
    adapt = DomainAdaptation(loader(target_rows(11), batch_size=64), losses=losses, optimizer=sgd, seed=0)
    train(model, adapt, source=source_batches(sizes))
    return {"model": model.state_dict(), "prior": adapt.target_prior}


def composed_step():
    class Composed(Model):
        def training_step(self, batch, batch_idx):
            order = batch[0][:, 0].argsort()
            logits = F.linear(F.normalize(self.backbone(batch[0][order] / 2)), self.head.weight, self.head.bias)
            return F.cross_entropy(4 * logits, batch[1][order])

    return in_callback(lambda: [CTC(joint=True), CDAN()], Composed, prior=None)


def diagnosed(shift, counts=(40, 40, 40), model=None, *callbacks, **options):
    """The ranks share out both samples, and must reach the decision, the losses and the bias of one process."""
    (x, y), rows = blobs(counts), blobs([80, 30, 10], shift=shift, seed=1)[0]
    batches = [(mine(rows), mine(labels)) for rows, labels in zip(x.split(24), y.split(24), strict=True)]
    source = loader(*map(torch.cat, zip(*batches, strict=True)), batch_size=24 // RANKS)
    model, adapt = model or Model(), DomainAdaptation(loader(rows, batch_size=24 // RANKS), seed=0)
    train(model, adapt, *callbacks, source=source, max_steps=20, **options)
    assert adapt.diagnosis.action == ("sharpen" if shift else "correct")
    found = {"prior": adapt.target_prior, "interval": adapt.target_prior_interval, "residual": adapt.diagnosis.residual}
    return {"model": model.state_dict(), **found}


#: What the second rank makes of each judgement, as other hardware might near a threshold.
DISSENT = {
    "engine.planner.diagnose": lambda found: dataclasses.replace(found, shift="balance"),
    "engine.planner.allow_for_rare_classes": lambda found: dataclasses.replace(found, shift="balance"),
    "engine.planner.allow_for_augmentation": lambda found: dataclasses.replace(found, source_disagreement=1.0),
    "correction.fitting.estimate_classes": lambda found: found._replace(prior=found.prior.flip(0)),
    "correction.fitting.balance_alone": lambda found: None,
    "engine.shipping.are_same": lambda found: False,
    "callbacks.saver.is_last_step": lambda found: False,
}


class Saved(Model):
    finished = ()

    def on_save_checkpoint(self, checkpoint):
        self.finished += (checkpoint["callbacks"]["DomainAdaptation"]["is_finished"],)


def outvoted():
    """A rank that acted on its own judgement would end with another model, or miss a collective."""
    with contextlib.ExitStack() as stack:
        for name, change in DISSENT.items() if RANK else ():
            own = pkgutil.resolve_name(f"lightning_ctc.{name}")
            stack.enter_context(mock.patch(f"lightning_ctc.{name}", lambda *a, f=own, g=change, **k: g(f(*a, **k))))
        model, saving = Saved(), ModelCheckpoint(f"outvoted {RANKS}", every_n_train_steps=10)
        classes = diagnosed(1.5, [58, 58, 4], model, saving, enable_checkpointing=True)

        # Nothing moves in training, since each rank's BatchNorm sees other rows.
        net = torch.nn.Sequential(torch.nn.BatchNorm1d(6, momentum=0.0), torch.nn.Linear(6, 3))
        net[1].load_state_dict({"weight": 3 * torch.eye(3, 6), "bias": torch.full((3,), -4.5)})
        fixed = Stepping(lambda self, b: F.binary_cross_entropy_with_logits(self.net(b[0]), b[1]), 0.0, net=net)
        source, (target, _) = label_sets([0.5, 0.4, 0.2], 480), label_sets([0.2, 0.4, 0.8], 480, seed=1)
        adapt = DomainAdaptation(loader(target, batch_size=96 // RANKS), seed=0)
        train(fixed, adapt, source=in_order(tuple(map(mine, source)), 96))
        assert adapt.diagnosis.shift == "balance"
    return classes | {"finished": model.finished, "labels": (fixed.state_dict(), adapt.target_prior)}


def dense(task):
    """More positions than a step samples. Every sample gets the same random numbers, so both draw the same."""
    if task == "pixels":
        (source, target), net = (
            (pictures([0.6, 0.3, 0.1], 4, 20), pictures([0.2, 0.3, 0.5], 4, 20, seed=1)[:1]),
            pixel_net(),
        )
        model = Stepping(lambda self, batch: F.cross_entropy(self.net(batch[0]), batch[1]), 0.1, net=net)
    elif task == "tokens":
        source, target = sentences([0.6, 0.3, 0.1], 4), unlabelled(sentences([0.2, 0.3, 0.5], 4, seed=1))
        errors = lambda self, b: F.cross_entropy(self.net(b["input_ids"]).mT, b["labels"], reduction="none")  # noqa: E731
        model = Stepping(lambda self, batch: errors(self, batch).mean(), 0.1, net=token_net())
    else:
        source, target = label_sets([0.5, 0.4, 0.2], 24), label_sets([0.2, 0.4, 0.8], 24, shift=1.0, seed=1)[:1]
        model = Stepping(lambda self, b: F.binary_cross_entropy_with_logits(self.net(b[0]), b[1]), 0.1, net=Model())
    source = {key: mine(x) for key, x in source.items()} if task == "tokens" else tuple(map(mine, source))
    results = {}
    for name, losses in (("given", [CTC(), CDAN()]), ("default", None)):
        copied = copy.deepcopy(model)
        adapt = DomainAdaptation(
            DataLoader(in_order(target).dataset, 24 // RANKS), losses=losses, optimizer=sgd, seed=0
        )
        train(copied, adapt, source=in_order(source, 24))
        results[name] = copied.state_dict(), adapt.target_prior
    return results


def with_labels_and_unknown_rows():
    model, few = Model(), loader(*blobs([2, 2, 1], shift=0.7, seed=3))
    target = loader(blobs([10, 4, 2, 8], shift=0.3, seed=1)[0], batch_size=24 // RANKS)
    adapt = DomainAdaptation(target, losses=[CTC()], optimizer=sgd, seed=0, labelled_target=few, unknown_classes=True)
    train(model, adapt)
    return {"model": model.state_dict(), "prior": adapt.target_prior}


def already_trained():
    source, target = blobs([8] * 3, spread=0.3), blobs([12, 8, 4], shift=1.5, spread=0.3, seed=1)[:1]
    source, target = (loader(*rows, batch_size=24 // RANKS) for rows in (source, target))
    with without_verdicts():
        result = adapt_model(Model(), target, source=source, steps=3, seed=0, progress_bar=False, losses=[MMD()])
    return {"model": result.model.state_dict(), "prior": result.target_prior}


def resumed():
    """From the reference's checkpoint, so with another number of ranks."""
    model, adapt = Model(), DomainAdaptation(target(), losses=[CTC(), CDAN()], optimizer=sgd, seed=0)
    saving = ModelCheckpoint("saved" if RANKS == 1 else "later", "{step}", save_top_k=-1)
    train(
        model,
        adapt,
        saving,
        ckpt_path="saved/step=4.ckpt" if RANKS > 1 else None,
        max_epochs=2,
        enable_checkpointing=True,
    )
    return {"model": model.state_dict(), "prior": adapt.target_prior}


def averaged_and_saved():
    """Each epoch's file holds an average with its own correction. Most steps pass no target."""
    (x, y), rows = blobs([60, 40, 20], spread=1.5), blobs([20, 20, 80], spread=1.5, seed=1)[0]
    batches = [(mine(rows), mine(labels)) for rows, labels in zip(x.split(24), y.split(24), strict=True)]
    source = loader(*map(torch.cat, zip(*batches, strict=True)), batch_size=24 // RANKS)
    model, adapt = Model(lr=0.5), DomainAdaptation(loader(rows, batch_size=24 // RANKS), seed=0)
    saving = ModelCheckpoint(f"averaged {RANKS}", "{step}", save_top_k=-1)
    averaging = [lightning_callbacks.WeightAveraging()] if hasattr(lightning_callbacks, "WeightAveraging") else []
    train(model, *averaging, adapt, saving, source=source, max_epochs=3, enable_checkpointing=True)
    assert adapt.diagnosis.action == "correct"
    saved = torch.load(f"averaged {RANKS}/step=10.ckpt")["state_dict"]
    return {"model": model.state_dict(), "saved": saved, "source prior": adapt.source_prior}


def several_targets():
    targets = {
        name: loader(blobs([6, 4, 2], shift=shift, seed=1)[0], batch_size=12 // RANKS)
        for name, shift in (("a", 1.0), ("b", -1.0))
    }
    model, adapt = Model(), DomainAdaptation(targets, losses=[CTC(), CDAN()], optimizer=sgd, seed=0)
    train(model, adapt)
    return {"model": model.state_dict()} | {name: adapt.for_target(name).target_prior for name in targets}


def uneven():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return uneven_ranks.every_run(train, RANK)


def estimators_alone():
    (x, y), target_x = blobs([20, 20, 20], spread=2), blobs([40, 15, 5], seed=1, spread=2)[0]
    results = {}
    for estimator in (BBSE(), MLLS()):
        estimator.update(Domain(mine(x), mine(x)[:, :3], mine(y)), Domain(mine(target_x), mine(target_x)[:, :3]))
        results[type(estimator).__name__] = estimator.compute(), estimator.interval()
    return results


def collectives():
    """How many one step makes, besides DDP's own."""
    counts, made = [], []

    class Counting(Model):
        def on_train_batch_end(self, *args):
            counts.append(len(made))

    with contextlib.ExitStack() as stack:
        for name in ("all_gather", "all_reduce"):
            original = getattr(dist, name)
            stack.callback(setattr, dist, name, original)
            setattr(dist, name, lambda *args, original=original, **kwargs: made.append(1) or original(*args, **kwargs))
        train(Counting(), DomainAdaptation(target(), losses=sharpening_losses()))
    return counts[2] - counts[1]


def side_group_timeout():
    """The seconds that the gloo group is given when the default group's backend is another."""
    if RANKS == 1:
        return None
    with mock.patch.object(dist, "get_backend", lambda: "nccl"), mock.patch.dict(distributed._host_groups, clear=True):
        distributed.gather_domains(Domain(torch.ones(1, 1)), Domain(torch.ones(1, 1)))
        (group,) = distributed._host_groups.values()
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def every_loss():
    """The losses' gradients add up, so a fault in any one shows in a fit of them all."""
    return {
        "callback": in_callback(lambda: [make() for make in LOSSES.values()], prior="mmd"),
        "alone": alone(LOSSES),
        "uneven alone": alone(LOSSES, [9, 3]),
        "corrected": diagnosed(0.0),
        "sharpened": diagnosed(1.5),
        "outvoted": outvoted(),
        "reweighted": in_callback(lambda: [CDAN()], prior=[0.6, 0.3, 0.1], reweight=True),
        "manual": in_callback(lambda: [CTC(), CDAN()], Manual),
        "accumulated": in_callback(lambda: [CTC(), CDAN()], trainer={"accumulate_grad_batches": 2}),
        "uneven callback": uneven_in_callback([9, 3]),
        **{task: dense(task) for task in ("pixels", "tokens", "labels")},
        "few and unknown": with_labels_and_unknown_rows(),
        "trained": already_trained(),
        "several targets": several_targets(),
        "resumed": resumed(),
        "averaged": averaged_and_saved(),
        "estimators": estimators_alone(),
        "collectives": collectives(),
        "timeout": side_group_timeout(),
        "composed": composed_step(),
        # Last, as it leaves the collectives wrapped.
        "uneven ranks": uneven() if RANKS > 1 else None,
    }


def all_at_once():
    return {"even": in_callback(lambda: [make() for make in LOSSES.values()]), "uneven": uneven_in_callback([5, 3, 4])}


def two_nodes():
    return in_callback(lambda: [CTC(), CDAN()])


if __name__ == "__main__":
    torch.save(globals()[sys.argv[1]](), f"rank_{RANK}.pt")
