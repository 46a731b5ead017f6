"""The model that a user ends up with is the adapted one, however Lightning stops, averages, validates and saves."""

import copy
import functools
import random
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

from lightning_ctc import MCC, DomainAdaptation
from tests.helpers import Model, accuracy, assert_same_weights, assert_untouched, blobs, fit, loader

# Only the balance differs. A model that suits SKEWED predicts PRIOR on average, and a plain one is about 0.2 off.
EVEN, HELD_OUT, SKEWED = (blobs(n, spread=2.0, seed=s) for s, n in enumerate(([200] * 3, [40] * 3, [560, 160, 80])))
PRIOR = torch.tensor([0.7, 0.2, 0.1])
# Only the inputs differ. A plain model gets under 0.7 of MOVED right.
APART, APART_HELD_OUT = blobs([200] * 3, spread=0.5), blobs([40] * 3, spread=0.5, seed=2)
MOVED = blobs([150] * 3, spread=0.5, shift=3.0, seed=1)

needs_averaging = pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="needs Lightning 2.6")


class Net(Model):
    """With `positions`, its BatchNorm pools over them, so that each domain gets its own statistics."""

    def __init__(self, positions=False, **options):
        super().__init__(**{"lr": 0.3} | options)
        if positions:
            layers = nn.Unflatten(1, (6, 1)), nn.Conv1d(6, 8, 1), nn.BatchNorm1d(8), nn.ReLU(), nn.Flatten()
            self.backbone = nn.Sequential(*layers)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))
        self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())


def adapting(target=SKEWED, batch_size=60, **options):
    return DomainAdaptation(loader(target[0], batch_size=batch_size), seed=0, **options)


def ema():
    return callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.8))


def train(model, *hooks, source=EVEN, held_out=HELD_OUT, **options):
    saves = any(isinstance(hook, ModelCheckpoint) for hook in hooks)
    batches = {"source": loader(*source, batch_size=60), "validation": loader(*held_out, batch_size=120)}
    limit = {} if "max_steps" in options else {"max_epochs": 4}
    return fit(model, *hooks, **batches, **limit | {"enable_checkpointing": saves} | options)


def loaded(path, **options):
    model = Net(**options)
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model.eval()


def prior_error(model):
    return float((model.eval()(SKEWED[0]).detach().softmax(1).mean(0) - PRIOR).abs().max())


def opened(path):
    adapt = DomainAdaptation()
    adapt.load_state_dict(torch.load(path, weights_only=True)["callbacks"]["DomainAdaptation"])
    return adapt


class At(L.Callback):
    """Runs `action(trainer, model)` in one hook."""

    def __init__(self, hook, action):
        setattr(self, hook, lambda trainer, model, *_, **__: action(trainer, model))


def test_without_the_callback_neither_target_is_suited():
    train(first := Net()), train(second := Net(positions=True), source=APART)
    assert prior_error(first) > 0.12 and accuracy(second, *MOVED) < 0.7
    assert (first(SKEWED[0]).argmax(1) == 0).float().mean() < 0.62


class Trajectory(L.Callback):
    """The weights that each batch begins with."""

    def __init__(self):
        self.weights = {}

    def on_train_batch_start(self, trainer, model, *_):
        self.weights.setdefault(trainer.global_step, copy.deepcopy(model.state_dict()))


