"""Finds the final classifier from what the first step ran."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lightning_ctc.callbacks.capture import Record

HEAD_NAMES = ("classifier", "head", "fc", "heads", "score", "classification_head")
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MIXING_NODES = ("Mm", "Addmm", "Bmm", "Baddbmm", "Linear", "Convolution", "Cdist")
_MEND = "Pass `head=` the name of the layer whose input is the features and whose output is the logits."


def candidates(model: nn.Module) -> list[str]:
    """Linear and convolution layers, and any other module that is named like a head and holds no linear layer."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, _LAYERS)
        or (
            name.rpartition(".")[2] in HEAD_NAMES
            and any(True for _ in module.parameters())
            and not any(isinstance(inner, nn.Linear) for inner in module.modules())
        )
    ]
    if not names:
        raise ValueError(f"No head was found: {type(model).__name__} has no linear layer. {_MEND}")
    return names


def check_layer(model: nn.Module, argument: str, name: str) -> None:
    names = [name for name, _ in model.named_modules() if name]
    if name not in names:
        raise ValueError(f"`{argument}={name!r}` names no layer of {type(model).__name__}. Its last are {names[-8:]}.")


def feeding(loss: Tensor, records: Iterable[Record]) -> list[Record]:
    """The records whose output reaches the loss with no further layer in between."""
    seen, pending = set[Any](), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if not node.name().startswith(_MIXING_NODES):
                pending.extend(parent for parent, _ in node.next_functions)
    # A compiled graph is one opaque node, so nothing can be ruled out.
    opaque = any(node.name().startswith("CompiledFunction") for node in seen)
    return [r for r in records if isinstance(r.passed_on, Tensor) and (opaque or _reached(r, seen))]


def choose_head(model: nn.Module, last: list[Record], labels: Tensor) -> str:
    """Pick the head among the layers that feed the loss directly."""
    if not last:
        raise ValueError(f"No head was found: no trainable linear layer leads straight to the loss. {_MEND}")
    flat = {record.name: record for record in last if is_flat(record.output)}
    if not flat:
        raise not_flat_error(last[-1])
    modules: Iterable[Any] = model.modules()
    declared = [module.get_classifier() for module in modules if hasattr(module, "get_classifier")]
    declared = [head[0] if isinstance(head, tuple) else head for head in declared]
    names = list(flat)
    for preferred in (
        lambda name: _could_predict(flat[name].output, labels),
        lambda name: not any(other.startswith(name + ".") for other in flat),
        lambda name: any(model.get_submodule(name) is head for head in declared),
        lambda name: "aux" not in name.lower(),
        lambda name: any(part in HEAD_NAMES for part in name.split(".")[-2:]),
    ):
        names = [name for name in names if preferred(name)] or names
    if len(names) > 1:
        raise ValueError(f"Several layers could be the head: {', '.join(map(repr, names))}. {_MEND}")
    return names[0]


def is_flat(output: Any) -> bool:
    """One vector a row, perhaps with trailing dimensions of size 1."""
    return isinstance(output, Tensor) and output.ndim > 0 and all(size == 1 for size in output.shape[2:])


def not_flat_error(record: Record) -> ValueError:
    got = tuple(record.output.shape) if isinstance(record.output, Tensor) else type(record.output).__name__
    return ValueError(
        f"The head {record.name!r} returns {got}, not (rows, classes) logits. Per-token and per-pixel outputs are"
        " not supported. If a later module pools them, name that module in `head=`."
    )


def _reached(record: Record, nodes: set[Any]) -> bool:
    return record.output.grad_fn is not None and record.output.grad_fn in nodes


def _could_predict(output: Tensor, labels: Tensor) -> bool:
    width = output[0].numel()
    return width == labels.shape[1] if labels.ndim == 2 and labels.shape[1] > 1 else max(width, 2) > labels.max().item()
