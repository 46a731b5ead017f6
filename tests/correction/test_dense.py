"""The default recipe for pixels, tokens and several labels finds planted shares, and corrects the model."""

import base64
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ctc import MMD, DomainAdaptation
from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.dense import undoes_balance
from lightning_ctc.tasks.multilabel import Multilabel
from tests.capture.steps import Stepping, in_order
from tests.helpers import assert_same_weights, fit
from tests.tasks.dense import label_sets, pictures, pixel_net, sentences, token_net, unlabelled


class Learning(Stepping):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def segmenter(**options):
    return Learning(lambda self, batch: F.cross_entropy(self.net(batch[0]), batch[1]), net=pixel_net(**options))


def tagger():
    return Learning(lambda self, b: F.cross_entropy(self.net(b["input_ids"]).mT, b["labels"]), net=token_net())


def labeller():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.BatchNorm1d(12), torch.nn.Linear(12, 3))
    return Learning(lambda self, b: F.binary_cross_entropy_with_logits(self.net(b[0]), b[1]), net=net)


def train(model, source, target, *callbacks, batch_size=16, steps=60, trainer=None, **options):
    adapt = DomainAdaptation(in_order(target, batch_size), seed=0, **options)
    fit(model, adapt, *callbacks, source=in_order(source, batch_size), max_steps=steps, **trainer or {})
    return adapt


def assert_finds(adapt, truth):
    truth, (lower, upper) = torch.as_tensor(truth), adapt.target_prior_interval.T
    torch.testing.assert_close(adapt.target_prior, truth, atol=0.04, rtol=0)
    assert ((lower <= truth) & (truth <= upper)).all() and (upper - lower).mean() < 0.3


def pixel_accuracy(model, x, y):
    return (model.net.eval()(x).argmax(1) == y).float().mean()


SOURCE = pictures([0.7, 0.2, 0.1], 64, 12)


def test_pixels_whose_balance_alone_differs_keep_the_sources_statistics():
    (x, y), model, plain = pictures([0.3, 0.3, 0.4], 64, 12, seed=1), segmenter(norm=True), segmenter(norm=True)
    adapt = train(model, SOURCE, (x,))
    fit(plain, source=in_order(SOURCE, 16), max_steps=60)
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("balance", "correct")
    assert_same_weights(model.net[:3], plain.net[:3], atol=0)
    assert_finds(adapt, [0.3, 0.3, 0.4])
    assert pixel_accuracy(model, x, y) >= pixel_accuracy(plain, x, y) - 0.002


def test_pixels_that_look_different_get_the_targets_statistics_and_the_report_shows_them():
    (x, y), model, plain = pictures([0.7, 0.2, 0.1], 64, 12, seed=1), segmenter(norm=True), segmenter(norm=True)
    x = 0.5 * x + torch.tensor([-1.0, 0.5, 1.0]).view(3, 1, 1)
    adapt = train(model, SOURCE, (x,))
    fit(plain, source=in_order(SOURCE, 16), max_steps=60)
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("inputs", "normalize")
    torch.testing.assert_close(model.net[1].running_mean, model.net[0](x).mean((0, 2, 3)), atol=1e-4, rtol=0)
    assert model.net[1].momentum == 0.1
    assert pixel_accuracy(model, x, y) > max(0.9, pixel_accuracy(plain, x, y) + 0.3)
    assert_finds(adapt, [0.7, 0.2, 0.1])

    shown = adapt.state_dict()["pictures"]
    predicted = model.net(x).argmax(1)
    assert len(shown) == 4 and all((predicted == mask).flatten(1).all(1).any() for _, mask in shown)
    adapt.write_report("report.html", class_names=["sky", "road", "<car>"])
    drawing = re.search(r'alt="Target pictures" src="[^,]*,([^"]*)"', Path("report.html").read_text(encoding="utf-8"))
    assert base64.b64decode(drawing[1]).decode().count("<image") == 8


def test_only_watching_changes_nothing_and_adjusts_along_the_class_axis():
    x, model, plain = (
        pictures([0.3, 0.3, 0.4], 64, 12, shift=0.5, seed=1)[0],
        segmenter(norm=True),
        segmenter(norm=True),
    )
    adapt = train(model, SOURCE, (x,), steps=20, losses=[])
    fit(plain, source=in_order(SOURCE, 16), max_steps=20)
    assert_same_weights(model, plain, atol=0)
    moved = adapt.adjust_logits(adapt.source_prior.log().view(1, 3, 1, 1).expand(1, 3, 2, 5))
    torch.testing.assert_close(moved.softmax(1)[0, :, 1, 4], adapt.target_prior, atol=1e-4, rtol=0)


def test_a_longer_run_takes_back_the_statistics_and_the_bias():
    target, models = (
        (pictures([0.7, 0.2, 0.1], 64, 12, shift=2.0, seed=1)[0],),
        [segmenter(norm=True) for _ in range(3)],
    )
    saving = {"max_epochs": 2, "enable_checkpointing": True}
    short = train(models[0], SOURCE, target, ModelCheckpoint(".", "last"), steps=-1, trainer=saving)
    assert short.diagnosis.action == "normalize"
    train(models[1], SOURCE, target, steps=-1, trainer={"max_epochs": 3, "ckpt_path": "last.ckpt"})
    train(models[2], SOURCE, target, steps=-1, trainer={"max_epochs": 3})
    assert_same_weights(*models[1:], atol=0)


