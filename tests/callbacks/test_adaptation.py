"""The callback against hand-written modules, and on known shifts."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_ctc import CDAN, CIC, CTC, MMD, AdaptationLoss, DomainAdaptation
from tests.helpers import (
    LOSSES,
    PRIOR,
    SIZES,
    Adam,
    HandWritten,
    Model,
    accuracy,
    as_it_trains,
    assert_same_weights,
    assert_untouched,
    blobs,
    fit,
    loader,
    sgd,
    source_loader,
    target_loader,
    target_rows,
)


@pytest.mark.parametrize("policy", ["joint", "target", "source"])
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "ctc_projected"])
def test_weights_and_statistics_equal_a_hand_written_modules(name, policy):
    loss = LOSSES[name](**SIZES)
    model, reference = Model(norm=True), HandWritten(copy.deepcopy(loss), policy, norm=True)
    adapt = DomainAdaptation(target_loader(), losses=[loss], prior=PRIOR, batch_norm=policy, optimizer=sgd)
    fit(model, adapt), fit(reference)
    assert_same_weights(as_it_trains(model, adapt), reference)
    if policy == "target":
        torch.testing.assert_close(model.backbone[1].running_mean, model.backbone[0](target_rows()).mean(0))
    torch.testing.assert_close(list(loss.parameters()), list(reference.align.parameters()))
    assert (model.backbone[0].weight - Model().backbone[0].weight).abs().max() > 1e-3
    assert_untouched(model)


def test_cic_solves_the_prior_on_each_batch_unless_it_is_switched_off():
    solved, reference, off, plain = Model(), HandWritten(CIC(joint=False), prior=None), Model(), HandWritten(MMD())
    switched_off = DomainAdaptation(target_loader(), losses=[CIC()], prior=None)
    fit(solved, adapt := DomainAdaptation(target_loader(), losses=[CIC(joint=False)]))
    fit(off, switched_off)
    fit(reference), fit(plain)
    assert_same_weights(as_it_trains(solved, adapt), reference)
    assert_same_weights(off, plain)
    assert switched_off.target_prior is None


def test_without_a_prior_cdan_is_the_papers_and_the_model_is_not_corrected():
    loss, model = CDAN(**SIZES), Model(norm=True)
    paper = CDAN(balance=False, discriminator=copy.deepcopy(loss.discriminator), **SIZES)
    fit(model, DomainAdaptation(target_loader(), losses=[loss], prior=None, optimizer=sgd))
    fit(reference := HandWritten(paper, prior=None, norm=True))
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("other", "options", "prior", "delay"),
    [
        (CTC, {}, PRIOR, 0.25),
        (CIC, {}, "auto", 0.25),
        (CTC, {"delay": 0.0}, PRIOR, 0.0),
        (MMD, {"delay": 0.5}, PRIOR, 0.5),
        (MMD, {}, PRIOR, 0.0),
        (CTC, {"balance": False}, PRIOR, 0.0),
        (CTC, {}, None, 0.0),
    ],
)
def test_cdan_leaves_the_first_quarter_to_cic_unless_it_is_the_papers(other, options, prior, delay):
    class Summing(nn.Module):
        """Notes the gradient that it passes back to the map, whose rows sum to their features' sum."""

        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, rows):
            if rows.requires_grad:
                rows.register_hook(lambda gradient: given.append(gradient[:, 0].abs().sum()))
            return self.gain * rows.sum(1)

    class Noting(CDAN):
        def compute(self, source, target, context):
            rows = [domain.features.clone() for domain in (source, target)]
            for features in rows:
                features.register_hook(lambda gradient: got.append(gradient[:, 0].abs().sum()))
            return super().compute(source._replace(features=rows[0]), target._replace(features=rows[1]), context)

    given, got = [], []
    losses = [other(), Noting(discriminator=Summing(), **options)]
    fit(Model(), DomainAdaptation(target_loader(), losses=losses, prior=prior), max_steps=8)
    done = ((torch.arange(8) / 8 - delay) / (1 - delay)).clamp_min(0)
    assert min(given) > 0
    torch.testing.assert_close(
        torch.stack(got).view(8, 2).sum(1) / torch.stack(given), 2 / (1 + (-10 * done).exp()) - 1
    )


