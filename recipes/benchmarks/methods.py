"""The ways to set up the callback that the fine-tuning and wide benchmarks compare."""

import math
from collections.abc import Callable
from typing import Any

from suite import Scores, Trial
from torch.utils.data import Dataset

from lightning_ctc import CDAN, CIC, CTC, MCC, MMD, DomainAdaptation
from lightning_ctc.policy.config import Config

OPTIONS: dict[str, Callable[[], dict[str, Any]]] = {
    "cic": lambda: {"losses": [CIC()]},
    "ctc": lambda: {"losses": [CTC()]},
    "cic_paper": lambda: {"losses": [CIC(joint=False)]},
    "ctc_paper": lambda: {"losses": [CTC(joint=False)]},
    "ctc_no_scale": lambda: {"losses": [CTC(scale_penalty=1e4)]},
    "ctc_32": lambda: {"losses": [CTC(components=32)]},
    "ctc_cdan": lambda: {"losses": [CTC(), CDAN()]},
    "cdan": lambda: {"losses": [CDAN()]},
    "cdan_paper": lambda: {"losses": [CDAN(balance=False)]},
    "cdan_uniform": lambda: {"losses": [CDAN(mapping="random", distribution="uniform")]},
    "cdan_gaussian": lambda: {"losses": [CDAN(mapping="random", distribution="gaussian")]},
    "cdan_bernoulli": lambda: {"losses": [CDAN(mapping="random", distribution="bernoulli")]},
    "mcc": lambda: {"losses": [MCC()]},
    "mmd": lambda: {"losses": [MMD()], "prior": None},
}

UNADAPTED = ("balance", "correct")
#: The defaults with one part switched off: the config's changes, and the actions that do not use that part.
ABLATIONS: dict[str, tuple[dict[str, float], tuple[str, ...]]] = {
    "no_residual": ({"most_residual": -math.inf}, ("correct", "sharpen", "refine")),
    "no_overlap": ({"most_overlap": math.inf}, (*UNADAPTED, "sharpen")),
    "no_limit": ({"most_changed": 1.0}, ("balance", "sharpen", "refine")),
    "no_refine": ({"most_refined_disagreement": -1}, (*UNADAPTED, "sharpen")),
    "no_mcc": ({"mcc_weight": 0.0}, (*UNADAPTED, "refine")),
    "no_cic": ({"cic_weight": 0.0}, UNADAPTED),
    "no_neighbors": ({"neighbor_weight": 0.0}, UNADAPTED),
    "no_clusters": ({"cluster_weight": 0.0}, UNADAPTED),
}
METHODS = ("defaults", "none", *OPTIONS, *ABLATIONS)


def callback_for(method: str, target: Dataset, batch_size: int) -> DomainAdaptation | None:
    if method == "none":
        return None
    adapt = DomainAdaptation(target, batch_size=batch_size, **OPTIONS.get(method, dict)())
    if method in ABLATIONS:
        adapt.config = Config(**ABLATIONS[method][0])
    return adapt


def same_as_defaults(trial: Trial) -> Scores | None:
    """A run that would not have used the part that is switched off need not be repeated."""
    if trial.method not in ABLATIONS:
        return None
    usual = trial.scores_of("defaults")
    return usual if usual["action"] in ABLATIONS[trial.method][1] else None
