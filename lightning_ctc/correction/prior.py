"""The correction as users hold it, and as they fit it to a model that is already trained."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import find_labels
from lightning_ctc.capture.outputs import Outputs, read_module
from lightning_ctc.correction.classes import estimate_classes
from lightning_ctc.correction.explanation import explain_offsets
from lightning_ctc.correction.value import Correction, tensors_of
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.functional._label_shift import prior_offsets
from lightning_ctc.functional._labels import as_prior
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import diagnose
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.running import as_estimator, unreliable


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
        return cls._fit(source, target, as_estimator(estimator, "estimator"))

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

        def labels_of(batch: Any) -> Tensor:
            if (found := (labels or find_labels)(batch)) is None:
                raise ValueError("No labels were found in the source batch. Pass `labels=lambda batch: ...`.")
            return found

        own, other = read_module(model, source, forward, labels_of), read_module(model, target, forward)
        if own is None or other is None:
            raise ValueError(f"The {'source' if own is None else 'target'} is empty. Check what builds its loader.")
        return cls._fit(own, other, as_estimator(estimator, "estimator"))

    def adjust_logits(self, logits: Tensor) -> Tensor:
        """Add one offset a class, about ``log(target_prior / source_prior)``; to a single logit, their difference."""
        one_a_row = logits.ndim == 1 and len(self.target_prior) == 2
        return logits + self._offsets(1 if one_a_row else logits.shape[-1]).to(logits)

    def fold_into(self, head: nn.Module) -> None:
        """Add the same offsets to the head's bias, in place, so that an exported model needs nothing else.

        The correction of a run also takes a whole copy of that run's model, such as an average that you keep by hand.
        The copy then gets the target's BatchNorm statistics too, if the run's model did.
        """
        fitted, bias = self._fitted or Correction(), getattr(head, "bias", None)
        if isinstance(bias, Tensor):
            shift = next((x for name, x in fitted.shifts.items() if name.endswith(".bias")), None)
            offsets = self._offsets(len(bias))
            with torch.no_grad():
                bias.add_((offsets if shift is None else shift).to(bias))
        elif (names := [*fitted.shifts, *fitted.statistics]) and any(head.children()):
            fitted.put_into(_by_original_names(head, names))
        elif self._offsets(len(self.target_prior)).any():
            raise ValueError("This head has no bias to fold the correction into. Use `adjust_logits` instead.")

    @classmethod
    def _fit(cls, source: Outputs, target: Outputs, estimator: PriorEstimator) -> "PriorCorrection":
        counts, config = source.labels.sum(0), Config()
        if all(((x.logits >= 0) & (x.logits <= 1)).all() for x in (source, target)):
            warnings.warn(
                "These logits all lie between 0 and 1, so they may be probabilities, for which the correction is wrong."
                " Pass the values before the sigmoid or softmax.",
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
        evidence = diagnose(own, other, config)
        estimate = estimate_classes(source, target, counts, estimator, evidence, config)
        assert estimate.prior is not None and estimate.interval is not None
        if reason := unreliable(estimate.interval):
            warnings.warn(reason, stacklevel=3)
        diagnosis, fitted = explain_offsets(evidence, estimate, config), Correction(estimate=estimate)
        return cls(normalize(counts), estimate.prior, estimate.interval, diagnosis=diagnosis, _fitted=fitted)

    def _offsets(self, width: int) -> Tensor:
        classes = len(self.source_prior)
        if max(width, 2) != classes:
            raise ValueError(f"The prior has {classes} classes, but there are {width} logits a row.")
        if self._fitted is None:
            offsets = prior_offsets(as_prior(self.target_prior, classes), as_prior(self.source_prior))
        else:
            offsets = torch.zeros(classes) if self._fitted.estimate.offsets is None else self._fitted.estimate.offsets
        return offsets.diff() if width == 1 else offsets


def _by_original_names(copy: nn.Module, names: list[str]) -> dict[str, Tensor]:
    """A copy may be of an inner network alone, and torch's ``AveragedModel`` holds its own as ``module``."""
    own = tensors_of(copy.module if isinstance(copy, torch.optim.swa_utils.AveragedModel) else copy)
    parts = names[0].split(".")
    for depth in range(len(parts)):
        prefix = "".join(f"{part}." for part in parts[:depth])
        if all(name.startswith(prefix) and name.removeprefix(prefix) in own for name in names):
            return {name: own[name.removeprefix(prefix)] for name in names}
    raise ValueError(f"{type(copy).__name__} lacks {names[0]!r} or another corrected tensor. Pass a copy of the model.")
