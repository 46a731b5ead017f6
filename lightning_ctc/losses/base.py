"""The base class of the adaptation losses."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_ctc._checks import check_count, check_non_negative
from lightning_ctc._domains import detached, standardize, with_checked_labels
from lightning_ctc._module import FullPrecisionModule
from lightning_ctc.distributed import gather_domains
from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import as_prior
from lightning_ctc.functional._prior import count_classes
from lightning_ctc.functional._tensors import is_free_to_read, no_autocast
from lightning_ctc.losses.context import Context, ramp_after
from lightning_ctc.losses.faults import non_finite_error
from lightning_ctc.losses.objective import Objective, Part
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.running import MOST_CLASSES, RunningPrior, as_estimator


class AdaptationLoss(FullPrecisionModule):
    """A loss on a source batch and a target batch. A subclass overrides :meth:`compute`.

    The loss is ``weight`` times the sum of its terms. Most of the library's losses also ramp up as training goes on:

        ramp = 2 / (1 + exp(-10 t)) - 1, where t = max(0, progress - delay) / (1 - delay)

    A loss that is called with neither ``progress`` nor ``ramp_steps`` runs at full strength.
    Under DDP, ``compute`` gets the global batch, so every rank must call the loss the same number of times.

    Args:
        weight: Multiplies the sum of the terms.
        ramp_steps: Ramp up over this many training calls, in place of the run's progress. A ``progress`` that you pass
            comes first.
        num_features: The features' width. With ``num_classes``, parameters are built at once.
        num_classes: The number of classes; 2 for a one-logit head.
        estimator: The name or instance of an estimator that supplies this loss's prior. In the callback, the class's
            default stands for the callback's ``prior``.

    Attributes:
        terms: The last call's detached parts, before ``weight`` and the ramp, ready for ``self.log_dict``.

    Example:
        >>> class MeanGap(AdaptationLoss):
        ...     def compute(self, source, target, context):
        ...         return {"gap": (source.features.mean(0) - target.features.mean(0)).square().sum()}
        >>> MeanGap(weight=0.5)(Domain(torch.zeros(4, 3)), Domain(torch.ones(2, 3)))
        tensor(1.5000)
    """

    #: Whether the ramp multiplies the whole loss.
    _ramps: bool = False
    #: The share of the run that passes before that ramp begins.
    delay: float | None = 0.0
    _needs_logits: bool = False
    _needs_labels: ClassVar[bool] = False

    calls: Tensor
    sizes: Tensor

    def __init__(
        self,
        *,
        weight: float = 1.0,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
        estimator: str | PriorEstimator | None = None,
    ) -> None:
        super().__init__()
        check_non_negative(weight=weight)
        check_count(ramp_steps=ramp_steps, num_features=num_features, num_classes=num_classes)
        self.weight, self.ramp_steps = weight, ramp_steps
        self.num_features, self.num_classes = num_features, None if num_classes is None else max(2, num_classes)
        self.terms: dict[str, Tensor] = {}
        self.running: RunningPrior | None = None
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("sizes", torch.zeros(2, dtype=torch.long))
        # In a tuple, so that it is registered as a submodule only once, by `running`.
        self._estimator = (None if estimator is None else as_estimator(estimator, "estimator"),)
        self._estimator_is_chosen = estimator is not None and not self._is_default_estimator(estimator)
        self._readings: dict[str, Tensor] = {}
        self._built = False
        self._last_batch: tuple[Domain, Domain] | None = None

    def compute(self, source: Domain, target: Domain, context: Context) -> Mapping[str, Tensor]:
        """Return named scalars, whose sum times ``weight`` is the loss. Inputs are in full precision."""
        raise NotImplementedError(f"{type(self).__name__} must override `compute(source, target, context)`.")

    def forward(
        self,
        source: Domain,
        target: Domain,
        *,
        prior: Tensor | Sequence[float] | None = None,
        progress: float | Tensor | None = None,
        head: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the loss, a scalar.

        Args:
            source: The labelled batch.
            target: The unlabelled batch.
            prior: The target's class shares, if known.
            progress: How much of the run is done, from 0 to 1.
            head: The classifier that reads the features. CTC, and a projection, train it on what they align.
        """
        if progress is not None and not isinstance(progress, Tensor) and not 0 <= progress <= 1:
            raise ValueError(f"`progress` is the share of the run that is done, from 0 to 1, but got {progress}.")
        source, target = standardize(source, target)
        with no_autocast(source.features.device):
            if not self._built:
                self._size_from(source, prior)
            known = None if prior is None else as_prior(prior, self.num_classes).to(source.features)
            if known is not None and source.labels is None:
                raise ValueError("`prior` reweights the source by class, so pass `Domain(features, logits, labels)`.")
            self._check_sizes(source.features.shape[1], self.num_classes)
            if self.num_classes is not None:
                source = with_checked_labels(source, self.num_classes)
            source, target, shard = gather_domains(source, target)
            objective = Objective([as_part(self, own_prior=True, own_ramp=progress is None)], self.running, known, head)
            total, terms = objective.evaluate(source, target, shard, progress, training=self.training)[:2]
        assert total is not None
        if is_free_to_read(total) and not total.isfinite():
            raise non_finite_error([name for name, term in terms.items() if not term.isfinite()])
        if self.training:
            self._last_batch = detached(source), detached(target)
        return total

    @property
    def source_prior(self) -> Tensor | None:
        """The class shares of the source rows that this loss has counted by itself, on the CPU."""
        return None if self.running is None else self.running.source_prior.cpu()

    @property
    def target_prior(self) -> Tensor | None:
        """This loss's own running estimate, on the CPU; ``None`` without an estimator."""
        return None if self.running is None or self.running.estimator is None else self.running.solve()[0].cpu()

    def _build(self, num_features: int, num_classes: int) -> None:
        """Create whatever depends on the sizes."""

    def _has_parameters(self) -> bool:
        return False

    def _as_compared(self, source: Domain, target: Domain, classes: Tensor) -> tuple[Domain, Domain]:
        """The rows that the loss compares, which its estimator should compare too."""
        return source, target

    def _is_default_estimator(self, estimator: str | PriorEstimator) -> bool:
        return False

    def _build_if_sized(self) -> None:
        if self.num_features is not None and self.num_classes is not None:
            self._size(self.num_features, self.num_classes, self.calls.device, torch.float32)

    def _size(self, num_features: int, num_classes: int, device: torch.device, dtype: torch.dtype) -> None:
        self._check_sizes(num_features, num_classes)
        if not self._built:
            self.num_features, self.num_classes, self._built = num_features, num_classes, True
            with torch.inference_mode(False):
                self.sizes = torch.tensor([num_features, num_classes])
                # An estimator that nobody asked for must not keep a loss from more classes than it can handle.
                is_wanted = self._estimator_is_chosen or num_classes <= MOST_CLASSES
                self.running = RunningPrior(num_classes, self._estimator[0] if is_wanted else None)
                self._build(num_features, num_classes)
                self.to(device, dtype)

    def _size_from(self, source: Domain, prior: Tensor | Sequence[float] | None) -> None:
        if self._has_parameters():
            raise ValueError(
                f"Outside the callback, {type(self).__name__} needs `num_features=` and `num_classes=`, so that its"
                " parameters exist before your optimizer and DDP look for them."
            )
        num_classes = self.num_classes
        if num_classes is None and source.logits is not None:
            num_classes = source.logits.shape[1]
        elif num_classes is None and prior is not None:
            num_classes = len(prior)
        elif num_classes is None and source.labels is not None and self._needs_labels:
            labels = gather_domains(Domain(source.features.detach(), None, source.labels), Domain(source.features[:0]))
            num_classes = count_classes(labels[0].labels)  # type: ignore[arg-type]
        if num_classes is not None:
            self._size(source.features.shape[1], num_classes, source.features.device, source.features.dtype)

    def _check_sizes(self, num_features: int, num_classes: int | None) -> None:
        for name, expected, got in (
            ("num_features", self.num_features, num_features),
            ("num_classes", self.num_classes, num_classes),
        ):
            if expected is not None and expected != got:
                raise ValueError(f"{type(self).__name__} has {name}={expected}, but the model gives {got}.")

    def _evaluate(self, source: Domain, target: Domain, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss on checked, gathered batches, and its terms."""
        name = type(self).__name__
        if self._needs_logits and (target.logits is None or context.regression):
            raise ValueError(f"{name} needs class logits: pass `Domain(features, logits)`. It cannot do regression.")
        if self._needs_labels and source.labels is None:
            raise ValueError(f"{name} needs the source's labels: pass `Domain(features, logits, labels)`.")
        total, terms = self._summed(source, target, context)
        self._put(terms=terms)
        if self.training:
            # State is replaced, never changed in place: a compiled backward pass may read the old tensor again.
            self._put(calls=self.calls + 1)
        if not self._ramps:
            return total if self.weight == 1 else total * self.weight, self.terms
        return total * self.weight * ramp_after(self.delay, context), self.terms

    def _summed(self, source: Domain, target: Domain, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum of the terms, and each of them detached."""
        self._readings = {}
        terms = self.compute(source, target, context)
        if not isinstance(terms, Mapping) or not terms or not all(_is_scalar(term) for term in terms.values()):
            raise TypeError(
                f"`{type(self).__name__}.compute` must return a dict of scalar tensors, but returned {terms!r}."
            )
        first, *others = terms.values()
        return sum(others, first), {key: term.detach() for key, term in {**terms, **self._readings}.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        sizes = state_dict.get(prefix + "sizes")
        if sizes is not None and sizes.all():
            if not self._built and self._has_parameters():
                warnings.warn(
                    f"Loading this state creates the parameters of {type(self).__name__}, so an optimizer that already"
                    " exists will never train them. Pass `num_features=` and `num_classes=`, which creates them at"
                    " once.",
                    stacklevel=2,
                )
            self._size(*sizes.tolist(), self.calls.device, state_dict[prefix + "running.estimate"].dtype)  # type: ignore[call-arg]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


# What the rest of the package needs of a loss. As methods, these would be public for ever.


def as_part(loss: AdaptationLoss, *, own_prior: bool, own_ramp: bool) -> Part:
    progress = (loss.calls / loss.ramp_steps).clamp_max(1) if own_ramp and loss.ramp_steps is not None else None
    return Part(loss._evaluate, loss._as_compared, loss.running if own_prior else None, progress)


def set_sizes(loss: AdaptationLoss, num_features: int, num_classes: int, like: Tensor) -> None:
    loss._size(num_features, num_classes, like.device, like.dtype)


def chosen_estimator(loss: AdaptationLoss) -> PriorEstimator | None:
    """The loss's estimator, if the user asked for it."""
    return loss._estimator[0] if loss._estimator_is_chosen else None


def take_last_batch(loss: AdaptationLoss) -> tuple[Domain, Domain] | None:
    batch, loss._last_batch = loss._last_batch, None
    return batch


def options_of(loss: AdaptationLoss) -> dict[str, Any]:
    """The constructor's plain arguments."""
    values = {name: vars(loss).get(name, loss) for name in inspect.signature(type(loss)).parameters}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str | list | None)}


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0
