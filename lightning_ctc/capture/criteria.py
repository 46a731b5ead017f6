"""The loss functions whose calls show a step's logits and labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.functional._labels import IGNORED, check_label_shape, check_label_values


class Criterion(NamedTuple):
    """``as_logits`` turns the function's first argument into logits; a regression loss has none."""

    as_logits: Callable[[Tensor], Tensor] | None
    takes_indices: bool = False
    is_sigmoid: bool = False


def _unchanged(scores: Tensor) -> Tensor:
    return scores


#: Log-probabilities are logits already.
CRITERIA: dict[Any, Criterion] = {
    F.cross_entropy: Criterion(_unchanged, takes_indices=True),
    F.nll_loss: Criterion(_unchanged, takes_indices=True),
    F.multi_margin_loss: Criterion(_unchanged, takes_indices=True),
    F.kl_div: Criterion(_unchanged),
    F.binary_cross_entropy_with_logits: Criterion(_unchanged, is_sigmoid=True),
    F.multilabel_soft_margin_loss: Criterion(_unchanged, is_sigmoid=True),
    F.binary_cross_entropy: Criterion(lambda shares: torch.logit(shares.float(), 1e-6), is_sigmoid=True),
    F.mse_loss: Criterion(None),
    F.l1_loss: Criterion(None),
    F.smooth_l1_loss: Criterion(None),
    F.huber_loss: Criterion(None),
}


def labels_of(given: Tensor, options: dict[str, Any]) -> Tensor:
    """A loss function's second argument, in the form that a ``Domain`` holds."""
    if options.get("log_target"):
        return given.exp()
    ignored = options.get("ignore_index", IGNORED)
    return given if ignored == IGNORED else given.where(given != ignored, IGNORED)


def check_indices(scores: Tensor, labels: Tensor) -> None:
    """Torch's own messages for bad labels do not name the mend, and on a GPU they end the process's use of it."""
    if scores.ndim == 2 and scores.shape[1] > 1 and labels.shape == scores.shape[:1]:
        check_label_values(check_label_shape(labels, *scores.shape), scores.shape[1])
