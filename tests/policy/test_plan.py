"""The policy by tables, with no Trainer."""

import dataclasses

import pytest
import torch

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import Evidence, allow_for_augmentation, diagnose, diagnose_without_source
from lightning_ctc.policy.plan import RULES, Setting, choose_rule, make_plan
from lightning_ctc.tasks import Binary, Multiclass, Multilabel, Regression, Segmentation, Tagging
from tests.helpers import blobs

SHIFTED = Evidence(basis="residual", shift="inputs", source_disagreement=0.1, target_disagreement=0.5)
REFINING, MATCHING = ["NeighborAgreement", "ClusterAgreement"], ["CIC", "NeighborAgreement"]
SHARPENING = ["MCC", *REFINING, "CIC"]
SENSOR = {"distance": 1.0, "standardized_distance": 0.3, "explained": 0.8}
REGRESSION = {"task": Regression(2, torch.zeros(1)), "batch_norm": "vectors"}
OWN = {"has_losses": True, "batch_norm": "positions"}


def plan_for(evidence=None, config=None, **setting):
    evidence, config = dataclasses.replace(SHIFTED, **evidence or {}), config or Config()
    setting = Setting(**{"task": Multiclass(5)} | setting)
    return make_plan(choose_rule(evidence, setting, config), evidence, setting, config)


def names(plan):
    return [kind.__name__ for kind, _ in plan.losses]


TABLE = [
    ({"shift": "balance"}, {"batch_norm": "vectors"}, "left alone", [], "source", None),
    ({"shift": "unknown", "target_disagreement": None}, {"batch_norm": "vectors"}, "left alone", [], "source", None),
    ({"source_disagreement": 0.61}, {"batch_norm": "vectors"}, "overlap", MATCHING, "joint", None),
    ({"target_disagreement": 0.61}, {"is_trained": True}, "overlap", MATCHING, "target", None),
    ({"distance": 0.2, "balance_distance": 0.2}, {"batch_norm": "positions"}, "batch norm", SHARPENING, "joint", None),
    ({"distance": 0.4, "balance_distance": 0.2}, {"batch_norm": "positions"}, "batch norm", SHARPENING, "target", None),
    ({}, OWN, "own losses", [], "target", None),
    ({}, OWN | {"has_prior": False}, "own losses", [], "joint", None),
    ({}, OWN | {"task": Binary(2)}, "own losses", [], "joint", None),
    ({"shift": "balance"}, OWN, "own losses", [], "joint", None),
    ({}, {"task": Binary(2), "batch_norm": "vectors"}, "two classes", [], "source", None),
    ({}, {"task": Binary(2), "batch_norm": "vectors", "has_labels": True}, "batch norm", SHARPENING, "joint", None),
    ({"source_disagreement": 0.59}, {"batch_norm": "positions"}, "batch norm", SHARPENING, "target", None),
    ({}, {"batch_norm": "positions", "unknown_classes": True}, "batch norm", SHARPENING, "joint", None),
    ({}, {"batch_norm": "vectors", "has_source": False}, "batch norm", SHARPENING[:3], "target", None),
    ({}, {}, "untrained", [], "source", 0.1),
    ({}, {"is_trained": True}, "split clusters", SHARPENING, "target", None),
    ({"is_reviewed": True}, {}, "split clusters", SHARPENING, "target", None),
    ({"is_reviewed": True, "target_disagreement": 0.2}, {}, "whole clusters", REFINING, "target", None),
    ({}, {"only_watches": True, "batch_norm": "vectors"}, "watching", [], "source", None),
    (SENSOR | {"standardized_distance": 0.9}, REGRESSION, "regression", ["CIC"], "joint", None),
    (SENSOR, REGRESSION, "rescaled", [], "source", None),
    (SENSOR | {"explained": 0.2}, REGRESSION, "moved labels", [], "source", None),
    (SENSOR | {"balance_distance": 0.8}, REGRESSION, "moved labels", [], "source", None),
    (SENSOR | {"shift": "balance"}, REGRESSION, "left alone", [], "source", None),
    ({"is_sorted": True}, {"batch_norm": "vectors"}, "sorted", [], "source", None),
    ({}, {"task": Multiclass(1000), "batch_norm": "vectors"}, "batch norm", ["MCC", "CIC"], "joint", None),
    ({"target_disagreement": 0.1}, {"task": Multiclass(1000), "is_trained": True}, "left alone", [], "source", None),
    ({}, {"task": Segmentation(3), "batch_norm": "positions"}, "dense", [], "source", None),
    ({}, {"task": Tagging(3)}, "dense", ["Entropy"], "source", None),
    ({}, {"task": Multilabel(3)}, "dense", ["Entropy"], "source", 0.25),
    ({"is_reviewed": True}, {"task": Multilabel(3)}, "dense", ["Entropy"], "source", None),
    ({"is_reviewed": True, "shift": "balance"}, {"task": Multilabel(3)}, "left alone", [], "source", None),
]