def test_the_shares_of_tokens_leave_padding_out():
    target = sentences([0.2, 0.3, 0.5], 400, seed=1)
    adapt = train(tagger(), sentences([0.6, 0.3, 0.1], 400), unlabelled(target), batch_size=100)
    assert_finds(adapt, target["labels"][target["labels"] >= 0].bincount() / target["attention_mask"].sum())


def test_each_label_has_its_own_frequency():
    (x, y), model = label_sets([0.6, 0.2, 0.5], 800, seed=1), labeller()
    adapt = train(model, label_sets([0.2, 0.2, 0.2], 800), (x,), batch_size=100, steps=80)
    assert adapt.diagnosis.shift == "balance" and adapt.state_dict()["recipe"]["losses"] == []
    assert_finds(adapt, y.mean(0))
    torch.testing.assert_close(model.net.eval()(x).sigmoid().mean(0), adapt.target_prior, atol=0.01, rtol=0)


def test_a_small_target_with_other_frequencies_does_not_get_the_sources_through_batch_norm():
    source, (x, y) = label_sets([0.2] * 3, 800, noise=1.5), label_sets([0.7, 0.6, 0.7], 60, noise=1.5, seed=3)
    model, plain = labeller(), labeller()
    adapt = train(model, source, (x,), batch_size=100, steps=80)
    fit(plain, source=in_order(source, 100), max_steps=80)
    adapted, usual = (((m.net.eval()(x) > 0) == y).float().mean() for m in (model, plain))
    assert adapted > usual - 0.02
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("unknown", "watch")
    assert "pass `prior=`" in adapt.diagnosis.reason


@pytest.mark.parametrize(("frequency", "move"), [(0.05, 0.0), (0.8, 0.0), (0.3, 2.0), (0.3, -2.0)])
def test_standardising_the_logits_is_told_to_undo_either_other_frequencies_or_a_move(frequency, move):
    def read(share):
        labels = (torch.rand(1000, 3) < share).float()
        return Outputs(torch.empty(1000, 0), 4 * labels - 2 + torch.randn(1000, 3), labels, torch.arange(1000))

    source, target = read(0.3), read(frequency)
    logits = target.logits + move
    standardised = (logits - logits.mean(0)) / logits.std(0) * source.logits.std(0) + source.logits.mean(0)
    plain, normalized = (target._replace(logits=x) for x in (logits, standardised))
    assert undoes_balance(source, plain, normalized, Multilabel(3)) == (move == 0)


@pytest.mark.parametrize("task", ["tokens", "labels"])
def test_a_resumed_run_ends_the_same(task):
    make, source, target = {
        "tokens": (tagger, sentences([0.6, 0.3, 0.1], 32, 99), unlabelled(sentences([0.2, 0.3, 0.5], 40, 99, seed=1))),
        "labels": (labeller, label_sets([0.2] * 3, 32), label_sets([0.5] * 3, 40, shift=2.0, seed=1)[:1]),
    }[task]
    models, saving = [make(), make()], ModelCheckpoint("saved", "{step}", save_top_k=-1)
    whole = train(models[0], source, target, saving, batch_size=32, steps=6, trainer={"enable_checkpointing": True})
    resumed = train(models[1], source, target, batch_size=32, steps=6, trainer={"ckpt_path": "saved/step=3.ckpt"})
    assert whole.state_dict()["recipe"]["losses"][0]["name"] == "Entropy"
    assert_same_weights(*models, atol=0)
    assert resumed.target_prior.equal(whole.target_prior) and resumed.diagnosis == whole.diagnosis


def test_a_source_that_streams_is_measured_on_more_than_its_first_batch():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            # Its first pictures hold little but the first class.
            order = SOURCE[1].sum((1, 2)).argsort()
            return zip(SOURCE[0][order], SOURCE[1][order], strict=True)

    source, x = torch.utils.data.DataLoader(Stream(), 8), pictures([0.7, 0.2, 0.1], 64, 12, shift=2.0, seed=1)[0]
    assert_finds(train(segmenter(norm=True), source, (x,), steps=80), [0.7, 0.2, 0.1])


@pytest.mark.parametrize("losses", [None, [MMD()]], ids=["default", "own"])
def test_a_known_prior_sets_the_share_of_each_class(losses):
    (x, _), model = pictures([0.3, 0.3, 0.4], 64, 12, shift=0.3, noise=0.8, seed=1), segmenter(norm=True)
    train(model, SOURCE, (x,), steps=20, losses=losses, prior=[0.2, 0.3, 0.5])
    predicted = model.net.eval()(x).argmax(1).flatten()
    torch.testing.assert_close(predicted.bincount() / len(predicted), torch.tensor([0.2, 0.3, 0.5]), atol=0.02, rtol=0)


def test_a_named_estimator_makes_the_final_estimate():
    target = (pictures([0.3, 0.3, 0.4], 64, 12, seed=1)[0],)
    named, usual = (train(segmenter(), SOURCE, target, prior=prior) for prior in ("mlls", "auto"))
    assert_finds(named, [0.3, 0.3, 0.4])
    assert not named.target_prior.equal(usual.target_prior)
