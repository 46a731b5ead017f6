import base64
import csv
import json
import os
import re
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from torch import nn

from lightning_ctc import CDAN, CIC, DANN, MMD, AdaptationLoss, Domain, DomainAdaptation, LossMonitor
from lightning_ctc.reporting.history import History
from tests.helpers import (
    Adam,
    HandWritten,
    Model,
    Spy,
    assert_same_weights,
    blobs,
    fit,
    loader,
    target_loader,
    wandb_records,
    without_verdicts,
)
from tests.processes import apart

PLOTS = {f"adapt/plots/{name}" for name in ("prior", "prior_over_time", "embedding", "losses")}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_is_self_contained_and_names_stay_text():
    names, adapt = ["<script>alert(1)</script>", "$a^$ & b", "_猫"], DomainAdaptation(target_loader())
    fit(Model(), adapt)
    adapt.write_report("new/report.html", class_names=names)
    page = Page("new/report.html")
    assert set(names) <= set(page.text)
    assert f"{adapt.target_prior[0]:.1%}" in page.text
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    pictures = [ElementTree.fromstring(base64.b64decode(source.split("base64,")[1])) for source in sources]
    assert len(pictures) == 4
    assert all(
        names[1] in "".join(picture.itertext()) and names[2] in "".join(picture.itertext()) for picture in pictures[:2]
    )
    with pytest.raises(ValueError, match="all 3 classes"):
        adapt.write_report("report.html", class_names=["one"])


class Collapse(AdaptationLoss):
    def compute(self, source, target, context):
        return {"collapse": -5 * target.logits.log_softmax(1)[:, 0].mean()}


@pytest.mark.parametrize(
    ("losses", "shift", "steps", "expected"),
    [
        (lambda: None, 0.3, 120, set()),
        (list, 0.3, 1, {"unreliable"}),
        (lambda: [Collapse()], 3, 120, {"collapsed"}),
        (lambda: [DANN(weight=1e-4)], 1.2, 120, {"discriminator won"}),
    ],
)
def test_each_warning_appears_when_it_should(losses, shift, steps, expected):
    adapt = DomainAdaptation(loader(blobs([40, 30, 20], shift=shift, seed=1)[0], batch_size=45), losses=losses())
    with without_verdicts():
        fit(Adam(), adapt, source=loader(*blobs([30] * 3), batch_size=45), max_steps=steps)
    adapt.write_report("report.html")
    found = set(re.findall("unreliable|collapsed|discriminator won", " ".join(Page("report.html").text)))
    assert expected <= found and bool(found) == bool(expected)


def test_the_history_stays_bounded(monkeypatch):
    monkeypatch.setattr("lightning_ctc.reporting.history.MOST_POINTS", 32)
    adapt = DomainAdaptation(target_loader(), losses=[Spy()])
    fit(Model(), adapt, max_steps=75)
    history = adapt.state_dict()["history"]
    assert [point["step"] for point in history["points"]] == list(range(1, 76, 4))
    assert 512 <= sum(len(rows) for rows, _, _ in history["recent"]) < 512 + 12


def test_scalars_reach_any_logger_and_figures_reach_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    table, board = CSVLogger("table"), TensorBoardLogger("board")
    fit(Model(), DomainAdaptation(target_loader(), losses=[CDAN()]), logger=[table, board], log_every_n_steps=2)
    rows = list(csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["adapt/cdan_accuracy"] and row["adapt/prior/2"]] == ["1", "3"]
    assert set(EventAccumulator(board.log_dir).Reload().Tags()["images"]) == PLOTS


def test_the_diagnosis_reaches_wandbs_config_each_time_that_it_changes():
    class WandbLogger(CSVLogger):
        def log_hyperparams(self, params):
            actions.extend(part["diagnosis"]["action"] for key, part in params.items() if key == "adaptation")

        def log_metrics(self, metrics, step=None):
            pass

    actions, target = [], loader(blobs([40, 30, 20], shift=1.5, seed=1)[0], batch_size=45)
    with mock.patch("lightning_ctc.reporting.reporter.log_figures"):
        fit(Adam(), DomainAdaptation(target), source=loader(*blobs([60] * 3)), max_steps=50, logger=WandbLogger("."))
    assert actions == ["wait", "sharpen", "sharpen"]  # The last time, it says what labels would add.


