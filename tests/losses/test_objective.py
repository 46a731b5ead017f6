"""What a step may not do, whatever the machine: wait for the device, or outgrow the batch."""

import pytest
import torch

from lightning_ctc import CDAN, CIC, Domain
from lightning_ctc.engine.learner import Learner
from lightning_ctc.engine.recipe import Recipe
from lightning_ctc.losses.faults import Faults
from lightning_ctc.tasks.multiclass import Multiclass
from tests.helpers import CLASSES, FEATURES, LOSSES, domains, sharpening_losses


@pytest.mark.parametrize(
    ("name", "prior"), [*((name, "bbse") for name in LOSSES), (None, "bbse"), (None, "rlls"), (None, "mmd")]
)
def test_a_step_reads_no_value_back(name, prior):
    """A meta tensor has no values, so whatever would wait for a GPU fails on it."""
    recipe = Recipe.resolve([LOSSES[name]()] if name else sharpening_losses(), prior, False, Multiclass(CLASSES), None)
    learner = Learner(
        recipe, FEATURES, Multiclass(CLASSES), torch.nn.Linear(FEATURES, CLASSES, device="meta"), torch.zeros(())
    )
    learner.to("meta")
    source, target = (Domain(*(x if x is None else x.to("meta") for x in d)) for d in domains(dtype=torch.float32))
    leaves = [x.requires_grad_() for x in target[:2]]
    learner.objective().evaluate(source, target, None, 0.5).total.backward()
    assert learner.running._batches == 1 and any(x.grad is not None for x in leaves)


@pytest.mark.parametrize(
    ("losses", "field", "value", "error", "message"),
    [
        ([CIC()], "labels", CLASSES, ValueError, "out of range"),
        ([CIC()], "features", torch.nan, FloatingPointError, "term 'cic' is.*A source batch"),
        ([], "features", torch.nan, FloatingPointError, "term 'features' is"),
    ],
)
def test_a_fault_between_two_reads_is_reported_once(monkeypatch, losses, field, value, error, message):
    monkeypatch.setattr("lightning_ctc.priors.running.is_free_to_read", lambda _: False)
    recipe = Recipe.resolve(losses, "bbse", False, Multiclass(CLASSES), None)
    learner = Learner(recipe, FEATURES, Multiclass(CLASSES), None, torch.zeros(()))
    source, target = domains(dtype=torch.float32)
    bad = source._replace(**{field: torch.full_like(getattr(source, field), value)})
    faults = Faults()
    for batch in (source, bad, bad, source):
        _, terms, checks = learner.objective().evaluate(batch, target, None, 0.5)
        faults.add(checks, terms)
    with pytest.raises(error, match=message):
        faults.raise_any()
    faults.raise_any()
    assert learner.running.class_rows.sum() == 2 * len(source.labels)


@pytest.mark.parametrize("make", [CDAN, CIC])
def test_a_thousand_classes_never_meet_the_features_in_an_outer_product(make):
    rows, width, classes = 16, 2048, 1000
    loss = make(num_features=width, num_classes=classes, estimator="bbse")
    source, target = (
        Domain(torch.randn(rows, width, requires_grad=True), torch.randn(rows, classes), torch.arange(rows))
        for _ in range(2)
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        loss(source, target).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 4 * rows * width * classes / 4