def test_reweighting_equals_a_weighted_cross_entropy():
    x, y = blobs([6, 4, 2])

    class Weighted(Model):
        def training_step(self, batch, batch_idx):
            weights = torch.tensor(PRIOR[::-1]) / torch.tensor([6 / 12, 4 / 12, 2 / 12])
            return (weights[y] * F.cross_entropy(self(x), y, reduction="none")).mean()

    model, reference = Model(), Weighted()
    fit(model, DomainAdaptation(target_loader(), losses=[], prior=PRIOR[::-1], reweight=True), source=loader(x, y))
    fit(reference, source=loader(x, y))
    assert_same_weights(model, reference)


def test_the_running_estimate_weights_the_source_rows():
    class Spy(AdaptationLoss):
        def compute(self, source, target, context):
            self.weights, self.labels = context.source_weights(), source.labels
            return {"spy": 0 * source.features.sum()}

    spy = Spy()
    fit(Model(), DomainAdaptation(loader(blobs([80, 15, 5])[0], batch_size=50), losses=[spy]), max_steps=120)
    by_class = torch.stack([spy.weights[spy.labels == c].mean() for c in range(3)])
    torch.testing.assert_close(by_class, 0.9 * 3 * torch.tensor([0.8, 0.15, 0.05]) + 0.1, atol=0.25, rtol=0)


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(6) + random.random() + np.random.rand()


@pytest.mark.parametrize("prior", ["mmd", "bbse", "rlls", "mlls"])
def test_watching_changes_nothing_not_even_random_numbers(prior):
    outcomes = []
    for callbacks in ([], [DomainAdaptation(DataLoader(Noisy(), 8), losses=[], prior=prior, reweight=False)]):
        model = Model(norm=True, dropout=0.3)
        random.seed(0), np.random.seed(0)
        fit(model, *callbacks, source=loader(*blobs([16] * 3), shuffle=True), max_steps=12)
        outcomes.append((model.state_dict(), torch.rand(1), random.random(), np.random.rand()))
        assert all(module.training for module in model.modules())
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)
    assert callbacks[0].target_prior.sum().item() == pytest.approx(1)


def test_target_labels_never_affect_training():
    models = [Model(norm=True), Model(norm=True)]
    for model, labels in zip(models, (torch.zeros(12).long(), torch.arange(12) + 50), strict=True):
        fit(model, DomainAdaptation(loader(target_rows(), labels), seed=0))
    assert_same_weights(*models, atol=0)


def test_a_frozen_batch_norm_stays_frozen():
    model = Model(norm=True)
    model.backbone[1].eval()
    for policy in ("joint", "target", "source"):
        fit(model, DomainAdaptation(target_loader(), batch_norm=policy))
    assert not model.backbone[1].training and not model.backbone[1].running_mean.any()


def spurious(counts, seed, flipped):
    """The last three features give the source's label away, and are merely offset in the target."""
    x, y = blobs(counts, seed=seed, spread=1.0)
    return torch.cat([x[:, :3], x[:, 3:] / 2 + (torch.tensor([5.0, 0, 0]) if flipped else 3 * F.one_hot(y, 3))], 1), y


def target_accuracy(counts, steps=200, **options):
    source, (x, y) = spurious([100] * 3, 0, False), spurious(counts, 1, True)
    model, adapt = Adam(norm=True), DomainAdaptation(loader(x, batch_size=48), **options)
    fit(model, adapt, source=loader(*source, batch_size=48, shuffle=True, drop_last=True), max_steps=steps)
    return accuracy(model, x, y), adapt


