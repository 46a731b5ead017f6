"""The correction as users hold it, and as they fit it to a model that is already trained."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_ctc._batches import find_labels
from lightning_ctc.capture.outputs import Forward, Outputs, read_module
from lightning_ctc.correction.classes import estimate_classes
from lightning_ctc.correction.explanation import explain_labels, explain_offsets
from lightning_ctc.correction.labels import pool_of, rows_to_label, with_labels
from lightning_ctc.correction.value import Correction, tensors_of
from lightning_ctc.data.order import in_order
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.functional._label_shift import prior_offsets
from lightning_ctc.functional._labels import are_probabilities, as_prior
from lightning_ctc.functional._tensors import full_precision, normalize
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import allow_for_rare_classes, diagnose
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.running import as_estimator, unreliable

Array = Tensor | np.ndarray
ArrayT = TypeVar("ArrayT", Tensor, np.ndarray)
#: A forest gives probabilities of exactly 0.
LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class PriorCorrection:
    """Moves a trained classifier from the source's class balance to the target's, by Bayes' rule.

    A shift of the inputs can pass for a change of balance. So where an estimated correction finds one, it changes the
    class of at most 3% of the target's rows. One that you build from two priors is applied in full.

    Attributes:
        source_prior: The class shares that the model was trained on.
        target_prior: The target's class shares.
        interval: ``(classes, 2)``, for an estimated ``target_prior``.
        diagnosis: The kind of shift that was found, and what the correction does about it.

    Example:
        >>> correction = PriorCorrection(torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1]))
        >>> correction.adjust_logits(torch.zeros(1, 2)).softmax(1)
        tensor([[0.9000, 0.1000]])
    """

    source_prior: Tensor
    target_prior: Tensor
    interval: Tensor | None = None
    diagnosis: Diagnosis | None = field(default=None, kw_only=True)
    # `None` for one that is built from two priors.
    _fitted: Correction | None = field(default=None, kw_only=True, repr=False)

    @classmethod
    def from_logits(
        cls,
        source_logits: Tensor,
        source_labels: Tensor,
        target_logits: Tensor,
        *,
        estimator: str | PriorEstimator = "mlls",
    ) -> "PriorCorrection":
        """Estimate from held-out source rows, which must have the training set's class balance."""
        source, target = Outputs.from_logits(source_logits, source_labels), Outputs.from_logits(target_logits)
        return fit_prior_correction(source, target, as_estimator(estimator, "estimator"))

    @classmethod
    def from_probabilities(
        cls, source: Array, source_labels: Any, target: Array, *, estimator: str | PriorEstimator = "mlls"
    ) -> "PriorCorrection":
        """The same from any model's probabilities, in NumPy or torch: a column a class, or the second's alone."""
        try:
            labels = source_labels if isinstance(source_labels, Tensor) else torch.tensor(np.array(source_labels))
        except TypeError as error:
            raise TypeError("`source_labels` must be numbers: each row's class, as the index of its column.") from error
        return cls.from_logits(_logs(source, "source"), labels, _logs(target, "target"), estimator=estimator)

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        source: Iterable[Any],
        target: Iterable[Any],
        *,
        estimator: str | PriorEstimator = "mlls",
        forward: Callable[[nn.Module, Any], Tensor] | None = None,
        labels: Callable[[Any], Tensor] | None = None,
    ) -> "PriorCorrection":
        """Run the model once over a held-out source loader and a target loader, and leave it as it was.

        ``forward(model, batch)`` returns logits, and ``labels(batch)`` a source batch's labels, where needed.
        """
        own, other = read_source(model, source, forward, labels), read_target(model, target, forward)
        return fit_prior_correction(own, other, as_estimator(estimator, "estimator"))

    def adjust_logits(self, logits: Tensor) -> Tensor:
        """Add one offset a class, about ``log(target_prior / source_prior)``; to a single logit, their difference."""
        one_a_row = logits.ndim == 1 and len(self.target_prior) == 2
        return self._factor * (logits + self._offsets(1 if one_a_row else logits.shape[-1]).to(logits))

    def adjust_probabilities(self, probabilities: ArrayT) -> ArrayT:
        """The same for probabilities. The result has their shape, and is a tensor only if they are."""
        logs = _logs(probabilities, "probabilities")
        adjusted = self.adjust_logits(logs).softmax(1)
        shape = np.shape(probabilities)
        adjusted = adjusted if shape == adjusted.shape else adjusted[:, 1].view(shape)
        return adjusted.to(probabilities.dtype) if isinstance(probabilities, Tensor) else adjusted.numpy()  # type: ignore[return-value]

    def rows_to_label(self, n: int = 20) -> list[int]:
        """Up to ``n`` of the target's rows that have no label yet, spread evenly over the model's predictions."""
        return rows_to_label(self._fitted, n)

    def with_labels(self, labels: Mapping[Any, Any]) -> "PriorCorrection":
        """A new correction, settled and calibrated by ``{row: class index}`` and by any earlier labels.

        It takes this one's place, so apply it to the model as it was before any correction.
        """
        fitted = with_labels(self._fitted, labels, Config())
        if not fitted.estimate.labels:
            return self
        prior, interval = fitted.estimate[:2]
        diagnosis = self.diagnosis and explain_labels(self.diagnosis, fitted, is_in_model=False)
        prior = self.target_prior if prior is None else prior
        return PriorCorrection(self.source_prior, prior, interval, diagnosis=diagnosis, _fitted=fitted)

    def fold_into(self, head: nn.Module) -> None:
        """Add the same offsets to the head's bias, in place, so that an exported model needs nothing else.

        The correction of a run also takes a whole copy of that run's model, such as an average that you keep by hand.
        The copy then gets the target's BatchNorm statistics too, if the run's model did.
        """
        fitted, bias = self._fitted or Correction(), getattr(head, "bias", None)
        if isinstance(bias, Tensor):
            carrier = (
                fitted.carrier if fitted.shifts and fitted.carrier and fitted.carrier.shape == bias.shape else None
            )
            shift = self._offsets(len(bias)) if carrier is None else fitted.shifts[carrier.bias]
            with torch.no_grad():
                bias.add_(shift.to(bias))
                if type(head) is nn.Linear and max(2, len(bias)) == len(self.source_prior):
                    for parameter in head.parameters():
                        parameter.mul_(self._factor)
        elif fitted.names and any(head.children()):
            fitted.put_into(_by_original_names(head, fitted.names))
        elif self._offsets(len(self.target_prior)).any():
            raise ValueError("This head has no bias to fold the correction into. Use `adjust_logits` instead.")

    @property
    def _factor(self) -> Tensor | float:
        return 1.0 if self._fitted is None else self._fitted.estimate.factor

    def _offsets(self, width: int) -> Tensor:
        classes = len(self.source_prior)
        if max(width, 2) != classes:
            raise ValueError(f"The prior has {classes} classes, but there are {width} logits a row.")
        if self._fitted is None:
            offsets = prior_offsets(as_prior(self.target_prior, classes), as_prior(self.source_prior))
        else:
            offsets = torch.zeros(classes) if self._fitted.estimate.offsets is None else self._fitted.estimate.offsets
        return offsets.diff() if width == 1 else offsets


