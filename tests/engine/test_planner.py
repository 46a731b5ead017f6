"""The default recipe finds out what kind of shift it has, acts on that, and says so."""

import copy
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchmetrics.functional.classification import binary_auroc

from lightning_ctc import CDAN, CTC, DomainAdaptation
from lightning_ctc.functional._labels import as_class_logits
from tests.helpers import Adam, Model, accuracy, as_it_trains, assert_same_weights, blobs, fit, loader

SKEWED = torch.tensor([0.8, 0.15, 0.05])


def problem(*, shift=0.0, spread=0.7, counts=(480, 90, 30)):
    source, (x, y) = blobs([200] * len(counts), spread=spread), blobs(list(counts), shift=shift, spread=spread, seed=1)
    return loader(*source, batch_size=60), loader(x, batch_size=60), x, y


def train(model, source, target, *callbacks, steps=100, trainer=None, **options):
    adapt = DomainAdaptation(target, seed=0, **options)
    fit(model, adapt, *callbacks, source=source, max_steps=steps, **trainer or {})
    return adapt


def plain(model, source, steps=100):
    fit(model, source=source, max_steps=steps)
    return model


def covers(adapt, truth):
    lower, upper = adapt.target_prior_interval.T
    return bool(((lower <= truth) & (truth <= upper)).all())


def test_where_only_the_balance_differs_only_the_bias_moves_and_accuracy_rises():
    source, target, x, y = problem(spread=2.2)
    reference, model = plain(Adam(norm=True, dropout=0.2), source), Adam(norm=True, dropout=0.2)
    with mock.patch("lightning_ctc.callbacks.adaptation.rank_zero_info") as log:
        adapt = train(model, source, target)
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("balance", "correct")
    assert_same_weights(model.backbone, reference.backbone, atol=0)
    assert torch.equal(model.head.weight, reference.head.weight)
    assert accuracy(model, x, y) > accuracy(reference, x, y) + 0.08
    assert (adapt.target_prior - SKEWED).abs().sum() < 0.15 and covers(adapt, SKEWED)
    assert torch.equal(adapt.adjust_logits(x[:, :3]), x[:, :3])
    adapt.write_report("report.html")
    for text in (log.call_args.args[0], Path("report.html").read_text(encoding="utf-8")):
        assert "No shift of the inputs was found" in text


def test_two_overlapping_classes_under_a_shift_are_left_alone():
    source, _target, x, _y = problem(shift=0.5, spread=2.5, counts=(60, 540))
    reference, model = plain(Adam(outputs=2, norm=True), source), Adam(outputs=2, norm=True)
    adapt = train(model, source, loader(x + torch.tensor([0, 0, 3, 3, 3, 3]), batch_size=60))
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("inputs", "correct")
    assert_same_weights(model.backbone, reference.backbone, atol=0)
    assert covers(adapt, torch.tensor([0.1, 0.9]))


@pytest.mark.parametrize(("norm", "shift", "action"), [(True, 1.5, "sharpen"), (False, 1.15, "refine")])
def test_classes_that_lie_apart_are_adapted(norm, shift, action):
    source, target, x, y = problem(shift=shift, spread=0.5 if norm else 0.4, counts=(150, 300, 150))
    reference, model = plain(Adam(norm=norm), source, 200), Adam(norm=norm)
    adapt = train(model, source, target, steps=200)
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("inputs", action)
    assert accuracy(model, x, y) > 0.98
    assert accuracy(model, x, y) >= accuracy(reference, x, y) + (0.05 if norm else 0.04)
    assert adapt.state_dict()["batch_norm"] == ("joint" if norm else "source")
    torch.testing.assert_close(adapt.target_prior, torch.tensor([0.25, 0.5, 0.25]), atol=0.02, rtol=0)


@pytest.mark.parametrize("outputs", [1, 2])
def test_two_classes_that_lie_apart_are_not_sharpened(outputs):
    def rows(counts, shift):
        y = torch.repeat_interleave(torch.tensor(counts))
        return 0.5 * torch.randn(len(y), 6) + torch.eye(6)[0] * (3 * y[:, None] - 1.5) + shift, y

    source, (x, y) = loader(*rows([300, 300], 0.0), batch_size=600), rows([420, 180], 1.5)
    reference, model = (Stepping(outputs=outputs, norm=True) for _ in range(2))
    adapt = train(model, source, loader(x, batch_size=60), steps=40)
    assert adapt.diagnosis.action == "correct" and "split the common one" in adapt.diagnosis.reason
    assert_same_weights(model.backbone, plain(reference, source, 40).backbone, atol=0)
    before, after = ((as_class_logits(m.eval()(x)).argmax(1) == y).float().mean() for m in (reference, model))
    assert after > before - 0.031 and covers(adapt, torch.tensor([0.7, 0.3]))


def test_batch_norm_over_positions_keeps_the_domains_apart():
    model, (source, target, *_) = Model(), problem(shift=1.5, spread=0.3)
    model.backbone = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(6, 8))
    assert train(model, source, target, steps=3).state_dict()["batch_norm"] == "target"