@needs_averaging
@pytest.mark.filterwarnings("ignore:The dirpath has changed")
@pytest.mark.parametrize("seed", range(12))
def test_under_random_settings_every_file_suits_the_target_and_resumes_exactly(seed):
    draw = random.Random(seed)
    positions = draw.random() < 0.5
    source, held_out, target = (APART, APART_HELD_OUT, MOVED) if positions else (EVEN, HELD_OUT, SKEWED)
    options = {"accumulate_grad_batches": draw.choice([1, 2]), "max_epochs": 3, "enable_checkpointing": True}
    options |= draw.choice([{}, {"val_check_interval": 4}, {"check_val_every_n_epoch": 2}])
    when = draw.choice([{}, {"every_n_train_steps": 4}, {"save_on_train_epoch_end": True}])
    extras = {
        "ema": lambda _: ema(),
        "early": lambda _: EarlyStopping("val_loss", min_delta=0.5, patience=2, strict=False),
        "best": lambda folder: ModelCheckpoint(folder, "best", "val_loss", save_on_train_epoch_end=False),
        "light": lambda folder: ModelCheckpoint(folder, "light", save_weights_only=True, every_n_epochs=3),
    }
    chosen = draw.sample(sorted(extras), draw.randint(1, 4))

    def run(folder, ckpt_path=None):
        model, trajectory = Net(positions), Trajectory()
        hooks = [adapting(target, 200), trajectory, ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)]
        hooks += [extras[name](folder) for name in chosen]
        random.Random(seed).shuffle(hooks)
        # Lightning starts a loader again in the middle of an epoch. This one has the same batch at every step.
        batches = torch.utils.data.DataLoader(range(10), None, collate_fn=lambda _: [x[:300] for x in source])
        fit(model, *hooks, source=batches, validation=loader(*held_out, batch_size=120), ckpt_path=ckpt_path, **options)
        return model, trajectory.weights

    def suits(model):
        """However little it has learned so far."""
        if positions:
            mean = model.backbone[:2](MOVED[0]).mean((0, 2))
            return model.backbone[2].running_mean.allclose(mean, atol=1e-4)
        # An uncorrected model calls about 0.55 of the rows the first class, and the best possible one 0.77.
        return (model.eval()(SKEWED[0]).argmax(1) == 0).float().mean() > 0.68

    (whole, steps), files = run("whole"), sorted(Path("whole").glob("*.ckpt"))
    assert suits(whole) and files and [x.name for x in files if not suits(loaded(x, positions=positions))] == []
    for path in (x for x in files if "light" not in x.name):
        resumed, later = run(f"from {path.stem}", path)
        assert suits(resumed)
        for step in later.keys() & steps.keys():
            torch.testing.assert_close(later[step], steps[step], atol=0, rtol=0)
        # Lightning itself may stop a resumed run at another step, and does not end a finished one again.
        if later and max(later) == max(steps):
            assert_same_weights(resumed, whole, atol=0)


def with_dropout(positions, *hooks):
    data, target = ({"source": APART}, MOVED) if positions else ({}, SKEWED)
    train(model := Net(positions, dropout=0.1), *hooks, adapting(target), **data)
    return model


never_saved = functools.cache(with_dropout)


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_before_backward", "on_train_batch_end", "on_validation_end", "on_train_end"]
)
def test_saving_by_hand_at_any_moment_gives_the_adapted_model_and_leaves_training_alone(hook, positions):
    def save(trainer, model):
        if trainer.global_step in (16, 20, 40):
            trainer.save_checkpoint("saved.ckpt", weights_only=True)

    model, unsaved = with_dropout(positions, At(hook, save)), never_saved(positions)
    saved = loaded("saved.ckpt", positions=positions)
    assert accuracy(saved, *MOVED) > 0.9 if positions else prior_error(saved) < 0.08
    assert_same_weights(model, unsaved, atol=0)


def test_a_file_saved_as_a_batch_begins_resumes_with_that_batch_of_the_target():
    saving = At(
        "on_train_batch_start", lambda trainer, _: trainer.global_step == 20 and trainer.save_checkpoint("a.ckpt")
    )
    train(
        Net(True),
        adapting(MOVED),
        saving,
        ModelCheckpoint(".", "b", every_n_train_steps=20),
        source=APART,
        max_steps=21,
    )
    assert opened("a.ckpt").state_dict()["target_position"] == opened("b.ckpt").state_dict()["target_position"]


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_the_correction_is_taken_out_in_any_precision(precision):
    train(whole := Net(), adapting(), ModelCheckpoint(".", "middle", every_n_epochs=3), precision=precision)
    train(resumed := Net(), adapting(), ckpt_path="middle.ckpt", precision=precision)
    assert_same_weights(resumed, whole, atol=1e-6)


def test_an_average_that_the_module_keeps_and_saves_is_corrected_and_resumes_exactly():
    class Averaging(Net):
        average = None

        def on_train_batch_end(self, *_):
            now = copy.deepcopy(self.state_dict())
            self.average = {name: x.lerp((self.average or now)[name], 0.7) for name, x in now.items()}

        def on_save_checkpoint(self, checkpoint):
            checkpoint["raw"], checkpoint["state_dict"] = checkpoint["state_dict"], self.average

        def on_load_checkpoint(self, checkpoint):
            self.average, checkpoint["state_dict"] = checkpoint["state_dict"], checkpoint["raw"]

        def on_train_end(self):
            self.load_state_dict(self.average)

    train(whole := Averaging(), adapting(), ModelCheckpoint(".", "middle", every_n_epochs=3))
    train(resumed := Averaging(), adapting(), ckpt_path="middle.ckpt")
    assert prior_error(whole) < 0.08 and prior_error(loaded("middle.ckpt")) < 0.08
    assert_same_weights(resumed, whole, atol=0)