def read_source(
    model: nn.Module, source: Iterable[Any], forward: Forward | None, labels: Callable[[Any], Tensor] | None
) -> Outputs:
    def labels_of(batch: Any) -> Tensor:
        if (found := (labels or find_labels)(batch)) is None:
            raise ValueError("No labels were found in the source batch. Pass `labels=lambda batch: ...`.")
        return found

    if (outputs := read_module(model, source, forward, labels_of)) is None:
        raise ValueError("The source is empty. Check what builds its loader.")
    return outputs


def read_target(model: nn.Module, target: Iterable[Any], forward: Forward | None) -> Outputs:
    """A loader is read in its dataset's order, so that its rows can be labelled."""
    batches, rows = in_order(target, drops_labels=False) if isinstance(target, DataLoader) else (target, None)
    if (outputs := read_module(model, batches, forward)) is None:
        raise ValueError("The target is empty. Check what builds its loader.")
    return (
        outputs._replace(samples=torch.tensor(rows))
        if rows is not None and len(rows) == len(outputs.samples)
        else outputs
    )


def fit_prior_correction(
    source: Outputs, target: Outputs, estimator: PriorEstimator | None, shipped: Tensor | None = None
) -> PriorCorrection:
    """``shipped`` are the target's logits under the model that gets the correction, if that is another."""
    counts, config = source.labels.sum(0), Config()
    if are_probabilities(source.logits) and are_probabilities(target.logits):
        # The model ends in a softmax.
        source, target = (
            x._replace(features=(logs := _logs(x.logits, "logits")), logits=logs) for x in (source, target)
        )
    if all(((x.logits >= 0) & (x.logits <= 1)).all() for x in (source, target)):
        warnings.warn(
            "These logits all lie between 0 and 1, so they may be probabilities, for which the correction is wrong."
            " Pass the values before the sigmoid, or use `from_probabilities`.",
            stacklevel=3,
        )
    if not counts.all():
        missing = (counts == 0).nonzero().flatten().tolist()
        raise ValueError(f"The source rows lack the classes {missing}. Pass held-out rows of every class.")
    if not len(target.logits) or target.logits.shape[1] != len(counts):
        raise ValueError(
            f"The target's logits need rows of {len(counts)} classes, but have shape {tuple(target.logits.shape)}."
        )
    # Rows may be sorted by class. The offsets need only the logits to be alike within a class, so those are tested.
    rows, generator = config.diagnosed_rows(len(counts)), torch.Generator().manual_seed(0)
    own, other = (x.only(torch.randperm(len(x.logits), generator=generator)[:rows]) for x in (source, target))
    evidence = allow_for_rare_classes(diagnose(own, other, config), own, lambda: source, other, config)
    estimate = estimate_classes(source, target, counts, estimator, evidence, config, shipped=shipped)
    assert estimate.prior is not None and estimate.interval is not None
    if reason := unreliable(estimate.interval):
        warnings.warn(reason, stacklevel=3)
    target = target if shipped is None else target._replace(logits=shipped)
    pool = pool_of(
        target, int(target.samples.max()) + 1, estimate, normalize(counts), is_sure=evidence.shift == "balance"
    )
    diagnosis, fitted = explain_offsets(evidence, estimate, config), Correction(estimate=estimate, pool=pool)
    return PriorCorrection(normalize(counts), estimate.prior, estimate.interval, diagnosis=diagnosis, _fitted=fitted)