def test_an_empty_list_of_losses_only_watches():
    source, target, _x, _ = problem(spread=2.2)
    watched, reference = Adam(), plain(Adam(), source)
    adapt = train(watched, source, target, losses=[])
    assert_same_weights(watched, reference, atol=0)
    assert adapt.diagnosis.action == "watch" and (adapt.target_prior - SKEWED).abs().sum() < 0.15
    assert adapt.adjust_logits(torch.zeros(1, 3)).argmax() == 0


def test_own_losses_get_the_diagnosis_the_estimate_and_the_correction():
    source, target, x, y = problem(spread=2.2)
    adapt = train(model := Adam(), source, target, losses=[CTC(), CDAN()])
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("balance", "align")
    assert "head is corrected" in adapt.diagnosis.reason and covers(adapt, SKEWED)
    assert accuracy(model, x, y) > accuracy(as_it_trains(model, adapt), x, y) + 0.04
    assert accuracy(model, x, y) > accuracy(plain(Adam(), source), x, y) + 0.04


def test_three_overlapping_classes_under_a_shift_are_matched():
    source = loader(*blobs([60, 200, 600], spread=1.7), batch_size=60, shuffle=True)
    x, y = blobs([400, 200, 100], shift=-1.0, spread=1.7, seed=1)
    adapt = train(model := Adam(), source, loader(x, batch_size=60), steps=150)
    assert adapt.diagnosis.action == "refine" and "overlap" in adapt.diagnosis.reason
    assert accuracy(model, x, y) > accuracy(plain(Adam(), source, 150), x, y) + 0.05


@pytest.mark.parametrize("validation", ["usual", "other classes", None])
def test_a_source_that_is_only_augmented_is_not_adapted(validation):
    class Validating(Adam):
        def validation_step(self, batch, batch_idx):
            pass

    def zoomed(rows):
        x, y = default_collate(rows)
        return x * (1 + torch.rand(len(x), 1) ** 3), y

    source, target, *_ = problem()
    x, y = blobs([40] * 3, seed=2)
    held_out = {"source": loader(x, y + 5 * (validation == "other classes"), batch_size=120)}
    # Lightning has not yet loaded the validation rows when the run is diagnosed.
    options = {"validation": held_out, "num_sanity_val_steps": 0, "check_val_every_n_epoch": 5} if validation else {}
    source, model = DataLoader(source.dataset, 60, collate_fn=zoomed), (Validating if validation else Adam)(norm=True)
    found = train(model, source, target, steps=12, trainer=options).diagnosis
    assert (found.shift, found.action) == ("balance" if validation == "usual" else "unknown", "correct")
    assert "validation loader" in found.reason


class Stepping(Adam):
    def __init__(self, logits=lambda z: z, weights=None, **options):
        super().__init__(**options)
        self.logits, self.weights = logits, weights

    def training_step(self, batch, batch_idx):
        logits = self.logits(self(batch[0]))
        if logits.shape[1] == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], batch[1].float())
        return F.cross_entropy(logits, batch[1], self.weights)


@pytest.mark.parametrize(
    "options", [{}, {"logits": lambda z: z / 0.25}, {"weights": torch.tensor([0.2, 2.0])}, {"outputs": 1}]
)
def test_the_corrected_model_predicts_the_known_balance_whatever_the_step_does_to_its_logits(options):
    source, target, x, _ = problem(spread=2.5, counts=(540, 60))
    model = Stepping(**{"outputs": 2} | options)
    train(model, source, target, prior=[0.9, 0.1])
    logits = model.logits(model(x))
    share = logits.sigmoid().mean() if logits.shape[1] == 1 else logits.softmax(1)[:, 1].mean()
    assert share.item() == pytest.approx(0.1, abs=0.03)


def test_a_head_that_cannot_carry_the_correction_is_left_and_named():
    source, target, *_ = problem(spread=2.2)
    model = Stepping()
    model.head = nn.Linear(8, 3, bias=False).requires_grad_(False)
    reference = plain(copy.deepcopy(model), source)
    with pytest.warns(UserWarning, match="no bias that can carry.*`adjust_logits`"):
        adapt = train(model, source, target)
    assert_same_weights(model, reference, atol=0)
    assert adapt.adjust_logits(torch.zeros(1, 3)).softmax(1)[0, 0] > 0.5
    assert adapt.diagnosis.action == "watch" and "is corrected" not in adapt.diagnosis.reason


def test_without_a_prior_nothing_is_corrected():
    source, target, *_ = problem(spread=2.2)
    model = Adam()
    adapt = train(model, source, target, steps=20, prior=None)
    assert adapt.target_prior is None and "`prior=None` switches the correction off" in adapt.diagnosis.reason
    assert_same_weights(model, plain(Adam(), source, 20), atol=0)


