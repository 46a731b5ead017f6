"""Prior correction for a model that is already trained."""

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_ctc._batches import call_on_inputs, find_labels, logits_in
from lightning_ctc._isolation import evaluating
from lightning_ctc.domain import Domain
from lightning_ctc.functional._final_prior import centring_offsets
from lightning_ctc.functional._label_shift import interval_around, prior_offsets, shrink
from lightning_ctc.functional._labels import as_class_logits, as_prior, check_label_shape, memberships
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.priors.base import PriorEstimator, solve_locally
from lightning_ctc.priors.running import as_estimator, distrust


@dataclass(frozen=True)
class PriorCorrection:
    """Moves a trained classifier from the source's class balance to the target's, by Bayes' rule.

    Attributes:
        source_prior: The class shares that the model was trained on.
        target_prior: The target's class shares.
        interval: ``(classes, 2)``, for an estimated ``target_prior``.

    Example:
        >>> correction = PriorCorrection(torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1]))
        >>> correction.adjust_logits(torch.zeros(1, 2)).softmax(1)
        tensor([[0.9000, 0.1000]])
    """

    source_prior: Tensor
    target_prior: Tensor
    interval: Tensor | None = None
    # For a model whose logits are not those of `source_prior`, as after training with class weights.
    _centring: Tensor | None = field(default=None, kw_only=True, repr=False)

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
        metric = copy.deepcopy(as_estimator(estimator, "estimator")).to(source_logits.device)
        metric.reset()
        if _look_like_probabilities(source_logits) and _look_like_probabilities(target_logits):
            warnings.warn(
                "These logits all lie between 0 and 1, so they may be probabilities, for which the correction is wrong."
                " Pass the values before the sigmoid or softmax.",
                stacklevel=2,
            )
        source, target = as_class_logits(source_logits), as_class_logits(target_logits)
        metric.update(Domain(source, source, source_labels), Domain(target, target))
        (raw, margin), source_prior = solve_locally(metric), normalize(metric.class_rows)
        if not source_prior.all():
            missing = (source_prior == 0).nonzero().flatten().tolist()
            raise ValueError(f"The source rows lack the classes {missing}. Pass held-out rows of every class.")
        if reason := distrust(margin):
            warnings.warn(reason, stacklevel=2)
        estimate = shrink(raw, source_prior, margin)
        classes = memberships(check_label_shape(source_labels, len(source), source.shape[1]), source.shape[1])
        centring = _centring(source.detach().float(), classes.float(), source_prior.float())
        return cls(source_prior.cpu(), estimate.cpu(), interval_around(estimate, margin).cpu(), _centring=centring)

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
        source_logits, source_labels = [], []
        with evaluating(model):
            for batch in source:
                found = (labels or find_labels)(batch)
                if found is None:
                    raise ValueError("No labels were found in the source batch. Pass `labels=lambda batch: ...`.")
                source_logits.append(_logits(model, batch, forward))
                source_labels.append(found.cpu())
            target_logits = [_logits(model, batch, forward) for batch in target]
        if not source_logits or not target_logits:
            raise ValueError(f"The {'target' if source_logits else 'source'} is empty. Check what builds its loader.")
        return cls.from_logits(
            torch.cat(source_logits), torch.cat(source_labels), torch.cat(target_logits), estimator=estimator
        )

    def adjust_logits(self, logits: Tensor) -> Tensor:
        """Add ``log(target_prior / source_prior)``; for a one-logit head, its difference between the two classes."""
        one_a_row = logits.ndim == 1 and len(self.target_prior) == 2
        return logits + self._offsets(1 if one_a_row else logits.shape[-1]).to(logits)

    def fold_into(self, head: nn.Linear) -> None:
        """Add the same offsets to the head's bias, in place, so that an exported model needs nothing else."""
        if not isinstance(getattr(head, "bias", None), Tensor):
            raise ValueError("This head has no bias to fold the correction into. Use `adjust_logits` instead.")
        with torch.no_grad():
            head.bias.add_(self._offsets(len(head.bias)).to(head.bias))

    def _offsets(self, width: int) -> Tensor:
        source = as_prior(self.source_prior)
        if max(width, 2) != len(source):
            raise ValueError(f"The prior has {len(source)} classes, but there are {width} logits a row.")
        source = source if self._centring is None else normalize(source * (-self._centring).exp())
        return prior_offsets(as_prior(self.target_prior, len(source)), source, width)


def _centring(logits: Tensor, classes: Tensor, source_prior: Tensor) -> Tensor | None:
    """``None`` while the source's mean prediction is its prior, to within three standard errors."""
    errors = (logits.softmax(1) - classes)[classes.sum(1) > 0]
    is_off = errors.mean(0).abs() > 3 * (errors.square().mean(0) / len(errors)).sqrt()
    return centring_offsets(logits, classes, source_prior).cpu() if is_off.any() else None


def _look_like_probabilities(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _logits(model: nn.Module, batch: Any, forward: Callable[[nn.Module, Any], Tensor] | None) -> Tensor:
    device = next(model.parameters()).device
    output = (forward or call_on_inputs)(model, apply_to_collection(batch, Tensor, lambda x: x.to(device)))
    return logits_in(output).cpu()