def test_a_loss_alone_gets_the_same_from_one_callback():
    model, reference, monitor = HandWritten(CIC(), prior=None), HandWritten(CIC(), prior=None), LossMonitor()
    trainer = fit(model, monitor)
    fit(reference)
    assert_same_weights(model, reference, atol=0)
    assert trainer.callback_metrics["adapt/cic"] == model.align.terms["cic"]
    monitor.write_report("report.html")
    assert sum(tag == "img" for tag, _ in Page("report.html").tags) == 4
    with pytest.raises(ValueError, match="found no adaptation loss"):
        fit(Model(), LossMonitor())


def train_with_wandb(devices):
    import wandb

    os.environ |= {f"WANDB_{name}_DIR": str(Path.cwd()) for name in ("DATA", "CACHE", "CONFIG")}
    adapt = DomainAdaptation(target_loader(24, 6), losses=[CDAN(distribution="bernoulli")])
    trainer = fit(Model(), adapt, logger=WandbLogger(offline=True), log_every_n_steps=1, devices=devices)
    if trainer.is_global_zero:
        torch.save(adapt.target_prior, "prior.pt")
        wandb.finish()
        wandb.teardown()


@pytest.mark.parametrize("devices", [1, 2])
def test_wandb_gets_one_run_with_config_scalars_table_and_plots(devices):
    apart(train_with_wandb, devices, ranks=devices)
    (run,) = Path("wandb").glob("offline-run-*")
    records = wandb_records(run)
    keys = [item.key or item.nested_key[0] for record in records for item in record.history.item]
    assert PLOTS | {"adapt/prior_table"} <= set(keys)
    assert keys.count("adapt/cdan_accuracy") == keys.count("adapt/prior/0") == 4
    assert any("bernoulli" in item.value_json for record in records for item in record.config.update)
    assert len(list(run.glob("files/media/images/**/*.png"))) == 4
    (table,) = run.glob("files/media/table/**/*.json")
    assert [row[2] for row in json.loads(table.read_text())["data"]] == pytest.approx(torch.load("prior.pt").tolist())


def test_the_history_keeps_copies_and_not_the_tokens_behind_them():
    history, tokens = History(), torch.randn(12, 197, 8)
    history.add(0, {}, None, Domain(tokens[:, 0]), Domain(tokens[:, 0], tokens[:, 1, :3]))
    expected = tokens[:, 0].clone()
    tokens.zero_()
    assert torch.equal(history.recent[0][0], expected)
    assert all(x.untyped_storage().nbytes() == 4 * x.numel() for x in (*history.early[0], *history.recent[0]))


def test_two_losses_of_one_class_are_both_logged():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = MMD(bandwidth=9.0), MMD(bandwidth=0.5)

        def forward(self, *args, **options):
            return self.wide(*args, **options) + self.narrow(*args, **options)

    model = HandWritten(Twice())
    logged = fit(model, LossMonitor()).callback_metrics
    assert (
        logged["adapt/mmd"] == model.align.wide.terms["mmd"] != logged["adapt/mmd_1"] == model.align.narrow.terms["mmd"]
    )


def test_a_loss_that_no_optimizer_holds_is_named():
    model = HandWritten(DANN(num_features=8, num_classes=3))
    model.configure_optimizers = lambda: torch.optim.SGD(model.backbone.parameters(), 0.1)
    with pytest.warns(UserWarning, match="No optimizer holds the parameters of DANN"):
        fit(model, LossMonitor())


@pytest.mark.parametrize("key", ["adapt/mmd", "adapt/prior/0", "adapt/information"])
def test_a_checkpoint_that_monitors_between_epochs_sees_each_steps_own_value(key):
    best = ModelCheckpoint(monitor=key, save_top_k=-1, every_n_train_steps=11)
    adapt = DomainAdaptation(loader(blobs([40, 30, 20], shift=1, seed=1)[0]), losses=[MMD()])
    source = loader(*blobs([200] * 3), shuffle=True)
    fit(Model(), adapt, best, source=source, max_steps=44, enable_checkpointing=True)
    assert len({float(score) for score in best.best_k_models.values()}) == 4


def test_a_score_that_an_epoch_did_not_compute_is_absent():
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            self(batch[0])

        def on_train_epoch_end(self):
            present.append("adapt/weighted_accuracy" in self.trainer.callback_metrics)

    present, adapt = [], DomainAdaptation(target_loader())
    fit(Validating(), adapt, validation=loader(*blobs([4] * 3)), max_epochs=4, check_val_every_n_epoch=2)
    assert present == [False, True, False, True]