def _logs(probabilities: Any, name: str) -> Tensor:
    """``(rows, classes)``."""
    values = probabilities if isinstance(probabilities, Tensor) else torch.tensor(np.array(probabilities, dtype=float))
    values = full_precision(values)
    if values.ndim == 1 or values.shape[1:] == (1,):
        values = torch.stack([1 - values.flatten(), values.flatten()], 1)
    if values.ndim != 2 or (len(values) and not are_probabilities(values)):
        raise ValueError(
            f"`{name}` must be probabilities: one row a sample, from 0 to 1, and summing to 1. For logits, use"
            " `from_logits` and `adjust_logits`."
        )
    return values.clamp_min(LEAST_PROBABILITY).log()


def _by_original_names(copy: nn.Module, names: list[str]) -> dict[str, Tensor]:
    """A copy may be of an inner network alone, and torch's ``AveragedModel`` holds its own as ``module``."""
    own = tensors_of(copy.module if isinstance(copy, torch.optim.swa_utils.AveragedModel) else copy)
    parts = names[0].split(".")
    for depth in range(len(parts)):
        prefix = "".join(f"{part}." for part in parts[:depth])
        if all(name.startswith(prefix) and name.removeprefix(prefix) in own for name in names):
            return {name: own[name.removeprefix(prefix)] for name in names}
    raise ValueError(f"{type(copy).__name__} lacks {names[0]!r} or another corrected tensor. Pass a copy of the model.")
