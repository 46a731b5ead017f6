"""The final estimate of the prior, and the logits' offsets, for pixels, tokens or several labels a sample.

Here the kind of shift is told from the shape of the logits, so it is measured along with each correction.
"""

import torch
from torch import Tensor

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.classes import named_estimate
from lightning_ctc.correction.value import Estimate
from lightning_ctc.functional._dense_prior import DensePrior, Source, by_balance_alone, gap_to_mixture, under_a_shift
from lightning_ctc.functional._mixture import matching_offsets
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.tasks.base import Task

#: A share that was not measured is still imposed on logits whose shape is this close to the source's.
MOST_MISFIT = 0.1


def balance_alone(source: Outputs, target: Outputs, task: Task) -> DensePrior | None:
    """The prior that explains the target's logits with no shift of the inputs, if there is one."""
    return by_balance_alone(_as_source(source, task), _scores(target, task))


def undoes_balance(source: Outputs, plain: Outputs, normalized: Outputs, task: Task) -> bool:
    """Whether the target's BatchNorm statistics pull the classes away from where the source has them."""
    before, after = (gap_to_mixture(_as_source(source, task), _scores(x, task)) for x in (plain, normalized))
    return after > before


def estimate_dense(
    source: Outputs | None,
    target: Outputs,
    task: Task,
    prior: Tensor | PriorEstimator | None,
    balance: DensePrior | None,
) -> Estimate:
    """``prior`` is as for ``estimate_classes``, and ``balance`` is what :func:`balance_alone` found."""
    scores = _scores(target, task)
    if isinstance(prior, Tensor):
        return Estimate(offsets=_as_offsets(_matching(scores, _columns(prior, task), task)))
    if source is None:
        own = (scores.sigmoid() if _is_sigmoid(task) else scores.softmax(1)).mean(0)
        return Estimate(*_as_classes(own, torch.tensor([0.0, 1.0]).repeat(len(own), 1)))

    known = _as_source(source, task)
    found = balance or under_a_shift(known, scores)
    if prior is not None and not task.multilabel:
        # A named estimator counts only where a change could be told from the shift.
        named = _columns(named_estimate(prior, source, target)[0], task).where(found.is_measured, found.prior)
        found = found._replace(prior=named if _is_sigmoid(task) else normalize(named))
    offsets = _matching(scores, found.prior, task)
    if not task.matches_counts:
        offsets = offsets * (found.is_measured | (found.misfit < MOST_MISFIT))
    estimate = _as_classes(found.prior, found.bounds(known, scores, target.samples))
    return Estimate(*estimate, _as_offsets(offsets), assumed=float((~found.is_measured).float().mean()))


def _matching(scores: Tensor, prior: Tensor, task: Task) -> Tensor:
    return matching_offsets(scores, prior, multilabel=_is_sigmoid(task), by_count=task.matches_counts)


# Two classes are handled as one label, with one column.


def _is_sigmoid(task: Task) -> bool:
    return task.multilabel or task.num_classes == 2


def _columns(values: Tensor, task: Task) -> Tensor:
    return values[..., 1:] if _is_sigmoid(task) and not task.multilabel else values


def _scores(outputs: Outputs, task: Task) -> Tensor:
    return outputs.logits.diff() if _is_sigmoid(task) and not task.multilabel else outputs.logits


def _as_source(source: Outputs, task: Task) -> Source:
    return Source(_scores(source, task), _columns(source.labels, task), source.samples, _is_sigmoid(task))


def _as_offsets(offsets: Tensor) -> Tensor:
    return torch.cat([torch.zeros(1), offsets]) if len(offsets) == 1 else offsets


def _as_classes(prior: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    if len(prior) > 1:
        return prior, bounds
    return torch.cat([1 - prior, prior]), torch.cat([1 - bounds.flip(1), bounds])
