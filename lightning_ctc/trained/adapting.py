"""Adapts a model that is already trained, with no Trainer or LightningModule of the user's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_ctc._checks import check_count, check_non_negative
from lightning_ctc.callbacks.adapted import AdaptedModel
from lightning_ctc.capture.head import check_layer
from lightning_ctc.data.lookahead import with_lookahead
from lightning_ctc.data.sample import sample_batches
from lightning_ctc.data.stream import as_loader
from lightning_ctc.engine.finished import without_trainer
from lightning_ctc.engine.options import Trained
from lightning_ctc.functional._labels import as_frequencies, as_prior
from lightning_ctc.trained import source_free
from lightning_ctc.trained.callback import TrainedAdaptation
from lightning_ctc.trained.module import Trainee, default_rate, run, shuffled
from lightning_ctc.trained.probe import ROWS, probe
from lightning_ctc.trained.steps import Steps


def adapt_model(
    model: nn.Module,
    target: DataLoader[Any] | Dataset[Any],
    *,
    source: DataLoader[Any] | Dataset[Any] | None = None,
    steps: int = 400,
    learning_rate: float | None = None,
    source_prior: Sequence[float] | Tensor | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    labels: Callable[[Any], Tensor] | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    batch_size: int | None = None,
    progress_bar: bool = True,
    trainer: Mapping[str, Any] | None = None,
    **options: Any,
) -> AdaptedModel:
    """Adapt a copy of a trained model to unlabelled target data, on the model's device. ``model`` is untouched.

    It fine-tunes by the callback's recipe, and holds the head still if any other layer can move. A model that is frozen
    or in eval mode as a whole is trained all the same; if only some parts are, they stay so.

    Without ``source``, the inputs differ if no mixture of the predicted classes explains the first BatchNorm layer's
    running moments. Two classes, and classes that overlap, then get only the limited correction. ``MMD``, ``CIC``,
    ``CTC``, ``DANN``, ``CDAN``, a named estimator, ``reweight``, ``unknown_classes`` and regression need the source.

    Args:
        model: ``model(inputs)`` gives logits, or a mapping with ``logits`` or ``out``.
        target: A DataLoader, or a Dataset with ``batch_size``. Labels in its batches are never used.
        source: The labelled rows that the model was trained on. Without them, it goes by its head and BatchNorm's
            statistics, which gains less and harms more often.
        steps: Optimizer steps. There are none if the diagnosis finds that only the head needs correcting.
        learning_rate: Adam's highest. By default it follows the size of the weights and the number of layers.
        source_prior: Without ``source``: the class shares that the model was trained on. By default they are even.
        forward: ``forward(model, batch)`` returns the logits, for a model that is called in another way.
        labels: ``labels(batch)`` returns a labelled batch's labels, if they are not in a usual place.
        loss: ``loss(logits, labels)`` on labelled rows. By default it is the task's cross-entropy.
        trainer: Arguments of Lightning's Trainer, such as ``precision`` or ``logger``.
        options: Those of :class:`DomainAdaptation`.

    Example:
        >>> rows, labels = torch.eye(3).repeat(200, 1), torch.arange(600) % 3
        >>> model = torch.nn.Linear(3, 3)
        >>> _ = model.weight.data.copy_(9 * torch.eye(3))
        >>> source, target = torch.utils.data.TensorDataset(rows, labels), DataLoader(rows[labels > 0], 100)
        >>> result = adapt_model(model, target, source=source, progress_bar=False)
        >>> result.diagnosis.shift, result.target_prior.round(decimals=1)
        ('balance', tensor([0.0000, 0.5000, 0.5000]))
    """
    _check(model, steps, learning_rate, source, source_prior, options)
    if isinstance(target, Mapping):
        raise TypeError(
            "`adapt_model` takes one target. Call it once for each, or pass them all to `DomainAdaptation`."
        )
    target = with_lookahead(as_loader(target, None if isinstance(target, DataLoader) else batch_size))
    calls = Steps(options.get("task", "auto"), forward, labels, loss)
    with torch.inference_mode(False), torch.enable_grad():
        adapted = _trainable_copy(model)
        found = probe(adapted, calls, sample_batches(target, ROWS, 0, 0, 1, is_shared=True))
        if (squashed := calls.for_outputs(found.logits)) is not calls:
            calls, found = squashed, probe(adapted, squashed, sample_batches(target, ROWS, 0, 0, 1, is_shared=True))
        for layer in found.steady_norms if options.get("batch_norm", "auto") == "auto" else ():
            layer.eval()
        loss_of: Callable[[nn.Module, Any], Tensor] = calls.on_labelled
        if source is not None:
            trained = Trained(has_source=True)
            loader = source if isinstance(source, DataLoader) else DataLoader(source, batch_size or target.batch_size)
            batches = shuffled(loader, options.get("seed"))
        else:
            trained = Trained(False, _checked_prior(source_prior, found.logits, calls), found.moments_left)
            stand_in = source_free.StandIn(found.batch, len(found.logits), calls)
            batches, loss_of = stand_in.loader(steps), stand_in.loss
            options = source_free.with_defaults(options, found, calls)
        names = {key: f"model.{options[key]}" for key in ("head", "features") if isinstance(options.get(key), str)}
        callback = TrainedAdaptation(target, trained, **options | names)
        rate = default_rate(adapted, has_source=source is not None) if learning_rate is None else learning_rate
        run(Trainee(adapted, loss_of, rate, steps), batches, callback, progress_bar, trainer or {})
    _leave_as(model, adapted)
    return AdaptedModel(adapted, callback, nn.ModuleDict({"model": adapted}))


def _check(model: Any, steps: int, rate: float | None, source: Any, source_prior: Any, options: dict[str, Any]) -> None:
    if not isinstance(model, nn.Module) or not any(x.ndim > 1 for x in model.parameters()):
        raise TypeError(f"`model` must be an nn.Module with weights, but got {type(model).__name__}.")
    check_count(steps=steps)
    check_non_negative(learning_rate=rate or 0)
    for argument in ("head", "features"):
        if isinstance(options.get(argument), str):
            check_layer(model, argument, options[argument])
    if source is None:
        source_free.check_options(options)
    elif source_prior is not None:
        raise ValueError("`source_prior` is for a model without its source, whose labels show it. Drop one.")


def _checked_prior(prior: Sequence[float] | Tensor | None, logits: Tensor, calls: Steps) -> Tensor | None:
    if prior is None:
        return None
    width = logits.shape[-1 if logits.ndim == 3 else 1] if logits.ndim > 1 else 1
    return (as_frequencies if calls.task == "multilabel" else as_prior)(prior, max(2, width)).cpu()


def _trainable_copy(model: nn.Module) -> nn.Module:
    """A model that is frozen or in eval mode as a whole was readied for use. One that is so in part was meant to be."""
    adapted = without_trainer(model)
    if not any(module.training for module in adapted.modules()):
        adapted.train()
    if not any(x.requires_grad for x in adapted.parameters()):
        for parameter in adapted.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    return adapted


def _leave_as(model: nn.Module, adapted: nn.Module) -> None:
    for own, other in zip(adapted.modules(), model.modules(), strict=True):
        own.training = other.training
    for weight, original in zip(adapted.parameters(), model.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad).grad = None
    adapted.to(next(model.parameters()).device)