@functools.cache
def baseline(prior, steps):
    """It shares batches too, so that BatchNorm cannot take the credit."""

    class Nothing(AdaptationLoss):
        def compute(self, source, target, context):
            return {"nothing": 0 * source.features.sum()}

    torch.manual_seed(0)
    return target_accuracy([100] * 3, steps, losses=[Nothing()], prior=prior)[0]


# Entropy collapses a classifier like this one. It is for tokens and several labels.
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "entropy"])
def test_each_loss_helps_on_a_known_shift(name):
    # Left to find its own prior, the paper's objective matches this whole target to one class.
    prior = (1 / 3,) * 3 if name == "cic_paper" else "auto"
    # A discriminator has to learn first.
    steps = 200 if name in ("dann", "cdan", "cdan_random") else 100
    assert target_accuracy([100] * 3, steps, losses=[LOSSES[name]()], prior=prior)[0] > baseline(prior, steps) + 0.05


def test_under_a_skewed_target_the_defaults_beat_plain_mmd_and_find_the_prior():
    (ours, adapt), (plain, _) = target_accuracy([210, 60, 30]), target_accuracy([210, 60, 30], losses=[MMD()])
    assert ours > 0.85 and ours > plain + 0.15
    torch.testing.assert_close(adapt.target_prior, torch.tensor([0.7, 0.2, 0.1]), atol=0.1, rtol=0)
    torch.testing.assert_close(adapt.source_prior, torch.ones(3) / 3, atol=0.02, rtol=0)
    # The adapted model has the target's balance already.
    assert not adapt.adjust_logits(torch.zeros(1, 3)).any()


@pytest.mark.parametrize("prior", ["mmd", "bbse", "rlls", "mlls"])
def test_a_class_without_target_rows_gets_a_share_near_zero(prior):
    x, y = blobs([70, 30, 0], seed=1)
    model, adapt = Adam(), DomainAdaptation(loader(x, batch_size=50), prior=prior)
    fit(model, adapt, source=loader(*blobs([50] * 3), batch_size=50), max_steps=150)
    torch.testing.assert_close(adapt.target_prior, torch.tensor([0.7, 0.3, 0]), atol=0.06, rtol=0)
    assert accuracy(model, x, y) > 0.95
    assert adapt.target_prior_interval[2, 0] < 0.01


def test_a_projection_is_folded_into_the_head():
    model, loss = Adam(), CTC(components=4)
    fit(model, DomainAdaptation(target_loader(), losses=[loss, CDAN()]), max_steps=20)
    w = loss.projection.detach()
    torch.testing.assert_close(w.T @ w, torch.eye(4))
    torch.testing.assert_close(model.head.weight @ w @ w.T, model.head.weight)


def test_each_term_is_logged():
    trainer = fit(Model(), DomainAdaptation(target_loader(), losses=[CTC(), CDAN(), MMD(), MMD(bandwidth=9.0)]))
    terms = {
        "task_loss",
        "ctc",
        "ctc_shift",
        "ctc_head",
        "cdan",
        "cdan_accuracy",
        "mmd",
        "mmd_3",
        "information",
        "density",
    }
    assert set(trainer.callback_metrics) == {f"adapt/{term}" for term in terms}