@pytest.mark.parametrize(
    ("shift", "norm", "stop"), [(0.0, True, 10), (1.5, True, 10), (1.5, False, 1), (1.5, False, 10)]
)
def test_a_resumed_run_keeps_its_decision_and_ends_the_same(shift, norm, stop):
    source, target, *_ = problem(shift=shift, spread=0.5)
    source = DataLoader(source.dataset, 600)
    saving = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_epochs=stop)
    models, trainer = [Adam(norm=norm), Adam(norm=norm, seed=1)], {"enable_checkpointing": True}
    whole = train(models[0], source, target, saving, steps=30, trainer=trainer)
    resumed = train(models[1], source, target, steps=30, trainer={"ckpt_path": f"saved/step={stop}.ckpt"})
    assert resumed.diagnosis == whole.diagnosis and whole.diagnosis.action != "wait"
    assert_same_weights(*models, atol=0)
    assert torch.equal(resumed.target_prior_interval, whole.target_prior_interval)


def test_the_last_checkpoint_is_corrected_and_a_longer_run_goes_on_from_before_that():
    source, target, *_ = problem(spread=2.2)
    short, longer, whole = Adam(), Adam(seed=1), Adam()
    saving = {"max_epochs": 2, "enable_checkpointing": True}
    train(short, source, target, ModelCheckpoint(".", "last"), steps=-1, trainer=saving)
    assert torch.equal(torch.load("last.ckpt")["state_dict"]["head.bias"], short.head.bias)
    assert not torch.equal(short.head.bias, plain(Adam(), source, 20).head.bias)
    train(longer, source, target, steps=-1, trainer={"max_epochs": 4, "ckpt_path": "last.ckpt"})
    train(whole, source, target, steps=-1, trainer={"max_epochs": 4})
    assert_same_weights(longer, whole, atol=0)


def test_a_run_that_stops_early_is_corrected_too():
    source, target, x, _ = problem(spread=2.2)
    model, stopping = Adam(), EarlyStopping("adapt/task_loss", min_delta=9, patience=5, check_on_train_epoch_end=True)
    adapt = train(model, source, target, stopping, steps=1000)
    assert model.trainer.global_step == 60
    torch.testing.assert_close(model(x).softmax(1).mean(0), adapt.target_prior, atol=0.02, rtol=0)


def test_a_source_that_can_be_read_once_is_diagnosed_from_its_first_batches():
    class Once(IterableDataset):
        rows = iter(list(zip(*blobs([2000] * 3, spread=2.2), strict=True)))

        def __iter__(self):
            return self.rows

    class Counting(L.Callback):
        batches = 0

        def on_train_batch_end(self, *args):
            self.batches += 1

    counting = Counting()
    adapt = train(Adam(), DataLoader(Once(), 60), problem(spread=2.2)[1], counting)
    assert counting.batches == 100 and adapt.diagnosis.shift == "balance"
    assert (adapt.target_prior - SKEWED).abs().sum() < 0.15


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_step_that_mixes_rows_in_eval_mode_is_not_diagnosed(only_in_training):
    class Mixing(Adam):
        def training_step(self, batch, batch_idx):
            (x, y), order = batch, torch.randperm(len(batch[1]))
            share = 1 if only_in_training and not self.training else torch.rand(())
            logits = self(share * x + (1 - share) * x[order])
            return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])

    adapt = train(Mixing(), *problem()[:2])
    assert adapt.diagnosis.shift == ("balance" if only_in_training else "unknown")
    assert (adapt.target_prior - SKEWED).abs().sum() < 0.2


def test_a_rare_event_is_found_rare():
    (x, y), model = blobs([2970, 30], spread=2.7, seed=1), Adam(outputs=2, norm=True)
    adapt = train(model, loader(*blobs([1500] * 2, spread=2.7), batch_size=100), loader(x, batch_size=100), steps=150)
    assert adapt.target_prior[1] < 0.07 and covers(adapt, torch.tensor([0.99, 0.01]))
    assert binary_auroc(model.eval()(x).softmax(1)[:, 1].detach(), y) > 0.75


def test_three_rows_give_wide_intervals_and_rule_no_class_out():
    source, target, *_ = problem(counts=(2, 1, 0))
    model = Adam()
    assert train(model, source, target).target_prior_interval.diff().min() > 0.4
    assert accuracy(model, *blobs([50] * 3, seed=2)) > 0.95


def test_a_model_that_is_less_sure_than_it_is_right_does_not_overshoot():
    class Smoothed(Adam):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.5)

    adapt = train(Smoothed(outputs=2), *problem(spread=2.2, counts=(420, 180))[:2])
    assert adapt.target_prior[1].item() == pytest.approx(0.3, abs=0.08) and covers(adapt, torch.tensor([0.7, 0.3]))


def test_a_final_reading_that_gives_no_rows_is_reported():
    class Failing(Adam):
        def forward(self, x):
            return super().forward(x) * (torch.nan if self.global_step == 5 else 1)

    with pytest.warns(UserWarning, match="no finite logits on the target"):
        adapt = train(Failing(), *problem(spread=2.2)[:2], steps=5)
    assert "nor corrected for" in adapt.diagnosis.reason
