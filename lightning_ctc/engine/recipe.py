"""The losses and the prior that a run trains with, from the user's options and any checkpoint."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_ctc.engine.checkpoint import Named, RecipeState
from lightning_ctc.losses.base import AdaptationLoss, chosen_estimator, options_of
from lightning_ctc.priors.base import PriorEstimator, estimator_options
from lightning_ctc.priors.running import ESTIMATORS
from lightning_ctc.tasks.base import Task


@dataclass
class Recipe:
    """The default one starts with no losses, and gets them from the plan. ``RecipeState`` describes the fields."""

    losses: list[AdaptationLoss]
    is_default: bool
    estimator: PriorEstimator | None
    is_named: bool
    known_prior: Tensor | None
    reweight: bool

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
        is_auto = isinstance(prior, str) and prior == "auto"
        is_named = saved["is_named"] if is_auto and saved else not is_auto
        if is_auto and saved is None:
            chosen = [estimator for estimator in map(chosen_estimator, losses or ()) if estimator is not None]
            prior = copy.deepcopy(chosen[0]) if chosen else "bbse" if task.has_logits else "mmd"
        elif is_auto and saved is not None:
            named = saved["estimator"]
            is_ours = named is not None and named["name"] in ESTIMATORS
            prior = ESTIMATORS[named["name"]](**named["options"]) if named and is_ours else saved["known_prior"]
        if reweight == "auto":
            reweight = saved["reweight"] if saved and prior is not None else False
        prior = ESTIMATORS[prior]() if isinstance(prior, str) else prior
        estimator = prior if isinstance(prior, PriorEstimator) else None
        known = prior if isinstance(prior, Tensor) else None
        recipe = cls(list(losses or ()), losses is None, estimator, is_named, known, bool(reweight))
        if saved is not None and (wanted := _outline(recipe.describe())) != _outline(saved):
            raise ValueError(
                f"The checkpoint was trained with {_outline(saved)}, but this callback has {wanted}. Pass the same"
                " `losses` and `prior` to resume; to change them, load only the weights, with your class's"
                " `load_from_checkpoint`, and fit without `ckpt_path`."
            )
        return recipe

    @property
    def prior_kind(self) -> str:
        return "known" if self.known_prior is not None else "none" if self.estimator is None else "estimated"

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
            "is_named": self.is_named,
            "known_prior": None if self.known_prior is None else self.known_prior.cpu(),
            "reweight": self.reweight,
        }


def _outline(described: RecipeState) -> str:
    """The part of a recipe that decides which state it has."""
    names = ", ".join(loss["name"] for loss in described["losses"])
    losses = "the default losses" if described["is_default"] else f"losses [{names}]"
    return f"{losses} and prior estimator {described['estimator'] and described['estimator']['name']}"
