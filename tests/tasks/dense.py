"""Small pictures and sentences with a label at each position."""

import torch
import torch.nn.functional as F
from torch import nn


def pictures(shares, count=6, size=8, *, shift=0.0, noise=0.3, seed=0):
    """Blobs of each class, and one noisy channel a class."""
    generator = torch.Generator().manual_seed(seed)
    field = F.interpolate(torch.randn(count, 1, 4, 4, generator=generator), size, mode="bicubic")[:, 0]
    y = torch.bucketize(field, field.flatten().quantile(torch.tensor(shares).cumsum(0)[:-1]))
    x = F.one_hot(y, 3).movedim(3, 1) + noise * torch.randn(count, 3, size, size, generator=generator)
    return x + shift, y


def pixel_net(outputs=3, norm=False, stride=1):
    torch.manual_seed(0)
    middle = nn.BatchNorm2d(6) if norm else nn.Identity()
    return nn.Sequential(nn.Conv2d(3, 6, 3, stride, 1), middle, nn.ReLU(), nn.Conv2d(6, outputs, 1))


def sentences(shares, count=6, length=7, *, seed=0):
    """Each tag has ten words, and one word in ten has another's. Padding is word 0."""
    generator = torch.Generator().manual_seed(seed)
    tags = torch.multinomial(torch.tensor(shares), count * length, True, generator=generator).view(count, length)
    usual = torch.rand(count, length, generator=generator) < 0.9
    words = 1 + 10 * tags.where(usual, torch.randint(3, tags.shape, generator=generator))
    words = words + torch.randint(10, tags.shape, generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1), generator=generator)
    return {"input_ids": words * mask, "attention_mask": mask.long(), "labels": tags.where(mask, -100)}


def token_net(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(31, 6), nn.Tanh(), nn.Linear(6, outputs))


def label_sets(frequencies, count=12, *, shift=0.0, noise=0.7, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = (torch.rand(count, len(frequencies), generator=generator) < torch.tensor(frequencies)).float()
    return 3 * F.pad(y, (0, 6 - len(frequencies))) + noise * torch.randn(count, 6, generator=generator) + shift, y


def unlabelled(batch):
    return {key: value for key, value in batch.items() if key != "labels"}


def as_rows(grid):
    return grid.movedim(1, -1).flatten(0, -2)


def dice(shares, truth):
    return 1 - 2 * (shares * truth).sum() / (shares + truth).sum()
