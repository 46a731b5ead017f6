"""Measures BatchNorm's running statistics on the target, for the weights that the model has now."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_ctc.distributed import gather_objects


class _Moments(NamedTuple):
    values: int
    mean: Tensor
    variance: Tensor


def target_statistics(layers: Mapping[str, Any], pass_target: Callable[[], None]) -> dict[str, Tensor]:
    """Those layers' buffers, by name, as the rows of ``pass_target()`` give them. The model is left as it was.

    The layers stay in eval mode, and normalise each batch by the moments of all rows so far. So SyncBatchNorm does not
    communicate, and a batch may have one row or one class.
    """
    found: dict[str, _Moments] = {}

    def add_batch(name: str, layer: Any, arguments: Any) -> None:
        values = arguments[0].detach().float()
        values = values.reshape(*values.shape[:2], -1)
        # On a CPU, `var` over every position takes longer than the model's own pass.
        means = values.mean(2)
        is_finite = means.isfinite().all(1)
        if not is_finite.any():
            return
        within = (values - means[..., None]).square_().mean(2)[is_finite].mean(0)
        between, mean = torch.var_mean(means[is_finite], 0, correction=0)
        # InstanceNorm tracks only the variance within a sample.
        variance = within + between * isinstance(layer, _BatchNorm)
        batch = _Moments(int(is_finite.sum()) * values.shape[2], mean, variance)
        found[name] = _pooled(layer, found[name], batch) if name in found else batch
        layer.running_mean.data.copy_(found[name].mean)
        layer.running_var.data.copy_(found[name].variance)

    with ExitStack() as stack:
        for name, layer in layers.items():
            for buffer in (layer.running_mean, layer.running_var):
                stack.callback(buffer.data.copy_, buffer.clone())
            stack.enter_context(layer.register_forward_pre_hook(partial(add_batch, name)))
        pass_target()

    ranks = gather_objects({name: _Moments(x.values, x.mean.cpu(), x.variance.cpu()) for name, x in found.items()})
    statistics = {}
    for name, layer in layers.items():
        parts = [held[name] for held in ranks if name in held]
        if parts and (total := reduce(partial(_pooled, layer), parts)).values > 1:
            statistics[f"{name}.running_mean"] = total.mean
            statistics[f"{name}.running_var"] = total.variance * (total.values / (total.values - 1))
    return statistics


def _pooled(layer: Any, first: _Moments, second: _Moments) -> _Moments:
    values = first.values + second.values
    share = second.values / values
    between = share * (1 - share) * (second.mean - first.mean).square() * isinstance(layer, _BatchNorm)
    return _Moments(values, first.mean.lerp(second.mean, share), first.variance.lerp(second.variance, share) + between)
