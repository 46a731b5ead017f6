"""Finds the final classifier among the layers that the first step ran."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd

HEAD_NAMES = ("classifier", "head", "fc", "heads", "score", "classification_head")
PASS_HEAD = "Pass `head=` the name of the layer whose input is the features and whose output is the logits."
_LAYERS = (nn.Linear, _ConvNd)


def candidates(model: nn.Module) -> list[str]:
    """Linear and convolution layers, PEFT's wrappers of one, and any module named like a head that holds none."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, _LAYERS)
        or isinstance(dict(module.named_children()).get("base_layer"), _LAYERS)
        or (
            name.rpartition(".")[2] in HEAD_NAMES
            and any(True for _ in module.parameters())
            and not any(isinstance(inner, nn.Linear) for inner in module.modules())
        )
    ]


def around_convolutions(model: nn.Module) -> list[str]:
    """The modules that hold one, which may give a segmentation's logits. The model's own name is empty."""
    inner = [name.split(".") for name, module in model.named_modules() if isinstance(module, _ConvNd)]
    return list(dict.fromkeys(".".join(parts[:depth]) for parts in inner for depth in range(len(parts))))


def check_layer(model: nn.Module, argument: str, name: str) -> None:
    names = [name for name, _ in model.named_modules() if name]
    if name not in names:
        raise ValueError(f"`{argument}={name!r}` names no layer of {type(model).__name__}. Its last are {names[-8:]}.")


def choose_head(model: nn.Module, names: list[str], tie_breakers: Iterable[Callable[[str], bool]]) -> str:
    """Pick among layers that could all be the head: by how the model names them, then by ``tie_breakers``."""
    modules: dict[str, Any] = dict(model.named_modules())
    declared = [module.get_classifier() for module in modules.values() if hasattr(module, "get_classifier")]
    declared = [head[0] if isinstance(head, tuple) else head for head in declared]
    names = [name for name in names if not any(name.startswith(other + ".") for other in names)]
    for preferred in (
        lambda name: any(modules.get(name) is head for head in declared),
        lambda name: "aux" not in name.lower(),
        lambda name: any(part in HEAD_NAMES for part in name.split(".")[-2:]),
        *tie_breakers,
    ):
        names = [name for name in names if preferred(name)] or names
    if len(names) > 1:
        raise ValueError(f"Several layers could be the head: {', '.join(map(repr, names))}. {PASS_HEAD}")
    return names[0]
