import pytest
import torch
import torch.nn.functional as F

from lightning_ctc import DomainAdaptation
from tests.helpers import Adam, Model, assert_same_weights, fit, loader, target_loader


def test_regression_adapts_by_bins():
    def sample(leaky):
        y = 4 * torch.rand(300) - 2
        leak = y[:, None] + 0.05 * torch.randn(300, 3) if leaky else 3 * torch.randn(300, 3)
        return torch.cat([y[:, None] + 0.3 * torch.randn(300, 3), leak], 1), y

    class Regressor(Adam):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0])[:, 0], batch[1])

    source, (x, y), errors = sample(True), sample(False), []
    for callbacks in ([], [DomainAdaptation(loader(x, batch_size=60))]):
        model = Regressor(outputs=1)
        fit(model, *callbacks, source=loader(*source, batch_size=60), max_steps=300)
        errors.append(F.mse_loss(model(x)[:, 0], y).item())
    assert errors[1] < errors[0] / 2.5
    assert len(callbacks[0].target_prior) == 10


def test_one_output_with_unclear_labels_asks_for_the_task():
    class Unclear(Model):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0])[:, 0], batch[1])

    with pytest.raises(ValueError, match="task is unclear"):
        fit(Unclear(outputs=1), DomainAdaptation(target_loader()), source=loader(torch.randn(12, 6), torch.rand(12)))


class Several(Adam):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])


def test_a_sensors_offset_and_gain_are_undone_on_each_output_and_a_sorted_source_has_even_bins():
    def readings(gain, offset):
        place = (4 * torch.rand(600) - 2).sort().values
        y = torch.stack([place, 1 - place / 2], 1)
        return gain * (place[:, None] * torch.linspace(0.5, 1, 6) + 0.1 * torch.randn(600, 6)) + offset, y

    source, (x, y), errors = readings(1, 0), readings(0.5, torch.tensor([1.0, -1, 1, -1, 1, 0.5])), []
    for callbacks in ([], [adapt := DomainAdaptation(loader(x, batch_size=60))]):
        model = Several(outputs=2)
        fit(model, *callbacks, source=loader(*source, batch_size=60), max_steps=200)
        errors.append((model(x) - y).abs().mean(0))
    assert (errors[1] < errors[0] / 2).all() and (adapt.source_prior - 0.1).abs().max() < 0.01
    assert adapt.diagnosis.shift == "inputs" and "mean and spread" in adapt.diagnosis.done


@pytest.mark.parametrize("move", [0.0, 1.5])
def test_inputs_that_cause_the_label_are_left_alone(move):
    x, weights = torch.randn(600, 6), torch.randn(6, 2)
    source, model, plain = loader(x, x @ weights, batch_size=60), Several(outputs=2), Several(outputs=2)
    adapt = DomainAdaptation(loader(torch.randn(600, 6) + move, batch_size=60))
    fit(model, adapt, source=source, max_steps=30), fit(plain, source=source, max_steps=30)
    assert_same_weights(model, plain, atol=0)
    assert (adapt.diagnosis.shift, adapt.diagnosis.action) == ("inputs" if move else "balance", "watch")