def test_a_dict_output_is_kept_and_none_skips_the_batch():
    def skipping(base):
        class Skipping(base):
            def training_step(self, batch, batch_idx):
                return None if batch_idx in (0, 2) else {"loss": super().training_step(batch, batch_idx), "note": 7}

            def on_train_batch_end(self, outputs, batch, batch_idx):
                assert outputs.get("note") == (None if batch_idx in (0, 2) else 7)

        return Skipping

    model, reference = skipping(Model)(), skipping(HandWritten)(MMD())
    fit(model, DomainAdaptation(target_loader(), losses=[MMD()], prior=None))
    fit(reference)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "em"}, "'auto', 'mmd', 'bbse', 'rlls', 'mlls'"),
        ({"batch_norm": "both"}, "'joint', 'target', 'source'"),
        ({"task": "ranking"}, "'multiclass'"),
        ({"reweight": "yes"}, "True, False"),
        ({"reweight": True, "prior": None}, "needs a prior"),
        ({"losses": [CIC]}, "loss instances"),
        ({"losses": CIC()}, "list of loss"),
        ({"head": nn.Linear(1, 1)}, "layer's name"),
        ({"head": "fc"}, "names no layer"),
        ({"prior": [0.5, 0.5]}, "each of the 3 classes"),
        ({"task": "binary"}, "head with 3 outputs"),
        ({"optimizer": lambda parameters: None, "losses": [CTC()]}, "must return an optimizer"),
        ({"target": None}, "has no target"),
        ({"target": loader(torch.zeros(0, 6))}, "target is empty"),
        ({"target": loader(torch.zeros(9, 5))}, r"refused the target batch, of shape \(9, 5\).*\(12, 6\)"),
        ({"target": target_loader().dataset}, "pass `batch_size=`"),
        ({"target": [target_loader(), target_loader()]}, "Several targets need names"),
        ({"source": loader(blobs([4] * 3)[0], torch.arange(12) % 3 + 1)}, "out of range: they run from 1 to 3"),
        ({"source": loader(blobs([8] * 3)[0], torch.arange(24) // 7)}, "out of range: they run from . to 3"),
        ({"source": loader(blobs([4] * 3)[0], torch.arange(12.0) % 3)}, "never cast"),
        ({"source": loader(blobs([4] * 3)[0], torch.ones(12, 3))}, "Multi-label"),
        ({"source": loader(blobs([4] * 3)[0])}, "No labels were found"),
    ],
)
@pytest.mark.parametrize("norm", [False, True])
def test_bad_input_names_the_cause_and_leaves_the_model_clean(options, message, norm):
    options, model = {"target": target_loader(), "source": source_loader()} | options, Model(norm=norm)
    source = options.pop("source")
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, DomainAdaptation(**options), source=source)
    assert_untouched(model)


def test_the_defaults_adapt_to_a_target_that_lacks_a_class():
    source, (target, truth) = loader(*blobs([100] * 3), batch_size=60), blobs([200, 0, 100], shift=1.0, seed=1)
    plain, model, adapt = Adam(), Adam(), DomainAdaptation(loader(target, batch_size=60))
    fit(plain, source=source, max_steps=200)
    fit(model, adapt, source=source, max_steps=200)
    assert accuracy(model, target, truth) > max(0.95, accuracy(plain, target, truth))
    torch.testing.assert_close(adapt.target_prior, torch.tensor([2 / 3, 0, 1 / 3]), atol=0.05, rtol=0)


def planted_shift_accuracy(loss, seed=0):
    """Fixed features, in which each class of the target has moved its own way: only the head can adapt."""
    (x, y), (target, truth) = blobs([100] * 3, seed=seed, spread=0.5), blobs([100] * 3, seed=seed + 50, spread=0.5)
    target = target + torch.tensor([[-1.3, 1.3, 0, 1, 0, 0], [0, -1.3, 1.3, 0, 1, 0], [1.3, 0, -1.3, 0, 0, 1]])[truth]
    model = Adam(seed=seed)
    model.backbone, model.head = nn.Identity(), nn.Linear(6, 3)
    adapt = DomainAdaptation(loader(target, batch_size=60), losses=[loss])
    fit(model, adapt, source=loader(x, y, batch_size=60), max_steps=300)
    return accuracy(model, target, truth)


def test_ctc_is_clearly_ahead_of_cic_on_a_planted_per_class_shift():
    assert planted_shift_accuracy(CTC()) > planted_shift_accuracy(CIC()) + 0.1
