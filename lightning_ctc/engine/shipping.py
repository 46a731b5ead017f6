"""Switches a model between its two views: as it trains, and as it ships, with the correction in it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_ctc._sharding import Shards, own_part
from lightning_ctc.capture.normalization import RunningStatistics
from lightning_ctc.correction.value import Correction, Replaced, Weights, holds, read, tensors_of, uncorrected, write
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.distributed import gather_objects
from lightning_ctc.policy.config import Config

#: The heads of this many saves are remembered, in case the user loads one of them back before training ends.
REMEMBERED_SAVES = 1000


class Shipped(NamedTuple):
    """A correction, and what there is to say and to show of the model that holds it."""

    correction: Correction
    diagnosis: Diagnosis | None
    pictures: list[tuple[Tensor, Tensor]]
    #: With several targets, each one's own, of which the model holds none.
    targets: "Mapping[str, Shipped]" = MappingProxyType({})


class _Fit(NamedTuple):
    shipped: Shipped
    step: int
    is_final: bool
    fingerprint: Tensor


class Shipping:
    """Every rank must make the same calls.

    Args:
        fit: ``fit(is_final)`` fits a correction to the model as it is. It gives ``None`` if the model cannot be read
            just now, and then the latest one stands.
        latest: A checkpoint's, and ``replaced`` what takes it out.

    Attributes:
        replaced: What the correction has changed, in the model and then in any other weights being saved. It is empty
            while the model trains.
    """

    def __init__(
        self,
        model: nn.Module,
        fit: Callable[[bool], Shipped | None],
        config: Config,
        latest: Shipped | None,
        replaced: list[Replaced],
    ) -> None:
        self._model, self._fit, self._config = model, fit, config
        self.latest, self.replaced = latest, list(replaced)
        # For the model's own weights, and for others.
        self._fits: dict[bool, _Fit] = {}
        #: Of the weights that hold the latest correction.
        self.fingerprint: Tensor | None = None
        self._heads: deque[Replaced] = deque(maxlen=REMEMBERED_SAVES)

    @property
    def current(self) -> Shipped | None:
        return self.latest if self.replaced else None

    def put_in(self, step: int, *, is_final: bool) -> None:
        """This may be called again, and fits anew if something has changed the weights since."""
        self.take_out()
        if is_final:
            write(tensors := tensors_of(self._model), uncorrected(tensors, self._heads))
        self.latest = self._fitted(step, is_final, is_own=True) or self.latest
        if self.latest is not None:
            self.replaced = [self._put(self.latest.correction, tensors_of(self._model))]
            self.fingerprint = fingerprint(self._model)

    def take_out(self) -> None:
        """Whatever something else has changed since, as weight averaging does, stays."""
        replaced, self.replaced = self.replaced, []
        if any(replaced):
            write(tensors := tensors_of(self._model), uncorrected(tensors, replaced))

    def forget_fits(self) -> None:
        """The next save gets a correction of its own, however recent the last one is."""
        self._fits = {}

    def for_other_weights(self, saved: Weights, step: int, *, is_final: bool) -> Weights:
        """After :meth:`put_in`: what to replace in a ``state_dict`` that holds other weights, such as an average."""
        if Shards(self._model) or self.latest is None:
            return {}
        own = tensors_of(self._model)
        others = {name: x for name, x in saved.items() if name in own and _differs(x, own[name])}
        if not any(gather_objects(bool(others))):
            return {}
        in_model, changes = self.replaced[0], dict(uncorrected(saved, self.replaced))
        self.take_out()
        with _swapped(own, others):
            self.latest = self._fitted(step, is_final, is_own=False) or self.latest
            correction = self.latest.correction
            copies = {name: read(own[name]) for name in correction.names}
            self.replaced = [in_model, self._put(correction, copies)]
            with _swapped(own, copies):
                self.fingerprint = fingerprint(self._model)
        write(own, {name: after for name, (_, after) in in_model.items()})
        return {name: x.to(saved[name]) for name, x in (changes | copies).items() if name in saved}

    def _put(self, correction: Correction, weights: Weights) -> Replaced:
        replaced = correction.put_into(weights)
        # A bias is small, and a weight may not be.
        self._heads.append({name: replaced[name] for name in correction.shifts if correction.carrier is not None})
        return replaced

    def _fitted(self, step: int, is_final: bool, *, is_own: bool) -> Shipped | None:
        now, config = fingerprint(self._model), self._config
        usable = [
            kind
            for kind, fit in self._fits.items()
            if fit.step == step and fit.is_final >= is_final and are_same(fit.fingerprint, now)
        ]
        if not is_final and is_own in self._fits:
            age = step - self._fits[is_own].step
            usable += [is_own] if 0 < age <= min(config.reused_steps, config.reused_share * step) else []
        first, *others = gather_objects(usable)
        if agreed := [kind for kind in first if all(kind in other for other in others)]:
            return self._fits[agreed[0]].shipped
        shipped = self._fit(is_final)
        if shipped is not None:
            self._fits[is_own] = _Fit(shipped, step, is_final, now)
        return shipped


def fingerprint(model: nn.Module) -> Tensor:
    """The norm of this rank's part of each parameter and BatchNorm buffer."""
    Shards(model).release()
    found = (*model.parameters(), *RunningStatistics(model).buffers())
    parts = [own_part(x) for x in found if not nn.parameter.is_lazy(x) and x.is_floating_point()]
    return torch.tensor([float(x.float().norm()) for x in parts])


def are_same(first: Tensor, second: Tensor, rtol: float = 1e-5) -> bool:
    # The model may have moved to a device that rounds otherwise.
    return first.shape == second.shape and first.allclose(second, rtol=rtol, atol=0)


def _differs(saved: object, own: Tensor) -> bool:
    if not isinstance(saved, Tensor) or saved.shape != own.shape or saved.is_sparse:
        return False
    return saved.data_ptr() != own.data_ptr() and not holds(saved, own)


@contextmanager
def _swapped(tensors: Weights, values: Weights) -> Iterator[None]:
    """The tensors get their own memory back afterwards, so optimizers and DDP notice nothing."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, tensors[name], "data", tensors[name].data)
            tensors[name].data = value.detach().to(tensors[name])
        yield
