import pytest
import torch
import torch.nn.functional as F

from lightning_ctc import DomainAdaptation
from tests.helpers import Adam, Model, fit, loader, target_loader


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
    assert errors[1] < errors[0] / 3
    assert len(callbacks[0].target_prior) == 10


def test_one_output_with_unclear_labels_asks_for_the_task():
    class Unclear(Model):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0])[:, 0], batch[1])

    with pytest.raises(ValueError, match="task is unclear"):
        fit(Unclear(outputs=1), DomainAdaptation(target_loader()), source=loader(torch.randn(12, 6), torch.rand(12)))
