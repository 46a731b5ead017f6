"""The policy by tables, with no Trainer."""

import dataclasses

import pytest
import torch

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import Evidence, diagnose, diagnose_without_source
from lightning_ctc.policy.plan import RULES, Setting, choose_rule, make_plan
from lightning_ctc.tasks import Binary, Multiclass, Multilabel, Regression, Segmentation, Tagging
from tests.helpers import blobs

SHIFTED = Evidence(basis="residual", shift="inputs", source_disagreement=0.1, target_disagreement=0.5)
SHARPENING, REFINING = ["MCC", "NeighborAgreement", "ClusterAgreement"], ["NeighborAgreement", "ClusterAgreement"]


def plan_for(evidence=None, config=None, **setting):
    evidence, config = dataclasses.replace(SHIFTED, **evidence or {}), config or Config()
    setting = Setting(**{"task": Multiclass(5)} | setting)
    return make_plan(choose_rule(evidence, setting, config), evidence, setting, config)


def names(plan):
    return [kind.__name__ for kind, _ in plan.losses]


TABLE = [
    ({"shift": "balance"}, {"batch_norm": "vectors"}, "left alone", [], "source", None),
    ({"shift": "unknown", "target_disagreement": None}, {"batch_norm": "vectors"}, "left alone", [], "source", None),
    ({"source_disagreement": 0.61}, {"batch_norm": "vectors"}, "overlap", [], "source", None),
    ({"target_disagreement": 0.61}, {"is_trained": True}, "overlap", [], "source", None),
    ({}, {"task": Binary(2), "batch_norm": "vectors"}, "two classes", [], "source", None),
    ({}, {"task": Binary(2), "batch_norm": "vectors", "has_labels": True}, "batch norm", SHARPENING, "joint", None),
    ({"source_disagreement": 0.59}, {"batch_norm": "positions"}, "batch norm", SHARPENING, "target", None),
    ({}, {"batch_norm": "positions", "unknown_classes": True}, "batch norm", SHARPENING, "joint", None),
    ({}, {"batch_norm": "vectors", "has_source": False}, "batch norm", SHARPENING, "target", None),
    ({}, {}, "untrained", [], "source", 0.1),
    ({}, {"is_trained": True}, "split clusters", SHARPENING, "target", None),
    ({"is_reviewed": True}, {}, "split clusters", SHARPENING, "target", None),
    ({"is_reviewed": True, "target_disagreement": 0.2}, {}, "whole clusters", REFINING, "target", None),
    ({}, {"only_watches": True, "batch_norm": "vectors"}, "watching", [], "source", None),
    ({}, {"task": Regression(2, torch.zeros(1)), "batch_norm": "vectors"}, "regression", ["CIC"], "joint", None),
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


@pytest.mark.parametrize(("weight", "loss"), zip(("mcc", "neighbor", "cluster"), SHARPENING, strict=True))
def test_each_loss_is_switched_off_alone(weight, loss):
    usual, changed = (plan_for(config=Config(**x), batch_norm="vectors") for x in ({}, {f"{weight}_weight": 0}))
    assert changed == dataclasses.replace(usual, losses=[spec for spec in usual.losses if spec[0].__name__ != loss])


def test_the_test_for_overlap_is_switched_off_alone():
    for evidence, setting, rule, *_ in TABLE:
        without = plan_for(evidence, Config(most_overlap=torch.inf), **setting)
        assert (without == plan_for(evidence, **setting)) == (rule != "overlap")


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