@pytest.mark.parametrize(("evidence", "setting", "rule", "losses", "batch_norm", "review_at"), TABLE)
def test_the_plan(evidence, setting, rule, losses, batch_norm, review_at):
    plan = plan_for(evidence, **setting)
    assert (plan.rule, names(plan), plan.batch_norm, plan.review_at) == (rule, losses, batch_norm, review_at)


def test_the_table_reaches_every_rule():
    assert {row[2] for row in TABLE} == set(RULES)


@pytest.mark.parametrize(("weight", "loss"), [*zip(("mcc", "neighbor", "cluster", "cic"), SHARPENING, strict=True)])
def test_each_loss_is_switched_off_alone(weight, loss):
    usual, changed = (plan_for(config=Config(**x), batch_norm="vectors") for x in ({}, {f"{weight}_weight": 0}))
    assert changed == dataclasses.replace(usual, losses=[spec for spec in usual.losses if spec[0].__name__ != loss])


def test_the_test_for_overlap_is_switched_off_alone():
    for evidence, setting, rule, *_ in TABLE:
        without = plan_for(evidence, Config(most_overlap=torch.inf), **setting)
        assert (without == plan_for(evidence, **setting)) == (rule != "overlap")


@pytest.mark.parametrize("setting", [{"has_source": False}, {"task": Binary(2), "has_labels": True}])
def test_classes_that_overlap_are_left_alone_without_the_source_or_with_two(setting):
    assert not plan_for({"source_disagreement": 0.9}, batch_norm="vectors", **setting).losses


def outputs(counts, **options):
    x, y = blobs(counts, **options)
    return Outputs.from_logits(x[:, :3], y)._replace(features=x)


@pytest.mark.parametrize(
    ("shift", "spread", "kind", "overlaps"), [(0, 0.5, "balance", False), (1, 2.5, "inputs", True)]
)
def test_the_diagnosis(shift, spread, kind, overlaps):
    found = diagnose(
        outputs([100] * 3, spread=spread), outputs([220, 60, 20], shift=shift, spread=spread, seed=1), Config()
    )
    assert found.shift == kind and (found.source_disagreement > 0.36) == overlaps


@pytest.mark.parametrize(("moments", "kind"), [(None, "unknown"), (0.001, "balance"), (0.1, "inputs")])
def test_the_diagnosis_without_the_source(moments, kind):
    assert diagnose_without_source(outputs([50] * 3), moments, Config()).shift == kind


@pytest.mark.parametrize(
    ("noise", "shift", "validation", "basis", "kind"),
    [
        (1.0, 0.0, "source", "validation", "balance"),
        (1.0, 1.0, "source", "validation", "inputs"),
        (1.0, 0.0, None, "augmented", "unknown"),
        (1.0, 0.0, "few", "augmented", "unknown"),
        (0.3, 1.0, None, "residual", "inputs"),
        (0.3, 1.0, "target", "residual", "inputs"),
        (0.0, 1.0, "like the target", "residual", "inputs"),
    ],
)
def test_augmentation_is_told_from_a_shift(noise, shift, validation, basis, kind):
    clean, target = outputs([150] * 3), outputs([300, 100, 50], shift=shift, seed=1)
    # One-sided, as a crop only ever zooms in.
    views = [clean._replace(features=clean.features * (1 + noise * torch.rand(450, 1) ** 3)) for _ in range(2)]
    held_out = {
        "source": outputs([40] * 3, seed=2),
        "few": outputs([3] * 3, seed=2),
        "target": target,
        "like the target": outputs([40] * 3, shift=shift, seed=2),
    }
    naive = diagnose(views[0], target, Config())
    found = allow_for_augmentation(naive, views, lambda: held_out.get(validation), target, Config())
    assert naive.shift == "inputs" and (found.basis, found.shift) == (basis, kind)
