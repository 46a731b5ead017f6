"""The callback's arguments, checked."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_ctc._checks import check_choice
from lightning_ctc.capture.normalization import POLICIES
from lightning_ctc.capture.trace import Overrides
from lightning_ctc.engine.labelled import check_labelled
from lightning_ctc.engine.optimizer import OptimizerFactory
from lightning_ctc.functional._labels import as_frequencies, as_prior
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.policy.config import Config
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.running import ESTIMATORS
from lightning_ctc.tasks import ROW_TASKS


@dataclass(frozen=True)
class Trained:
    """What ``adapt_model`` knows of a model that is already trained. The last two are for one without its source.

    Attributes:
        moments_left: How much of BatchNorm's shift no class balance explains; ``None`` if unknown.
    """

    has_source: bool
    source_prior: Tensor | None = None
    moments_left: float | None = None


@dataclass
class Options:
    losses: Sequence[AdaptationLoss] | None
    prior: Sequence[float] | str | PriorEstimator | Tensor | None
    reweight: bool | str
    batch_norm: str
    task: str
    overrides: Overrides
    optimizer: OptimizerFactory | None
    seed: int | None
    labelled_target: DataLoader[Any] | None
    unknown_classes: bool
    source_domain: Callable[[Any], Any] | None = None
    trained: Trained | None = None
    config: Config = field(default_factory=Config)

    @property
    def only_watches(self) -> bool:
        return self.losses is not None and not self.losses

    @property
    def has_source(self) -> bool:
        return self.trained is None or self.trained.has_source

    @property
    def first_batch_norm(self) -> str:
        """The policy until a plan chooses one."""
        if self.batch_norm != "auto":
            return self.batch_norm
        return "source" if not self.losses else "joint" if self.has_source else "target"

    @property
    def stops_without_losses(self) -> bool:
        """A trained model needs no more steps on its source alone."""
        return self.trained is not None and self.labelled_target is None and self.reweight is not True

    def check_targets(self, names: Collection[str]) -> None:
        for option, is_given in (
            ("A known `prior`", isinstance(self.prior, Tensor)),
            ("`reweight=True`", self.reweight is True),
        ):
            if is_given and len(names) > 1:
                raise ValueError(
                    f"{option} suits one class balance, and each of several targets has its own. Leave it out."
                )

    def __post_init__(self) -> None:
        check_choice("reweight", self.reweight, ("auto", True, False))
        check_choice("batch_norm", self.batch_norm, ("auto", *POLICIES))
        check_choice("unknown_classes", self.unknown_classes, (True, False))
        check_choice("task", self.task, ("auto", *ROW_TASKS))
        if isinstance(self.prior, str):
            check_choice("prior", self.prior, ("auto", *ESTIMATORS))
        elif self.prior is not None and not isinstance(self.prior, PriorEstimator):
            self.prior = as_frequencies(self.prior) if self.task == "multilabel" else as_prior(self.prior)
        if self.reweight is True and self.prior is None:
            raise ValueError("`reweight=True` needs a prior, but `prior` is None. Drop one of them.")
        if self.labelled_target is not None:
            check_labelled(self.labelled_target)
        losses = self.losses
        if losses is not None and not (
            isinstance(losses, Sequence | nn.ModuleList) and all(isinstance(loss, AdaptationLoss) for loss in losses)
        ):
            raise TypeError(f"`losses` must be a list of loss instances, such as [CIC(), CDAN()], but got {losses!r}.")
        head, features = self.overrides.head, self.overrides.features
        if head is not None and not isinstance(head, str):
            raise TypeError(f"`head` must be a layer's name, as in `named_modules()`, but got {type(head).__name__}.")
        callables = {"forward": self.overrides.forward, "labels": self.overrides.labels, "optimizer": self.optimizer}
        callables |= {"mask": self.overrides.mask, "source_domain": self.source_domain}
        for name, value in callables.items():
            if value is not None and not callable(value):
                raise TypeError(f"`{name}` must be a callable, but got {value!r}.")
        if isinstance(features, nn.Module) and any(True for _ in features.parameters()):
            raise TypeError("`features` must be a layer's name or a pooling function, but got a layer. Pass its name.")
