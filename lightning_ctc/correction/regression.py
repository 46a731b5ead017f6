"""The final estimate of a regression's prior over its bins, and the correction of its outputs."""

import torch
from torch import Tensor

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.classes import named_estimate
from lightning_ctc.correction.value import Estimate
from lightning_ctc.functional._final_prior import share_bounds
from lightning_ctc.functional._label_shift import hull
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.kernel_qp import KernelQP


def estimate_values(
    source: Outputs, target: Outputs, prior: Tensor | PriorEstimator | None, evidence: Evidence, *, rescales: bool
) -> Estimate:
    """With ``rescales``, the target's outputs get the source's mean and spread, under the prior if that is known."""
    if not rescales:
        if isinstance(prior, Tensor):
            return Estimate()
        found, own = named_estimate(KernelQP() if prior is None else prior, source, target, reads_logits=False)
        return Estimate(
            found, hull(own, share_bounds(found, len(target.logits), inputs_differ=evidence.shift != "balance"))
        )
    shares = normalize(source.labels.sum(0))
    weights = normalize(source.labels @ ((prior if isinstance(prior, Tensor) else shares) / shares.clamp_min(1e-9)))
    mean = weights @ source.logits
    spread, (own_spread, own_mean) = (
        (weights @ (source.logits - mean).square()).sqrt(),
        torch.std_mean(target.logits, 0, correction=0),
    )
    factor = (spread / own_spread).where((own_spread > 0) & (spread > 0), 1.0)
    moved = Estimate(offsets=mean / factor - own_mean, factor=factor)
    if isinstance(prior, Tensor):
        return moved
    return moved._replace(
        prior=shares, interval=share_bounds(shares, len(target.logits), inputs_differ=True), assumed=1.0
    )
