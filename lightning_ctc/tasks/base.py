"""What every task provides."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._label_shift import prior_offsets
from lightning_ctc.functional._labels import as_class_logits, check_label_shape, check_label_values
from lightning_ctc.functional._tensors import is_free_to_read


class Seen(NamedTuple):
    """One domain's batch as the step made it: rows, or grids with their channels second.

    Attributes:
        features: ``(rows, features)``, or ``(samples, features, *grid)``.
        logits: ``(rows, classes)``, or ``(samples, classes, *grid)``. Each grid may have a resolution of its own.
        labels: On a grid, ``(samples, 1 or classes, *grid)``.
        mask: Booleans, from the loader: one a row, or ``(samples, *grid)``.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor | None = None
    mask: Tensor | None = None

    def detached(self) -> "Seen":
        return self._replace(features=self.features.detach(), logits=self.logits.detach())


class Draw(NamedTuple):
    """How many positions to take from each sample of a grid, by which seed, and whether rare classes get more."""

    each: int
    seed: int
    by_class: bool = True


class FirstBatch(NamedTuple):
    """What the first global batch shows.

    Attributes:
        width: The number of logits in a row.
        labels: ``(rows, -1)`` floats.
        grid: The number of dimensions over which a sample has positions.
        has_sigmoid: Whether the step's loss treats each logit by itself.
    """

    width: int
    labels: Tensor
    grid: int
    has_sigmoid: bool


@dataclass
class Task:
    """Turns what the tap read into rows that losses and priors understand. The base is one class a row.

    Attributes:
        multilabel: Whether a row may have any number of the classes, so that each has a frequency of its own.
    """

    num_classes: int
    multilabel: bool = field(default=False, kw_only=True)

    kind: ClassVar[str]
    #: Whether the head's outputs are logits of the classes that the prior is over.
    has_logits: ClassVar[bool] = True
    #: Whether a sample gives many rows.
    has_positions: ClassVar[bool] = False
    #: Whether the default recipe corrects the predicted classes to the prior, and not the mean probabilities.
    matches_counts: ClassVar[bool] = False

    @classmethod
    def is_evident(cls, batch: FirstBatch) -> bool:
        """Whether the first batch can only be this task."""
        raise NotImplementedError

    @classmethod
    def from_first_batch(cls, batch: FirstBatch) -> "Task":
        raise NotImplementedError

    @property
    def has_one_class(self) -> bool:
        return self.has_logits and not self.multilabel and not self.has_positions

    @property
    def is_softmax(self) -> bool:
        """Whether adding one number to all of a row's logits changes nothing."""
        return self.has_logits and not self.multilabel

    @property
    def width(self) -> int:
        """The columns of :meth:`columns`."""
        return self.num_classes

    def columns(self, seen: Seen, draw: Draw) -> Tensor:
        """What the correction moves, for the rows of :meth:`rows`: one logit a class, or a regression's outputs."""
        logits = self.rows(seen, draw)[0].logits
        assert logits is not None
        return as_class_logits(logits)

    def values(self, seen: Seen) -> tuple[Tensor | None, Tensor | None]:
        """The outputs and the labels that a loss is shown, where those are not the logits and the classes."""
        return None, None

    def encode(self, labels: Tensor) -> Tensor:
        """Class indices or probabilities. On an accelerator their values are checked later."""
        labels = check_label_shape(labels, len(labels), self.num_classes)
        if is_free_to_read(labels):
            check_label_values(labels, self.num_classes)
        return labels

    def rows(self, seen: Seen, draw: Draw) -> tuple[Domain, Tensor | None]:
        """The rows and, where some were likelier to be drawn than others, weights that undo that."""
        features, logits, labels, mask = seen
        if mask is not None:
            kept = mask.nonzero()[:, 0].to(logits.device)
            features, logits, labels = features[kept], logits[kept], None if labels is None else labels[kept]
        labels = None if labels is None else self.encode(labels)
        return Domain(features, logits if self.has_logits else None, labels), None

    def bayes_offsets(self, source_prior: Tensor, target_prior: Tensor) -> Tensor:
        """What moves the logits from one prior to the other."""
        if self.multilabel:
            return target_prior.logit(1e-6) - source_prior.logit(1e-6)
        return prior_offsets(target_prior, source_prior)

    def adjusted(self, logits: Tensor, offsets: Tensor) -> Tensor:
        """A user's model's logits, with one offset added to each class."""
        axis = self.class_axis(logits)
        rows = logits.movedim(axis, -1)
        if self.num_classes == 2 and not self.multilabel and (rows.ndim == 1 or rows.shape[-1] == 1):
            offsets = offsets.diff()
        elif rows.shape[-1] != self.num_classes:
            raise ValueError(f"The prior has {self.num_classes} classes, but there are {rows.shape[-1]} logits a row.")
        return (rows + offsets.to(rows)).movedim(-1, axis)

    def class_axis(self, logits: Tensor) -> int:
        """Of the logits that a user's model gives."""
        return -1

    def pictures(self, inputs: Tensor, seen: Seen) -> list[tuple[Tensor, Tensor]]:
        """Small pictures of a few samples, each with its predicted classes, for the report."""
        return []

    def state(self) -> dict[str, Any]:
        """``kind`` and the constructor's arguments."""
        return {"kind": self.kind, **vars(self)}

    @classmethod
    def _misfit(cls, width: int) -> ValueError:
        return ValueError(f"task={cls.kind!r} does not fit a head with {width} outputs. Change `task` or `head`.")