def test_what_a_module_exports_or_renames_as_it_saves_is_corrected():
    class Exporting(Net):
        def on_save_checkpoint(self, checkpoint):
            torch.save({"state_dict": self.state_dict()}, "exported.ckpt")
            checkpoint["state_dict"] = {f"inner.{name}": x for name, x in checkpoint["state_dict"].items()}

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {name[6:]: x for name, x in checkpoint["state_dict"].items()}

    train(whole := Exporting(), adapting(), ModelCheckpoint(".", "middle", every_n_epochs=3))
    assert prior_error(exported := loaded("exported.ckpt")) < 0.08
    assert torch.load("middle.ckpt")["state_dict"]["inner.head.bias"].equal(exported.head.bias)
    train(resumed := Exporting(), adapting(), ckpt_path="middle.ckpt")
    assert_same_weights(resumed, whole, atol=0)


@needs_averaging
def test_an_average_gets_its_own_statistics_in_a_checkpoint_and_after_fit():
    slow = callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.95))
    trainer = train(model := Net(True), adapting(MOVED), slow, ModelCheckpoint(".", "last"), source=APART)
    trainer.save_checkpoint("after.ckpt")
    torch.testing.assert_close(model.backbone[2].running_mean, model.backbone[:2](MOVED[0]).mean((0, 2)))
    for name in ("last.ckpt", "after.ckpt"):
        assert_same_weights(loaded(name, positions=True), model, atol=0)


@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end"])
def test_weights_that_a_later_hook_puts_in_are_corrected(hook):
    train(other := Net(seed=1))
    swap = At(hook, lambda _, model: model.load_state_dict(other.state_dict()))
    keep = At("on_train_end", lambda _, model: torch.save({"state_dict": model.state_dict()}, "kept.ckpt"))
    hooks = [swap, keep, adapting()]
    trainer = train(model := Net(), *hooks)
    assert trainer.callbacks == hooks
    assert model.head.weight.equal(other.head.weight) and prior_error(model) < 0.08
    assert prior_error(loaded("kept.ckpt")) < 0.08
    assert_untouched(model)


@pytest.mark.parametrize("norm", [False, True])
def test_stochastic_weight_averaging_keeps_the_correction(norm):
    averaging = callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=1, device=None)
    train(model := Net(norm=norm), adapting(), averaging)
    assert prior_error(model) < 0.08


def test_the_best_weights_loaded_back_are_not_corrected_twice():
    source, target = blobs([300] * 2, spread=2.0), blobs([540, 60], spread=2.0, shift=-0.7, seed=1)
    best = ModelCheckpoint(".", "best", every_n_epochs=3)
    back = At("on_train_end", lambda _, model: model.load_state_dict(torch.load("best.ckpt")["state_dict"]))
    train(model := Net(outputs=2), adapt := adapting(target), back, best, source=source, held_out=source)
    assert "only so far" in adapt.diagnosis.reason
    assert_same_weights(model, loaded("best.ckpt", outputs=2))


def test_the_correction_folds_into_an_average_that_is_kept_by_hand():
    average, adapt = AveragedModel(model := Net(True), use_buffers=True), adapting(MOVED, prior=[1 / 3] * 3)
    update = At("on_train_batch_end", lambda trainer, _: trainer.global_step > 30 and average.update_parameters(model))
    train(model, adapt, update, source=APART)
    assert accuracy(average, *MOVED) < 0.8 and adapt.correction.diagnosis == adapt.diagnosis
    adapt.correction.fold_into(average)
    assert accuracy(average, *MOVED) > 0.95


def test_validation_reads_the_source_through_its_own_statistics():
    trainer = train(model := Net(True), adapting(MOVED), ModelCheckpoint(), source=APART, held_out=APART_HELD_OUT)
    assert trainer.callback_metrics["val_accuracy"] > 0.95 > 0.8 > accuracy(model, *APART_HELD_OUT)
    assert accuracy(model, *MOVED) > 0.95


