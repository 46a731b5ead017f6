"""Ordinary data on which an incautious run ends far below one without the callback."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from lightning_ctc import DomainAdaptation, PriorMonitor, adapt_model
from lightning_ctc.data import sample
from tests.helpers import Adam, accuracy, assert_same_weights, blobs, fit, loader, without_verdicts

SOURCE = blobs([200] * 3, spread=1.3)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return zip(self.rows)


def train(target, source=None, norm=False, steps=60):
    model, adapt = Adam(norm=norm), None if target is None else DomainAdaptation(target)
    fit(model, *filter(None, [adapt]), source=source or loader(*SOURCE, batch_size=60), max_steps=steps)
    return model, adapt


@pytest.mark.parametrize(("shift", "most_read"), [(0, 32_768), (0.6, 32_768), (0, 4000), (0, 2000)])
def test_a_stream_sorted_by_class(shift, most_read, monkeypatch):
    """The last two cannot be read to their end."""
    monkeypatch.setattr(sample, "MOST_STREAMED", most_read)
    x, y = blobs([3000] * 3, spread=1.3, shift=shift, seed=1)
    model, adapt = train(DataLoader(Stream(x[y.argsort()]), 60), norm=True)
    assert accuracy(model, x, y) > accuracy(train(None, norm=True)[0], x, y) - 0.031
    if not shift and most_read > len(x):
        assert (adapt.target_prior - 1 / 3).abs().max() < 0.05


def test_every_row_of_a_target_that_can_be_read_once_is_trained_on_in_turn():
    class Noting(Adam):
        def forward(self, x):
            seen.extend(x[:, 5].tolist() if self.backbone[1].training and x[:, 5].max() > 99 else [])
            return super().forward(x * torch.tensor([1.0] * 5 + [0.0]))

    x, seen = blobs([1000] * 3, spread=0.5, shift=2.0, seed=1)[0], []
    x[:, 5] = 100 + torch.arange(3000)
    adapt = DomainAdaptation(DataLoader(Stream(iter(x)), 50))
    fit(Noting(norm=True), adapt, source=loader(*blobs([200] * 3, spread=0.5), batch_size=60), max_steps=20)
    rows = [int(value) - 100 for value in dict.fromkeys(seen) if value > 99]
    # The first step only watches the target.
    assert adapt.diagnosis.action == "sharpen" and rows == list(range(50, 1000))


def test_a_source_that_a_weighted_sampler_balances():
    source, (x, y) = blobs([900, 75, 25], spread=2.0), blobs([300] * 3, spread=2.0, seed=1)
    balanced = loader(*source, batch_size=50, sampler=WeightedRandomSampler(1 / source[1].bincount()[source[1]], 1000))
    model, adapt = train(loader(x, batch_size=60), balanced)
    assert (adapt.source_prior - 1 / 3).abs().max() < 0.05
    assert accuracy(model, x, y) > accuracy(train(None, balanced)[0], x, y) - 0.02


def test_a_rare_source_class_is_seldom_taken_for_a_shift_of_the_inputs():
    def shift(seed):
        source, target = (
            blobs([1000, 980, 20], spread=1.2, seed=seed),
            blobs([200, 200, 600], spread=1.2, seed=99 + seed),
        )
        return train(loader(target[0], batch_size=256), loader(*source, batch_size=256), steps=1)[1].diagnosis.shift

    assert [shift(seed) for seed in range(16)].count("inputs") <= 2


def test_without_the_source_a_target_that_lies_far_along_one_class_gains():
    plain, (x, y) = (
        train(None, loader(*blobs([200] * 3, spread=0.5), batch_size=60), norm=True)[0],
        blobs([200] * 3, spread=0.5, seed=1),
    )
    x = x + 8 * torch.eye(6)[0]
    with without_verdicts():
        result = adapt_model(plain.eval(), loader(x, batch_size=60), steps=20, progress_bar=False)
    assert accuracy(plain, x, y) < 0.5 and accuracy(result.model, x, y) > 0.95


def test_a_deployed_model_is_corrected_again_without_stacking():
    plain, months = train(None, loader(*blobs([300] * 3, spread=2.0), batch_size=60))[0], {}
    monitor = PriorMonitor(plain, loader(*blobs([300] * 3, spread=2.0, seed=5), batch_size=300))
    for seed, (name, counts) in enumerate({"May": [800, 150, 50], "$June$": [50, 150, 800]}.items(), 1):
        months[name] = blobs(counts, spread=2.0, seed=seed)
        found = monitor.check(loader(months[name][0], batch_size=500), name)
        assert (
            found.diagnosis.shift == "balance" and (found.target_prior - torch.tensor(counts) / 1000).abs().max() < 0.08
        )
    with without_verdicts():
        assert monitor.check([months["May"][0] + 2 * torch.eye(6)[0]], "July").diagnosis.shift == "inputs"
        may = adapt_model(plain, loader(months["May"][0], batch_size=100), steps=100, progress_bar=False)
        june = adapt_model(
            may.model,
            loader(months["$June$"][0], batch_size=100),
            source_prior=may.target_prior,
            steps=100,
            progress_bar=False,
        )
    assert accuracy(june.model, *months["$June$"]) > accuracy(may.model, *months["$June$"])
    assert_same_weights(plain, train(None, loader(*blobs([300] * 3, spread=2.0), batch_size=60))[0], atol=0)
    shares, shifts = monitor.plot().axes
    assert [label.get_text() for label in shifts.get_xticklabels()] == ["May", r"\$June\$", "July"]
    assert list(itertools.islice(shares.lines[0].get_ydata(), 2)) == pytest.approx([0.8, 0.05], abs=0.08)
