"""The prior of pixels, tokens or sets of labels, by the best test in ``_mixture.py``. See docs/methods.md."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ctc.functional._label_shift import Z_95
from lightning_ctc.functional._mixture import (
    fit_mixture,
    log_odds,
    regress_shares,
    share_above_valley,
    standard_errors,
)
from lightning_ctc.functional._tensors import normalize

#: A label with fewer source rows than this has no shape to go by.
FEWEST_POSITIVES = 50
#: The search is cubic in the classes. With more, the mixture is tried only at the regression's estimate.
MOST_SEARCHED_CLASSES = 24


class Source(NamedTuple):
    """With ``is_sigmoid`` each column is a label of its own, which may be -100 for unknown."""

    logits: Tensor
    labels: Tensor
    samples: Tensor
    is_sigmoid: bool

    @property
    def prior(self) -> Tensor:
        return self.labels.clamp_min(0).sum(0) / (self.labels >= 0).sum(0).clamp_min(1)

    @property
    def has_shape(self) -> Tensor:
        return (self.labels.clamp_min(0).sum(0) >= FEWEST_POSITIVES) | (not self.is_sigmoid)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.is_sigmoid else logits.softmax(1)


class DensePrior(NamedTuple):
    """An estimate, and for each class what it rests on.

    Attributes:
        is_measured: False where nothing showed a change, so that the source's share stands.
        is_clear: Whether the balance alone explains the target, or a valley parts the classes.
    """

    prior: Tensor
    misfit: Tensor
    is_measured: Tensor
    is_clear: Tensor

    def bounds(self, source: Source, logits: Tensor, samples: Tensor) -> Tensor:
        """A 95% interval, from the target's ``logits`` before any correction."""
        probabilities = source.probabilities(logits)
        labels = source.labels.where(source.labels >= 0, source.prior)
        errors = standard_errors(probabilities, samples).hypot(standard_errors(labels, source.samples))
        half = Z_95 * errors + 0.02 + self.misfit * (self.prior * (1 - self.prior)).sqrt() / 2
        half = half + ~self.is_clear * ((probabilities.mean(0) - self.prior).abs() + 0.06 * self.is_measured)
        return torch.stack([self.prior - half, self.prior + half], 1).clamp(0, 1)


class _Fit(NamedTuple):
    prior: Tensor
    misfit: Tensor
    unmoved: Tensor
    rigid: Tensor
    gap: Tensor
    has_moved: Tensor


def by_balance_alone(source: Source, logits: Tensor) -> DensePrior | None:
    """``None`` unless another balance of the source's rows gives the target's logits as they are."""
    other = _regression(source, logits)
    fit = _fit(source, logits, other)
    if not (_rms(fit.misfit) < 0.08 and _rms(fit.rigid) < (0.3 if fit.has_moved.any() else 0.1)):
        return None
    agree = (other - fit.prior).abs() < 0.1
    prior = torch.where(agree if source.is_sigmoid else agree.all(), (fit.prior + other) / 2, fit.prior)
    return DensePrior(prior.where(fit.has_moved, other), fit.misfit, *[torch.ones_like(agree)] * 2)


def gap_to_mixture(source: Source, logits: Tensor) -> float:
    """How far the target's logits lie from the source's, once BBSE's balance is allowed for."""
    return float(_rms(_fit(source, logits, _regression(source, logits), searches=False).gap))


def under_a_shift(source: Source, logits: Tensor) -> DensePrior:
    """By a valley in the logits if there is one, or else by their shape, or else as on the source."""
    fit, start = _fit(source, logits, _regression(source, logits)), source.prior
    own, other = (share_above_valley(x if source.is_sigmoid else log_odds(x)) for x in (source.logits, logits))
    prior = fit.prior.where(fit.has_moved, start)
    # The valley must work on the source, and a saturated model has false ones far from any other estimate.
    is_clear = source.has_shape & ((own - start).abs() < 0.02) & ((other - prior).abs() < 0.25)
    if not source.is_sigmoid:
        is_clear, other = (is_clear.all() & ((other.sum() - 1).abs() < 0.05)).expand(len(start)), normalize(other)
    prior = other.where(is_clear, prior)
    return DensePrior(prior, fit.misfit.where(fit.has_moved, fit.unmoved), is_clear | fit.has_moved, is_clear)


def _regression(source: Source, logits: Tensor) -> Tensor:
    prior = source.prior.clamp(1e-3, 1 - 1e-3)
    evenly = prior.logit() if source.is_sigmoid else prior.log()
    own, other = (source.probabilities(x - evenly) for x in (source.logits, logits))
    found = regress_shares(own, source.labels.where(source.labels >= 0, prior), source.samples, other)
    return found if source.is_sigmoid else normalize(found + 1e-9)


def _fit(source: Source, logits: Tensor, guess: Tensor, *, searches: bool = True) -> _Fit:
    start = source.prior
    if source.is_sigmoid:
        fits = []
        for own, labels, other, share in zip(source.logits.T, source.labels.T, logits.T, guess, strict=True):
            rows = labels >= 0 if (labels >= 0).any() else labels < 0
            classes = torch.stack([labels[rows], 1 - labels[rows]], 1).clamp(0, 1)
            shares = torch.stack([share, 1 - share])
            fits.append(fit_mixture(own[rows, None], classes, other[:, None], shares, searches=searches))
        prior, misfits = torch.stack([fit.prior[0] for fit in fits]), torch.tensor([fit[1:] for fit in fits]).T
    else:
        own, other = (x - x.mean(1, keepdim=True) for x in (source.logits, logits))
        searches = searches and len(start) <= MOST_SEARCHED_CLASSES
        fit = fit_mixture(own, source.labels, other, start if searches else guess, searches=searches)
        prior, misfits = fit.prior, torch.tensor(fit[1:])[:, None].expand(4, len(start))
    misfit, unmoved, rigid, gap = misfits
    # A shift that saturates the model looks like a single class.
    is_sane = (prior < 0.9) | (start > 0.5)
    is_sane = is_sane if source.is_sigmoid else is_sane.all()
    is_usable = source.has_shape & is_sane & (_rms(misfit) < (0.12 if source.is_sigmoid and len(start) > 1 else 0.2))
    # Once one label has moved, the others need less proof.
    has_moved = is_usable & (is_usable & (misfit < 0.5 * unmoved)).any() & (misfit < 0.8 * unmoved)
    return _Fit(prior, misfit, unmoved, rigid.where(is_sane, torch.inf), gap, has_moved)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
