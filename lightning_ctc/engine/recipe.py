"""What a run trains with. A checkpoint stores this, so it resumes alike when the defaults change."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_ctc.engine.checkpoint import Named, RecipeState
from lightning_ctc.losses.base import AdaptationLoss, chosen_estimator, options_of
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.clusters import ClusterAgreement
from lightning_ctc.losses.entropy import Entropy
from lightning_ctc.losses.mcc import MCC
from lightning_ctc.losses.neighbors import NeighborAgreement
from lightning_ctc.losses.sharpening import Sharpening
from lightning_ctc.priors.base import PriorEstimator, estimator_options
from lightning_ctc.priors.running import ESTIMATORS
from lightning_ctc.tasks.base import Task

#: Every loss that a default recipe has ever named. Old checkpoints rebuild from it, so entries are never removed.
_DEFAULT_LOSSES: dict[str, type[AdaptationLoss]] = {
    loss.__name__: loss for loss in (CIC, ClusterAgreement, Entropy, MCC, NeighborAgreement, Sharpening)
}


@dataclass
class Recipe:
    """The default one starts with no losses, and gets them from the diagnosis."""

    losses: list[AdaptationLoss]
    estimator: PriorEstimator | None
    known_prior: Tensor | None
    reweight: bool
    is_default: bool
    diagnoses: bool
    reestimates: bool

    @classmethod
    def resolve(
        cls,
        losses: Sequence[AdaptationLoss] | None,
        prior: Any,
        reweight: bool | str,
        task: Task,
        saved: RecipeState | None,
    ) -> "Recipe":
        """Fill in what the user left open: from the checkpoint when resuming, and from the defaults otherwise."""
        is_default, is_auto = losses is None, isinstance(prior, str) and prior == "auto"
        if losses is None:
            losses = _rebuild(saved["losses"]) if saved and saved["is_default"] else []
        if is_auto:
            if saved is None:
                chosen = [estimator for estimator in map(chosen_estimator, losses) if estimator is not None]
                prior = copy.deepcopy(chosen[0]) if chosen else "bbse" if task.has_logits else "mmd"
            elif saved["estimator"] is not None and saved["estimator"]["name"] in ESTIMATORS:
                prior = ESTIMATORS[saved["estimator"]["name"]](**saved["estimator"]["options"])
            else:
                prior = saved["known_prior"]
        if reweight == "auto":
            reweight = saved["reweight"] if saved and prior is not None else False
        estimator = (
            ESTIMATORS[prior]() if isinstance(prior, str) else prior if isinstance(prior, PriorEstimator) else None
        )
        known = prior if isinstance(prior, Tensor) else None
        diagnoses = is_default or (is_auto and not losses and task.has_logits)
        diagnoses = diagnoses and (saved is None or saved["diagnoses"])
        reestimates = diagnoses and is_auto and (saved is None or saved["reestimates"])
        recipe = cls(list(losses), estimator, known, bool(reweight), is_default, diagnoses, reestimates)
        wanted = "the defaults" if saved and is_default and not saved["is_default"] else _outline(recipe.describe())
        if saved is not None and wanted != _outline(saved):
            raise ValueError(
                f"The checkpoint was trained with {_outline(saved)}, but this callback has {wanted}. Pass the same"
                " `losses` and `prior` to resume; to change them, load only the weights, with your class's"
                " `load_from_checkpoint`, and fit without `ckpt_path`."
            )
        return recipe

    def describe(self) -> RecipeState:
        estimator: Named | None = None
        if self.estimator is not None:
            names = [name for name, kind in ESTIMATORS.items() if type(self.estimator) is kind]
            estimator = {
                "name": (*names, type(self.estimator).__name__)[0],
                "options": estimator_options(self.estimator),
            }
        return {
            "losses": [
                {"name": type(loss).__name__, "options": copy.deepcopy(options_of(loss))} for loss in self.losses
            ],
            "is_default": self.is_default,
            "estimator": estimator,
            "known_prior": None if self.known_prior is None else self.known_prior.cpu(),
            "reweight": self.reweight,
            "diagnoses": self.diagnoses,
            "reestimates": self.reestimates,
        }


def _rebuild(described: list[Named]) -> list[AdaptationLoss]:
    return [_DEFAULT_LOSSES[loss["name"]](**loss["options"]) for loss in described]


def _outline(described: RecipeState) -> str:
    """The part of a recipe that decides which state it has."""
    estimator = described["estimator"] and described["estimator"]["name"]
    return f"losses [{', '.join(loss['name'] for loss in described['losses'])}] and prior estimator {estimator}"
