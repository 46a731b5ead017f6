"""Subsamples that change a domain's class balance."""

import numpy as np
import torch
from torch.utils.data import TensorDataset


def skew(data: TensorDataset, ratio: float, seed: int) -> TensorDataset:
    """The largest subsample whose class sizes, in a random order, fall geometrically by ``ratio`` in all."""
    if ratio == 1:
        return data
    random, labels = np.random.default_rng(seed), data.tensors[1].numpy()
    members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    shares = float(ratio) ** (-random.permutation(len(members)) / (len(members) - 1))
    commonest = min(len(rows) / share for rows, share in zip(members, shares, strict=True))
    kept = [
        random.permutation(rows)[: max(1, round(commonest * share))]
        for rows, share in zip(members, shares, strict=True)
    ]
    return TensorDataset(*data[np.concatenate(kept)])


def skew_common_classes(data: TensorDataset, seed: int) -> TensorDataset:
    """Ten to one. A class with under a tenth of the median class's rows is rare enough, and stays whole."""
    counts = data.tensors[1].bincount()
    is_rare = counts[data.tensors[1]] < counts.median() / 10
    (rows, labels), rare = data[~is_rare], data[is_rare]
    names, dense = labels.unique(return_inverse=True)
    rows, dense = skew(TensorDataset(rows, dense), 10, seed).tensors
    return TensorDataset(torch.cat([rows, rare[0]]), torch.cat([names[dense], rare[1]]))