def test_a_run_that_stops_long_before_its_limit_is_adapted_alike_under_any():
    stop = At("on_train_batch_end", lambda trainer, _: setattr(trainer, "should_stop", trainer.global_step == 250))
    target = blobs([150] * 3, spread=0.5, shift=1.0, seed=1)
    models, limits = [Net(), Net(), Net()], ({"max_steps": 400}, {"max_steps": 10**6}, {"max_epochs": 1000})
    for model, limit in zip(models, limits, strict=True):
        train(model, adapt := adapting(target), stop, source=APART, **limit)
        assert_same_weights(model, models[0], atol=0)
    train(plain := Net(), source=APART, max_steps=250)
    assert adapt.diagnosis.action == "refine" and accuracy(model, *target) > accuracy(plain, *target) + 0.03


def test_a_run_that_ends_before_it_adapts_says_so():
    stop = At("on_train_batch_end", lambda trainer, _: setattr(trainer, "should_stop", trainer.global_step == 5))
    train(Net(), adapt := adapting(MOVED), stop, source=APART, max_steps=1000)
    assert adapt.diagnosis.action == "correct" and "had not gone far enough" in adapt.diagnosis.reason


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_a_run_that_is_cut_short_is_corrected_and_says_how_far_it_came(fault, monkeypatch):
    def fail(trainer, _):
        if trainer.global_step == 25:
            raise fault

    monkeypatch.setattr("signal.signal", lambda *_: None)
    model, adapt, saving = Net(), adapting(), ModelCheckpoint(".", "last", save_on_exception=True, every_n_epochs=9)
    with pytest.raises((fault, SystemExit)):
        train(model, At("on_train_batch_start", fail), adapt, saving)
    assert prior_error(model) < 0.08 and "head is corrected" in adapt.diagnosis.reason
    assert_same_weights(loaded("last.ckpt"), model, atol=0)
    adapt.write_report("report.html")
    assert "had not finished: this is its state after 25 batches" in Path("report.html").read_text(encoding="utf-8")


def test_a_run_that_could_not_be_corrected_does_not_say_that_it_was():
    x = EVEN[0].clone()
    x[200] = torch.nan
    with pytest.raises(FloatingPointError, match="A source batch"), pytest.warns(match="the source's rows give NaN"):
        train(model := Net(), adapt := adapting(), source=(x, EVEN[1]))
    assert model.trainer.global_step == 3 and model.head.weight.isfinite().all()
    assert adapt.diagnosis.action == "watch" and "stopped before" in adapt.diagnosis.reason


def test_during_training_the_diagnosis_promises_the_correction_and_a_checkpoint_reports_it():
    adapt, said = adapting(), []
    asking = At("on_train_epoch_end", lambda *_: said.append(adapt.diagnosis.reason))
    train(Net(), adapt, asking, ModelCheckpoint(".", "{step}", save_top_k=-1))
    assert all("will be corrected" in reason for reason in said)
    assert "head is corrected" in opened("step=20.ckpt").diagnosis.reason


def test_predicting_from_a_checkpoint_gives_that_checkpoints_final_estimate():
    class Predicting(Net):
        def predict_step(self, batch):
            return self(batch[0]).softmax(1)

    trainer = train(model := Predicting(), adapt := adapting(), ModelCheckpoint(".", "best", every_n_epochs=3))
    final, predicted = adapt.target_prior, trainer.predict(model, loader(SKEWED[0]), ckpt_path="best")
    torch.testing.assert_close(adapt.target_prior, torch.cat(predicted).mean(0), atol=0.02, rtol=0)
    assert not adapt.target_prior.equal(final) and (adapt.target_prior - PRIOR).abs().max() < 0.08


@pytest.mark.parametrize("losses", [lambda: None, lambda: [MCC()]], ids=["default", "own"])
def test_a_known_prior_is_used_when_the_features_are_adapted(losses):
    source, (x, _) = blobs([200] * 3, spread=1.2), blobs([420, 120, 60], spread=1.2, shift=1.0, seed=1)
    for prior in (PRIOR, PRIOR.flip(0)):
        train(model := Net(norm=True), adapt := adapting((x,), losses=losses(), prior=prior), source=source)
        assert adapt.state_dict()["recipe"]["losses"]
        torch.testing.assert_close(model.eval()(x).softmax(1).mean(0), prior, atol=0.02, rtol=0)


