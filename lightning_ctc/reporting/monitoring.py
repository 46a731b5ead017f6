"""The diagnosis and the prior of each new period's data, with no training."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.prior import PriorCorrection, fit_prior_correction, read_source, read_target
from lightning_ctc.priors.mlls import MLLS
from lightning_ctc.reporting.plots import priors_over_time


class PriorMonitor:
    """Follows one classifier's target over time. It reads the source once, so the model must stay as it is.

    Args:
        model: A torch module or a scikit-learn classifier, without any correction.
        source: Labelled rows that the model has not trained on, with the training set's class balance: a loader, or
            ``(X, y)`` for scikit-learn.
        forward: ``forward(model, batch)`` returns a module's logits, and ``labels(batch)`` the labels, where needed.
        class_names: For the plot.

    Attributes:
        history: Each period's :class:`PriorCorrection`, by its name.

    Example:
        >>> logits, labels = 9 * torch.eye(2).repeat(100, 1), torch.arange(200) % 2
        >>> monitor = PriorMonitor(nn.Identity(), [(logits, labels)])
        >>> monitor.check([logits[[0, 0, 0, 1] * 50]], "May").target_prior.round(decimals=2)
        tensor([0.7500, 0.2500])
    """

    def __init__(
        self,
        model: Any,
        source: Any,
        *,
        forward: Callable[[nn.Module, Any], Tensor] | None = None,
        labels: Callable[[Any], Tensor] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self._model, self._forward = model, forward
        self.history: dict[str, PriorCorrection] = {}
        if isinstance(model, nn.Module):
            self._source = read_source(model, source, forward, labels)
        elif hasattr(model, "predict_proba"):
            matches = np.asarray(source[1]).reshape(-1, 1) == model.classes_
            if not matches.any(1).all():
                raise ValueError(f"The source has labels that are not among the model's classes, {model.classes_}.")
            self._source = Outputs.from_logits(self._probabilities(source[0]), torch.tensor(matches.argmax(1)))
        else:
            raise TypeError(f"`model` must be an nn.Module or have `predict_proba`, but got {type(model).__name__}.")
        classes = self._source.logits.shape[1]
        names: Any = getattr(model, "classes_", range(classes)) if class_names is None else class_names
        self._names = [str(name) for name in names]
        if len(self._names) != classes:
            raise ValueError(f"`class_names` must name all {classes} classes, but has {len(self._names)} names.")

    def check(self, target: Any, name: str | None = None) -> PriorCorrection:
        """The period's ``diagnosis``, ``target_prior`` and ``interval``, and the correction of the original model.

        Args:
            target: A loader, or the rows for scikit-learn.
            name: By default the period's number. An earlier period of that name is replaced.
        """
        if isinstance(self._model, nn.Module):
            outputs = read_target(self._model, target, self._forward)
        else:
            outputs = Outputs.from_logits(self._probabilities(target))
        found = fit_prior_correction(self._source, outputs, MLLS())
        self.history[str(len(self.history) + 1 if name is None else name)] = found
        return found

    def plot(self) -> Any:
        """A matplotlib figure of the priors and the shift over the periods. This needs the ``plot`` extra."""
        if not self.history:
            raise RuntimeError("There is nothing to plot yet. Call `check` with a period's data first.")
        return priors_over_time(self._names, self.history)

    def _probabilities(self, rows: Any) -> Tensor:
        return torch.tensor(np.array(self._model.predict_proba(rows), dtype=float))
