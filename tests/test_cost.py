"""What a step may not do, whatever the machine: wait for the device, or outgrow the batch."""

import pytest
import torch

from lightning_ctc import CDAN, CIC, Domain
from lightning_ctc.callbacks.objective import Objective
from lightning_ctc.callbacks.recipe import Recipe
from tests.helpers import CLASSES, FEATURES, LOSSES, domains


@pytest.mark.parametrize(
    ("name", "prior"), [*((name, "bbse") for name in LOSSES), (None, "bbse"), (None, "rlls"), (None, "mmd")]
)
def test_a_step_reads_no_value_back(name, prior):
    """A meta tensor has no values, so whatever would wait for a GPU fails on it."""
    recipe = Recipe.resolve(name and [LOSSES[name]()], prior, False, "multiclass", None)
    objective = Objective(recipe, FEATURES, CLASSES, None, torch.zeros(()))
    objective.to("meta")
    source, target = (Domain(*(x if x is None else x.to("meta") for x in d)) for d in domains(dtype=torch.float32))
    leaves = [x.requires_grad_() for x in target[:2]]
    objective(source, target, None, 0.5).backward()
    assert objective.running._batches == 1 and any(x.grad is not None for x in leaves)


@pytest.mark.parametrize(
    ("losses", "field", "value", "error", "message"),
    [
        (None, "labels", CLASSES, ValueError, "out of range"),
        (None, "features", torch.nan, FloatingPointError, "term 'cic' is"),
        ([], "features", torch.nan, FloatingPointError, "term 'features' is"),
    ],
)
def test_a_fault_between_two_reads_is_reported_once(monkeypatch, losses, field, value, error, message):
    monkeypatch.setattr("lightning_ctc.callbacks.objective.is_free_to_read", lambda _: False)
    recipe = Recipe.resolve(losses, "bbse", False, "multiclass", None)
    objective = Objective(recipe, FEATURES, CLASSES, None, torch.zeros(()))
    source, target = domains(dtype=torch.float32)
    bad = source._replace(**{field: torch.full_like(getattr(source, field), value)})
    for batch in (source, bad, bad, source):
        objective(batch, target, None, 0.5)
    with pytest.raises(error, match=message):
        objective.raise_faults()
    objective.raise_faults()
    assert objective.running.class_rows.sum() == 2 * len(source.labels)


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