@pytest.mark.parametrize("prior", ["auto", "bbse", "rlls", "mlls", "mmd"])
def test_every_estimator_corrects_a_balance_in_full_and_a_shift_within_the_limit(prior):
    train(model := Net(), adapt := adapting(prior=prior))
    assert prior_error(model) < 0.08 and (adapt.target_prior - PRIOR).abs().max() < 0.08

    source, (x, y) = blobs([300] * 2, spread=2.0), blobs([300] * 2, spread=2.0, seed=1)
    x = x + y[:, None] * torch.tensor([1.5, -1.5, 0, 0, 0, 0]) + torch.eye(6)[4]
    train(plain := Net(outputs=2), source=source, held_out=source)
    train(model := Net(outputs=2), adapt := adapting((x,), prior=prior), source=source, held_out=source)
    assert 0 < (plain(x).argmax(1) != model(x).argmax(1)).float().mean() <= 0.03
    assert adapt.target_prior_interval[0, 0] < 0.5 < adapt.target_prior_interval[0, 1]


def test_a_resumed_run_diagnoses_another_target_anew_and_adapts_to_it():
    first = blobs([300, 100, 50], spread=0.5, seed=1)
    train(Net(True), adapt := adapting(first), ModelCheckpoint(".", "last"), source=APART)
    assert adapt.diagnosis.shift == "balance"
    train(model := Net(True), adapt := adapting(MOVED), source=APART, ckpt_path="last.ckpt", max_epochs=8)
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("inputs", "sharpen") and accuracy(model, *MOVED) > 0.95


def test_a_learning_rate_search_in_a_later_epoch_leaves_the_run_adapted():
    class Again(callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 2:
                self.lr_find(trainer, model)

    train(model := Net(), adapt := adapting(), Again(num_training_steps=5, update_attr=False))
    assert prior_error(model) < 0.08 and adapt.state_dict()["history"]["batches"] == model.trainer.global_step


def test_a_run_that_only_corrects_seldom_passes_the_target_and_counts_every_source_row():
    class Counting(Net):
        def forward(self, x):
            calls.append(self.training)
            return super().forward(x)

    calls, source = [], blobs([360, 180, 60], spread=2.0)
    fit(Counting(), adapt := adapting(), source=loader(*source, batch_size=60), max_steps=300)
    assert len(calls) < 300 + 100
    assert adapt.state_dict()["objective"]["running.class_rows"].tolist() == [30 * 360, 30 * 180, 30 * 60]


def test_frequent_saves_reuse_a_recent_correction():
    class Counting(Net):
        def forward(self, x):
            calls.append(self.global_step)
            return super().forward(x)

    def save(trainer, _):
        if trainer.global_step >= 95:
            trainer.save_checkpoint("last.ckpt")

    calls, source = [], loader(*EVEN, batch_size=60)
    fit(model := Counting(), adapting(), At("on_train_batch_end", save), source=source, max_steps=120)
    assert 2 <= sum(calls.count(step) > 10 for step in range(100, 121)) <= 6
    assert_same_weights(loaded("last.ckpt"), model, atol=0)


def test_wide_features_add_little_to_a_checkpoint():
    sizes = []
    for hooks in ([], [adapting()]):
        model = Net(lr=1e-4)
        model.backbone, model.head = nn.Linear(6, 4096), nn.Linear(4096, 3)
        train(model, *hooks).save_checkpoint("last.ckpt")
        sizes.append(Path("last.ckpt").stat().st_size)
    assert sizes[1] - sizes[0] < 600_000


@pytest.mark.parametrize("domain", ["source", "target"])
@pytest.mark.parametrize("policy", ["joint", "target"])
def test_a_row_of_nan_names_its_domain(domain, policy):
    rows = {"source": APART[0].clone(), "target": MOVED[0][:60].clone()}
    rows[domain][7, 2] = torch.nan
    adapt = adapting((rows["target"],), losses=[MCC()], batch_norm=policy)
    with pytest.raises(FloatingPointError, match=f"A {domain} batch"):
        train(Net(norm=True), adapt, source=(rows["source"], APART[1]))


def test_a_row_of_nan_in_a_target_that_is_only_read_is_named_and_left_out():
    x = SKEWED[0].clone()
    x[::50, 2] = torch.nan
    with pytest.warns(UserWarning, match="the target's rows give NaN"):
        train(model := Net(norm=True), adapting((x,)))
    assert prior_error(model) < 0.08
