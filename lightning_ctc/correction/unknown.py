"""``unknown_classes=True`` after training: which of the target's rows fit no class, and a score for any row."""

from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.functional._tensors import no_autocast
from lightning_ctc.functional._unknown import is_set_aside, log_distance, outlier_score

BANK = 512
#: Sharpening takes a known row's top probability above this, and the rows that were set aside stay below it.
LEAST_SURE = 0.8


class UnknownState(TypedDict):
    """Of each domain, a sample's unit features and centred logits under the corrected model."""

    share: float
    is_sharpened: bool
    source: list[Tensor]
    target: list[Tensor]


def set_aside(source: Outputs, target: Outputs, *, is_sharpened: bool, inputs_differ: bool) -> Tensor:
    if is_sharpened:
        return target.logits.softmax(1).amax(1) < LEAST_SURE
    if not inputs_differ:
        # The source's classes explain the target as a whole, so only a row beyond nearly all of theirs counts.
        known = source.features[:BANK]
        return log_distance(target.features, known, 5) > log_distance(known, known, 5, skip=1).quantile(0.99)
    rows, known = F.normalize(target.features), F.normalize(source.features[:BANK])
    scores, far = outlier_score(rows, known, rows[:BANK]), log_distance(rows, known, 5)
    return is_set_aside(scores, scores, far, log_distance(known, known, 5, skip=1))


def remember(source: Outputs, target: Outputs, share: float, *, is_sharpened: bool) -> UnknownState:
    """Both domains' outputs are the corrected model's."""
    banks = [[F.normalize(x.features[:BANK]), _centred(x.logits[:BANK])] for x in (source, target)]
    return {"share": share, "is_sharpened": is_sharpened, "source": banks[0], "target": banks[1]}


def unknown_score(state: UnknownState, logits: Tensor, features: Tensor | None) -> Tensor:
    rows = as_class_logits(logits.detach()).float()
    sizes = [("logits", rows, 1)] + ([] if features is None else [("features", features, 0)])
    for name, given, part in sizes:
        if given.shape != (expected := (len(rows), state["source"][part].shape[1])):
            raise ValueError(f"`{name}` must have shape {expected}, as in training, but has {tuple(given.shape)}.")
    if features is None and state["is_sharpened"]:
        return -rows.log_softmax(1).amax(1)
    part, rows = (1, _centred(rows)) if features is None else (0, F.normalize(features.detach().float()))
    banks = [state["source"][part].to(rows), state["target"][part].to(rows)]
    with no_autocast(rows.device):
        return torch.cat([outlier_score(chunk, *banks) for chunk in rows.split(4096)])


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
