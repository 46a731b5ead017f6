import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_ctc import DomainAdaptation
from tests.helpers import Adam, blobs, fit, loader


def zoomed(rows):
    x, y = default_collate(rows)
    return x * (1 + torch.rand(len(x), 1) ** 3), y


class EachSource(Adam):
    def training_step(self, batch, batch_idx):
        return sum(F.cross_entropy(self(x), y) for x, y in batch.values())

    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize("sites", [1, 2, 3])
@pytest.mark.parametrize(("shift", "found"), [(0.0, "balance"), (1.5, "inputs")])
def test_augmented_sources_with_a_loader_each_are_judged_by_the_validation_rows(sites, shift, found):
    sources = {
        f"site {site}": DataLoader(TensorDataset(*blobs([100] * 3, seed=10 + site)), 30, collate_fn=zoomed)
        for site in range(sites)
    }
    adapt = DomainAdaptation(loader(blobs([240, 45, 15], shift=shift, seed=1)[0], batch_size=30))
    held_out = loader(*blobs([40] * 3, seed=2), batch_size=500)
    fit(EachSource(norm=True), adapt, source=sources, validation=held_out, max_steps=2)
    assert adapt.diagnosis.shift == found and "validation" in adapt.diagnosis.reason
    assert adapt.state_dict()["evidence"]["basis"] == "validation"
