"""What one pass through the step called: its layers and its loss functions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ctc.capture.criteria import CRITERIA, Criterion, check_indices, labels_of
from lightning_ctc.capture.mode import PausableMode
from lightning_ctc.functional._labels import IGNORED

#: The name of a head that is no module, such as ``features @ weight.T``.
FUNCTION = "(a function)"
#: The functions that can be such a head, with the place of the features among their arguments.
_PRODUCTS: dict[Any, int] = {torch.addmm: 1, torch.einsum: 1}
_PRODUCTS |= dict.fromkeys((F.linear, torch.matmul, Tensor.matmul, torch.mm, Tensor.mm, torch.cdist), 0)

#: A module, and how often the pass had called it before.
CallKey = tuple[nn.Module, int]


class Stop(BaseException):
    """Ends a target pass. A step's own ``except Exception`` does not catch it."""


class LayerCall(NamedTuple):
    """``passed_on`` is the copy of ``output`` that the step received, and may change in place.

    Attributes:
        rows: In a batch of both domains, this domain's rows and the number of all rows.
    """

    name: str
    input: Any
    output: Any
    passed_on: Any
    inside: tuple[nn.Module, ...] = ()
    rows: tuple[slice, int] | None = None


@dataclass(eq=False)
class LossCall:
    """``passed_on`` is what the function got in place of ``prediction``; ``given`` its labels, as they came."""

    criterion: Criterion
    prediction: Tensor
    passed_on: Tensor
    given: Tensor
    labels: Tensor
    layers_before: int
    inside: tuple[nn.Module, ...]
    ignored: int
    output: Any = None


@dataclass
class Until:
    """Where a pass stops: at that many loss calls, at that many calls of a layer, on entering a module, or at
    the backward pass of a loss that some layer leads to."""

    losses: int | None = None
    layer: tuple[str, int] | None = None
    module: CallKey | None = None
    backward: str | None = None
    #: What that module was about to be given.
    arguments: Any = field(default=None, init=False)


class Recording(PausableMode):
    """Sees loss functions, and products if asked to. The hooks in ``hooks.py`` add the layers.

    Args:
        products: Record the functions that could be a head.
        tracing: Check labels before the loss function gets them.
        weighs_rows: Give each loss function an alias of its logits, on which to weight its gradient alone.
    """

    def __init__(
        self, until: Until | None = None, *, products: bool = False, tracing: bool = False, weighs_rows: bool = False
    ) -> None:
        super().__init__()
        self.until, self.products = until or Until(), products
        self.layers: list[LayerCall] = []
        self.losses: list[LossCall] = []
        #: What the step returned, or the loss at whose backward pass it was stopped.
        self.result: Any = None
        self.calls: dict[nn.Module, int] = defaultdict(int)
        #: The hooked modules that are running, outermost first.
        self.inside: tuple[nn.Module, ...] = ()
        self.tracing, self.weighs_rows = tracing, weighs_rows

    def of_layer(self, name: str) -> list[LayerCall]:
        return [call for call in self.layers if call.name == name]

    def after(self, call: LayerCall) -> list[LayerCall]:
        """The calls that ended later, such as those of the modules around it."""
        return self.layers[next(index for index, other in enumerate(self.layers) if other is call) + 1 :]

    def tensors(self) -> list[Any]:
        """Whatever a domain may be read from."""
        return [x for call in self.layers for x in (call.input, call.output)] + [x.prediction for x in self.losses]

    def stop_if_done(self) -> None:
        if self.until.layer is not None and len(self.of_layer(self.until.layer[0])) >= self.until.layer[1]:
            raise Stop

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CRITERIA:
            return self._record_loss(func, args, kwargs)
        if self.products and func in _PRODUCTS and len(args) > _PRODUCTS[func]:
            return self._record_product(func, args, kwargs)
        return func(*args, **kwargs)

    # Outside any compiled graph, so that the logits and the loss are tensors that can be told apart and hooked.
    @torch.compiler.disable
    def _record_loss(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.stop_if_done()
        criterion, (prediction, given, *others) = CRITERIA[func], args
        if not isinstance(prediction, Tensor) or not isinstance(given, Tensor):
            return func(*args, **kwargs)
        is_swapped = criterion.as_logits is None and given.requires_grad and not prediction.requires_grad
        prediction, given = (given, prediction) if is_swapped else (prediction, given)
        passed_on = prediction.view_as(prediction) if self.weighs_rows else prediction
        labels = labels_of(given, kwargs)
        call = LossCall(
            criterion,
            prediction,
            passed_on,
            given,
            labels,
            len(self.layers),
            self.inside,
            kwargs.get("ignore_index", IGNORED),
        )
        self.losses.append(call)
        if len(self.losses) == self.until.losses:
            raise Stop
        if self.tracing and criterion.takes_indices and not labels.is_cpu:
            check_indices(prediction, labels.cpu())
        try:
            call.output = func(*((given, passed_on) if is_swapped else (passed_on, given)), *others, **kwargs)
        except (IndexError, RuntimeError):
            if criterion.takes_indices and labels.is_cpu:
                check_indices(prediction, labels)
            raise
        return call.output.clone()

    @torch.compiler.disable
    def _record_product(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        output = func(*args, **kwargs)
        self.layers.append(LayerCall(FUNCTION, args[_PRODUCTS[func]], output, output.clone(), self.inside))
        self.stop_if_done()
        return self.layers[-1].passed_on
