"""Maximum likelihood label shift, with bias-corrected temperature scaling (Alexandari et al. 2020)."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from lightning_ctc.distributed import Shard
from lightning_ctc.domain import Domain
from lightning_ctc.functional._label_shift import fit_calibration, maximize_likelihood
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.priors.base import PriorEstimator


class MLLS(PriorEstimator):
    """``prior="mlls"``: calibrate on the source, then find the shares that make the target's predictions likeliest.

    It stores every row's logits; with ``decay``, those of the last ``1 / (1 - decay)`` batches.
    Alexandari et al., "Maximum Likelihood with Bias-Corrected Calibration is Hard-To-Beat at Label Shift Adaptation",
    ICML 2020.
    """

    source_rows: list[Tensor]
    target_logits: list[Tensor]

    def __init__(self, *, num_classes: int | None = None, decay: float | None = None) -> None:
        super().__init__(num_classes=num_classes, decay=decay)
        self.add_state("source_rows", [], dist_reduce_fx="cat", persistent=True)
        self.add_state("target_logits", [], dist_reduce_fx="cat", persistent=True)

    def _observe(
        self,
        source: Domain,
        target: Domain,
        classes: Tensor,
        decay: float,
        shard: Shard | None = None,
        healthy: Tensor | None = None,
    ) -> None:
        super()._observe(source, target, classes, decay, shard, healthy)
        assert source.logits is not None and target.logits is not None
        for kept, rows in (
            (self.source_rows, torch.cat([source.logits, classes], 1)),
            (self.target_logits, target.logits),
        ):
            # A faulty batch is stored as NaN and left out when solving: dropping it here would wait for the GPU.
            kept.append(rows.detach().clone() if healthy is None else rows.detach().where(healthy, torch.nan))
            if decay < 1:
                del kept[: -math.ceil(1 / (1 - decay))]

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # The rows of faulty batches stay out of checkpoints.
        for kept in (self.source_rows, self.target_logits):
            kept[:] = [rows[rows.isfinite().all(1)] for rows in kept]
        super()._save_to_state_dict(*args, **kwargs)

    def _solve(self) -> Tensor:
        source, target = (dim_zero_cat(rows) for rows in (self.source_rows, self.target_logits))
        logits, classes = source[source.isfinite().all(1)].chunk(2, 1)
        used = classes.sum(1) > 0
        factor, bias = fit_calibration(logits[used], classes[used])
        source_prior = normalize((factor * logits[used] + bias).softmax(1).sum(0) * (self.class_rows > 0))
        return maximize_likelihood((factor * target[target.isfinite().all(1)] + bias).softmax(1), source_prior)
