"""Several targets in one fit, and several sources."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from lightning_ctc import CIC, DomainAdaptation
from lightning_ctc.functional._transfer import between_sources
from tests.helpers import Adam, accuracy, assert_same_weights, blobs, fit, loader, loop_mmd

SOURCE = blobs([300] * 3, spread=2.0)
NORTH, SOUTH = blobs([630, 180, 90], spread=2.0, seed=1), blobs([90, 180, 630], spread=2.0, seed=2)
PRIOR = torch.tensor([0.7, 0.2, 0.1])
APART = blobs([200] * 3, spread=0.5)
MOVED = {"east": blobs([150] * 3, spread=0.5, shift=3.0, seed=1), "home": blobs([200, 80, 20], spread=0.5, seed=3)}
ODD_NAME = "../<b>south</b>"


def train(targets, *hooks, source=SOURCE, norm=False, steps=60, **options):
    model = Adam(norm=norm)
    adapt = DomainAdaptation(
        {name: loader(rows[0], batch_size=50) for name, rows in targets.items()}, class_names=["a", "b", "c"]
    )
    fit(
        model,
        adapt,
        *hooks,
        source=loader(*source, batch_size=60),
        max_epochs=steps * 60 // len(source[1]),
        enable_checkpointing=bool(hooks),
        **options,
    )
    return model, adapt


def test_each_target_gets_its_own_prior_and_model_and_fit_leaves_the_uncorrected_one():
    (model, adapt), plain = train({"north": NORTH, ODD_NAME: SOUTH}), Adam()
    fit(plain, source=loader(*SOURCE, batch_size=60), max_steps=60)
    for name, rows, prior in (("north", NORTH, PRIOR), (ODD_NAME, SOUTH, PRIOR.flip(0))):
        result = adapt.for_target(name)
        assert (result.target_prior - prior).abs().max() < 0.08 and result.diagnosis.action == "correct"
        assert accuracy(result.model, *rows) > accuracy(plain, *rows) + 0.03
        result.add_labels({row: rows[1][row] for row in result.rows_to_label()})
    assert_same_weights(model, plain, atol=0)
    assert adapt.target_prior is None and adapt.correction is None and "corrected for no target" in adapt.diagnosis.done
    adapt.write_report("report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "Target: ../&lt;b&gt;south" in page and "<b>" not in page and "<td>c</td>" in page
    with pytest.raises(ValueError, match=r"no target named 'west'.*'north'"):
        adapt.for_target("west")
    with pytest.raises(RuntimeError, match="for_target"):
        adapt.rows_to_label()


@pytest.mark.parametrize(("shift", "has_clusters"), [(0.0, True), (-3.0, False)])
def test_targets_that_moved_their_own_ways_share_no_clusters(shift, has_clusters):
    other = blobs([200, 80, 20], spread=0.5, shift=shift, seed=3)
    adapt = train({"east": MOVED["east"], "other": other}, source=APART, norm=True, steps=10)[1]
    names = [loss["name"] for loss in adapt.state_dict()["recipe"]["losses"]]
    assert "NeighborAgreement" in names and ("ClusterAgreement" in names) == has_clusters


def test_wandb_gets_each_targets_diagnosis_prior_and_plot(monkeypatch):
    for key in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{key}_DIR", str(Path.cwd()))
    logger = WandbLogger(offline=True)
    train({"north": NORTH, ODD_NAME: SOUTH}, steps=15, logger=logger)
    config, files = dict(logger.experiment.config["adaptation"]), Path(logger.experiment.dir)
    logger.experiment.finish()
    # Or later tests would find this one's service.
    wandb.teardown()
    assert [(own["name"], own["action"]) for own in config["targets"]] == [(ODD_NAME, "correct"), ("north", "correct")]
    table = json.loads(next(files.glob("media/table/**/*.json")).read_text(encoding="utf-8"))
    assert [row[:2] for row in table["data"]] == [[name, label] for name in (ODD_NAME, "north") for label in "abc"]
    assert len(list(files.glob("media/images/**/target_*/prior*"))) == 2


def test_only_a_shifted_target_is_trained_on_and_resuming_is_exact():
    saving = ModelCheckpoint(".", "{step}", save_top_k=-1)
    model, adapt = train(MOVED, saving, source=APART, norm=True)
    results = {name: adapt.for_target(name) for name in MOVED}
    assert [result.diagnosis.action for result in results.values()] == ["sharpen", "correct"]
    assert min(accuracy(results[name].model, *MOVED[name]) for name in MOVED) > 0.9
    resumed, again = train(dict(reversed(MOVED.items())), source=APART, norm=True, ckpt_path="step=30.ckpt")
    assert_same_weights(resumed, model, atol=0)
    assert_same_weights(again.for_target("east").model, results["east"].model, atol=0)

    checkpoint, loaded, stored = torch.load("step=60.ckpt", weights_only=True), Adam(norm=True), DomainAdaptation()
    loaded.load_state_dict(checkpoint["state_dict"])
    stored.load_state_dict(checkpoint["callbacks"]["DomainAdaptation"])
    assert_same_weights(stored.for_target("home", model=loaded).model, results["home"].model, atol=0)


def test_resuming_with_other_names_diagnoses_them_anew():
    train({"north": NORTH, "south": SOUTH}, ModelCheckpoint(".", "{step}"), steps=30)
    adapt = train({"north": SOUTH, "west": NORTH}, ckpt_path="step=30.ckpt")[1]
    assert adapt.for_target("north").target_prior[2] > 0.6 < adapt.for_target("west").target_prior[0]


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ({"a": loader(NORTH[0]), "b": loader(NORTH[0][:0])}, {}, "Target 'b': The target is empty"),
        ({"a": loader(NORTH[0]), 2: loader(NORTH[0])}, {}, "name must be a string"),
        (
            {"a": loader(NORTH[0]), "b": loader(SOUTH[0])},
            {"prior": [0.7, 0.2, 0.1]},
            "each of several targets has its own",
        ),
    ],
)
def test_bad_targets_are_named(targets, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DomainAdaptation(targets, **options)


class TwoLosses(Adam):
    def training_step(self, batch, batch_idx):
        return sum(F.cross_entropy(self(x), y) for x, y in batch.values()) / 2


class OneLoss(Adam):
    def training_step(self, batch, batch_idx):
        x, y = map(torch.cat, zip(*batch.values(), strict=True))
        return F.cross_entropy(self(x), y)


@pytest.mark.parametrize("kind", [TwoLosses, OneLoss, Adam])
def test_each_source_has_its_own_prior_and_all_of_them_count(kind):
    source, options = {"0": loader(*NORTH, batch_size=30), "1": loader(*SOUTH, batch_size=30)}, {}
    if kind is Adam:
        rows = map(torch.cat, zip((*NORTH, torch.zeros(900).long()), (*SOUTH, torch.ones(900).long()), strict=True))
        source, options = loader(*rows, batch_size=60, shuffle=True), {"source_domain": lambda batch: batch[2]}
    x = blobs([630, 180, 90], spread=2.0, seed=7)[0]
    model, adapt = kind(), DomainAdaptation(loader(x, batch_size=50), **options)
    fit(model, adapt, source=source, max_steps=60)
    torch.testing.assert_close(adapt.source_priors, {"0": PRIOR, "1": PRIOR.flip(0)})
    torch.testing.assert_close(adapt.source_prior, torch.tensor([0.4, 0.2, 0.4]))
    assert (model(x).softmax(1).mean(0) - PRIOR).abs().max() < 0.08


def test_sources_that_each_lack_a_class():
    rows = {"0": blobs([300, 300, 0], spread=2.0), "1": blobs([0, 300, 300], spread=2.0, seed=1)}
    adapt = DomainAdaptation(loader(NORTH[0], batch_size=50))
    fit(TwoLosses(), adapt, source={name: loader(*own, batch_size=30) for name, own in rows.items()}, max_steps=60)
    assert [prior.tolist() for prior in adapt.source_priors.values()] == [[0.5, 0.5, 0], [0, 0.5, 0.5]]
    assert (adapt.target_prior - PRIOR).abs().max() < 0.08


def test_the_distance_between_sources_is_the_mean_of_each_classes_mmd():
    rows, labels, sources = torch.randn(30, 4).double(), torch.arange(30) % 3, (torch.arange(30) < 11).double()
    expected = sum(
        loop_mmd(rows[(labels == label) & (sources == source)], rows[labels == label], [1.5])
        for label, source in zip(labels, sources, strict=True)
    )
    assert between_sources(rows, F.one_hot(labels).double(), sources, 1.5).item() == pytest.approx(expected / 30)


def test_matching_classes_between_sources_drops_a_feature_that_differs_between_them():
    def site(strength, seed):
        x, y = blobs([150] * 3, spread=1.2, seed=seed)
        return torch.cat([x[:, :3], strength * F.one_hot(y) + 0.3 * x[:, 3:]], 1), y

    sources = {
        name: loader(*site(strength, seed), batch_size=45)
        for seed, (name, strength) in enumerate({"a": 1, "b": 3}.items())
    }
    scores, unseen = [], site(-2, 9)
    for weight in (0, 30):
        model = TwoLosses()
        adapt = DomainAdaptation(loader(site(2, 5)[0], batch_size=45), losses=[CIC(between_sources=weight)])
        fit(model, adapt, source=sources, max_steps=150)
        scores.append(accuracy(model, *unseen))
    assert scores[1] > scores[0] + 0.15
