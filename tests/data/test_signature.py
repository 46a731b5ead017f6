import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ctc.data.signature import is_another, signature_of
from tests.helpers import blobs, loader

X, Y = blobs([200] * 3)


class Augmented(torch.utils.data.Dataset):
    """By a generator that no seed reaches."""

    def __init__(self, rows, seed):
        self.rows, self.generator = rows, np.random.default_rng(seed)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.generator.normal()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (loader(X), loader(X, shuffle=True), False),
        (loader(X), loader(X, batch_size=50), False),
        (loader(X, Y), loader(X, 2 - Y), False),
        (loader(X), loader(X + 0.05), True),
        (loader(X), loader(X, sampler=range(300)), True),
        (loader(X), loader(X + 1, batch_size=50), True),
        (DataLoader(Augmented(X, 0), 12), DataLoader(Augmented(X, 1), 12), False),
        (DataLoader(Augmented(X, 0), 12), DataLoader(Augmented(2 * X, 1), 12), True),
        (DataLoader(["a book"] * 30, 12), DataLoader(["a book"] * 30, 12), False),
        (DataLoader(["a book"] * 30, 12), DataLoader(["a kettle"] * 30, 12), True),
    ],
)
def test_another_target_is_told_from_the_same(first, second, expected):
    assert is_another(signature_of(first, 3), second, 3) == expected
