"""What each release stored opens whole and resumes. The fixtures were written by that release, and never again."""

from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F

from lightning_ctc import CDAN, CTC, DomainAdaptation
from tests.capture.steps import Stepping
from tests.helpers import ROOT, Model, blobs, fit, loader, target_loader
from tests.tasks.dense import pictures, pixel_net


def stored(name):
    path = ROOT / f"tests/fixtures/format_{name}.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    return path, checkpoint["state_dict"], checkpoint["callbacks"]["DomainAdaptation"]


class AtStart(L.Callback):
    """The model and the callback's state as a resumed run begins."""

    def on_train_start(self, trainer, model):
        self.weights = {name: x.clone() for name, x in model.state_dict().items()}
        self.state = trainer.callbacks[0].state_dict()


def with_trained_losses():
    discriminator = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
    losses = [CTC(components=4), CDAN(mapping="random", random_features=8, discriminator=discriminator)]
    return DomainAdaptation(target_loader(), losses=losses, prior="mlls")


def three_classes(shift):
    return Model(norm=True), blobs([40] * 3), blobs([60, 40, 20], shift=shift, seed=1)[0]


#: The model and the data of the runs of eight steps that wrote these.
RUNS = {
    "2_sharpen": lambda: three_classes(1.5),
    "2_corrected": lambda: three_classes(0.0),
    "3_sharpen": lambda: three_classes(1.5),
    "3_uncorrected": lambda: three_classes(0.0),
    "3_refitted": lambda: (
        Model(outputs=2, lr=0.5),
        blobs([60] * 2, spread=2.5),
        blobs([100, 20], seed=1, spread=2.5)[0] + torch.tensor([0, 0, 2.0, 2, 2, 2]),
    ),
    "3_normalized": lambda: (
        Stepping(lambda self, batch: F.cross_entropy(self.net(batch[0]), batch[1]), 0.1, net=pixel_net(norm=True)),
        pictures([0.7, 0.2, 0.1], 16),
        pictures([0.7, 0.2, 0.1], 16, shift=2.0, seed=1)[0],
    ),
}


def resume(name, epochs):
    (model, source, target), start = RUNS[name](), AtStart()
    adapt = DomainAdaptation(loader(target, batch_size=120))
    fit(model, adapt, start, source=loader(*source, batch_size=120), ckpt_path=stored(name)[0], max_epochs=epochs)
    return model, adapt, start


@pytest.mark.parametrize("name", ["1_default", "1_trained", *RUNS])
def test_it_opens_whole(name):
    state, opened = stored(name)[2], DomainAdaptation()
    opened.load_state_dict(state)
    assert state["format"] == int(name[0])
    assert opened.source_prior.equal(state["priors"]["source"]) and opened.target_prior.equal(state["priors"]["target"])
    if state["format"] > 1:
        assert opened.target_prior_interval.equal(state["priors"]["bounds"])
        assert (opened.diagnosis.reason == state["diagnosis"]["reason"]) == (name != "3_uncorrected")
    opened.write_report("report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert ("is corrected" in page) == (name in ("2_corrected", "3_refitted"))


def test_the_users_losses_of_format_1_go_on_with_their_parameters():
    (path, _, state), start, adapt = stored("1_trained"), AtStart(), with_trained_losses()
    fit(Model(norm=True), adapt, start, ckpt_path=path, max_epochs=3)
    for key in ("objective", "target_position", "batch_norm"):
        assert str(start.state[key]) == str(state[key])
    torch.testing.assert_close(start.state["optimizer"]["optimizer"]["state"], state["optimizer"]["optimizer"]["state"])
    assert adapt.state_dict()["history"]["batches"] == 12


def test_the_defaults_of_format_1_are_diagnosed_and_go_on_under_todays_recipe():
    adapt = DomainAdaptation(target_loader())
    fit(Model(norm=True), adapt, ckpt_path=stored("1_default")[0], max_epochs=3)
    assert adapt.diagnosis is not None and adapt.state_dict()["objective"]["running.class_rows"].sum() == 12 * 12


@pytest.mark.parametrize("name", ["2_sharpen", "3_sharpen"])
def test_a_run_that_sharpened_goes_on_with_what_its_losses_remember(name):
    old, (_, adapt, start) = stored(name)[2]["objective"], resume(name, 8)
    new = start.state["objective"]
    keys, features = (old["losses.1.keys"], old["losses.2.rows"]) if name[0] == "2" else (old["losses.0.rows"],) * 2
    assert new["losses.0.masses"].equal(old["losses.0.masses"]) and new["losses.1.keys"].equal(keys[:120, :8])
    assert new["losses.2.rows"].equal(features if name[0] == "2" else features[:, -11:-3])
    assert adapt.diagnosis.action == "sharpen" and adapt.state_dict()["history"]["batches"] == 8


@pytest.mark.parametrize("name", ["2_corrected", "3_refitted", "3_normalized"])
def test_a_finished_run_keeps_its_model_and_a_longer_one_trains_on_without_the_correction(name):
    _, weights, state = stored(name)
    torch.testing.assert_close(resume(name, 8)[0].state_dict(), weights, atol=0, rtol=0)

    before = {name: values[0] for name, values in state["ending"].get("replaced", {}).items()}
    before[f"{state['head']}.bias"] = state["ending"]["bias"]
    _, adapt, start = resume(name, 9)
    torch.testing.assert_close(start.weights, weights | before, atol=0, rtol=0)
    assert adapt.diagnosis.action == state["diagnosis"]["action"] and adapt.state_dict()["correction"]["shifts"]


def test_a_run_that_was_not_corrected_yet_ends_as_an_unbroken_one():
    (whole, source, target), resumed = RUNS["3_uncorrected"](), resume("3_uncorrected", 8)[0]
    adapt = DomainAdaptation(loader(target, batch_size=120), seed=0)
    fit(whole, adapt, source=loader(*source, batch_size=120), max_epochs=8)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-5, rtol=0)
