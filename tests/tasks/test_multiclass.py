import torch
import torch.nn.functional as F

from lightning_ctc import DomainAdaptation
from tests.helpers import Model, blobs, fit, loader, target_loader


def test_soft_labels_and_ignored_rows_count_toward_the_source_prior():
    x, y = blobs([16] * 3)
    soft, ignoring = DomainAdaptation(target_loader()), DomainAdaptation(target_loader())
    fit(Model(), soft, source=loader(x, 0.5 * F.one_hot(y) + torch.tensor([0.5, 0, 0])))
    fit(Model(), ignoring, source=loader(x, y.where(y != 2, -100)))
    torch.testing.assert_close(soft.source_prior, torch.tensor([4, 1, 1]) / 6)
    torch.testing.assert_close(ignoring.source_prior, torch.tensor([0.5, 0.5, 0]))
