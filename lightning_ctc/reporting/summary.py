"""What a run shows about itself without target labels."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lightning_ctc.correction.explanation import explain_changes
from lightning_ctc.correction.value import Correction
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.functional._final_prior import share_bounds
from lightning_ctc.priors.running import Priors, unreliable
from lightning_ctc.reporting.history import History

#: Predictions have collapsed when they use less than this share of the classes that the source does, by perplexity.
COLLAPSED_SHARE = 0.3
#: With so few classes that the share above cannot be reached: when one class takes more than this.
COLLAPSED_TOP_SHARE = 0.98
WINNING_ACCURACY = 0.9


@dataclass
class Facts:
    """What a run tells of itself besides its priors and its diagnosis. ``config`` holds the resolved settings."""

    config: dict[str, Any]
    correction: Correction | None = None
    has_source: bool = True
    is_finished: bool = True
    pictures: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    source_priors: dict[str, Tensor] = field(default_factory=dict)
    #: Between a regression's bins.
    edges: Tensor | None = None

    def bin_names(self) -> list[str]:
        """With enough digits to tell the edges apart, as for years."""
        values = [] if self.edges is None else self.edges.tolist()
        if not values:
            return []
        gaps = [b - a for a, b in pairwise(values) if b > a]
        digits = max(3, math.ceil(math.log10(max(map(abs, values)) / min(gaps))) + 1) if gaps else 6
        edges = [f"{float(f'{value:.{digits}g}'):.12g}" for value in values]
        return [f"up to {edges[0]}", *(f"{a} to {b}" for a, b in pairwise(edges)), f"over {edges[-1]}"]

    def class_word(self) -> str:
        return "Class" if self.edges is None else "Range of the label"


@dataclass
class Summary:
    class_names: list[str]
    priors: Priors | None
    history: History
    diagnosis: Diagnosis | None
    facts: Facts
    #: With several targets, each one's own.
    targets: dict[str, "Summary"] = field(default_factory=dict)

    def found(self) -> str:
        shift = "The kind of shift was not measured."
        shift = shift if self.diagnosis is None else self.diagnosis.found
        unknown = self.facts.correction and self.facts.correction.unknown
        if not unknown:
            return shift
        return (
            f"{shift} About {unknown['share']:.0%} of the target's rows fit no class, and are left out of its shares."
        )

    def done(self, *, with_losses: bool = True) -> str:
        facts, correction = self.facts, self.facts.correction or Correction()
        names = [loss["name"] for loss in facts.config["losses"]]
        # Under a heading of its own, it follows no finding.
        parts = [] if self.diagnosis is None else [re.sub("^So the", "The", self.diagnosis.done)]
        if with_losses and (names or self.diagnosis is None):
            parts.append(f"The added losses: {', '.join(names) or 'none'}.")
        if self.diagnosis is None:
            parts += explain_changes(correction)
        if not facts.is_finished:
            parts.append(f"The run had not finished: this is its state after {self.history.batches:,} batches.")
        if not facts.has_source:
            parts.append("No source row was seen, so the source's shares below are assumed.")
        if facts.config.get("labelled_target"):
            parts.append("Labelled target rows trained the model too, so they cannot be used to check it.")
        return " ".join(parts)

    def curves(self) -> dict[str, tuple[list[int], list[float]]]:
        """Each term's steps and values."""
        curves: dict[str, tuple[list[int], list[float]]] = {}
        for point in self.history.points:
            for name, value in point["terms"].items():
                steps, values = curves.setdefault(name, ([], []))
                steps.append(point["step"])
                values.append(float(value))
        return curves

    def prior_rows(self) -> list[list[Any]]:
        """For each class its name, source share, target share and that share's bounds; ``None`` where unknown."""
        if self.priors is None:
            return []
        source, target = self.priors.source, self.priors.target
        interval, unknown = self.priors.interval, [None] * len(source)
        bounds = [unknown, unknown] if interval is None else interval.T.tolist()
        columns = [self.class_names, source.tolist(), unknown if target is None else target.tolist(), *bounds]
        return [list(row) for row in zip(*columns, strict=True)]

    def embeddings(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Source and target rows on their first two principal components, in the first and in the last batches."""
        result = {}
        for moment, batches in (("Before", self.history.early), ("After", self.history.recent)):
            source, target = torch.cat([batch[0] for batch in batches]), torch.cat([batch[1] for batch in batches])
            rows = torch.nn.functional.pad(torch.cat([source, target]).float().nan_to_num(0, 0, 0), (0, 1))
            rows = rows - rows.mean(0)
            points = rows @ torch.linalg.svd(rows, full_matrices=False).Vh[:2].T
            result[moment] = points[: len(source)], points[len(source) :]
        return result

    def labels_offered(self, count: int) -> str | None:
        """What that many labels would add, if the run can take labels."""
        found = self.facts.correction
        if found is None or found.pool is None:
            return None
        if found.pool["is_sure"]:
            if found.pool["interval"] is None:
                return "The prior was given, so labels would mainly calibrate the probabilities."
            return "Only the class balance differs, so labels add little, except for classes whose intervals are wide."
        offer = (
            "Without labels, a shift of the inputs can pass for a change of class balance. Labels tell the two apart,"
            " and the head is then corrected by them, with no more training."
        )
        if (interval := found.pool["interval"]) is None:
            return offer
        # The labels can move the estimate anywhere, and an even one has the widest intervals.
        even = torch.full((len(interval),), 1 / len(interval))
        now, most = (
            _width(interval),
            _width(share_bounds(even, len(found.pool["rows"]), inputs_differ=True, labels=count)),
        )
        gain = f" The intervals below are {now} points wide on average, and would be at most {most}."
        return offer + gain if most < now else offer

    def labels_added(self) -> str | None:
        found = self.facts.correction
        if found is None or found.pool is None or not found.estimate.labels or found.estimate.offsets is None:
            return None
        before, after = ((found.pool["logits"] + x).argmax(1) for x in (found.pool["offsets"], found.estimate.offsets))
        added = (
            f"The correction from {found.estimate.labels:,} labelled rows changes the predicted class of"
            f" {(before != after).float().mean():.0%} of the target's rows."
        )
        if found.pool["interval"] is None or found.estimate.interval is None:
            return added
        earlier, now = _width(found.pool["interval"]), _width(found.estimate.interval)
        return f"{added} The intervals below were {earlier} points wide on average, and are now {now}."

    def warnings(self) -> list[str]:
        return self.prior_warnings() + [
            message for message in (self._collapse(), self._winning_discriminator()) if message
        ]

    def prior_warnings(self) -> list[str]:
        reason = None if self.priors is None or self.priors.interval is None else unreliable(self.priors.interval)
        return [reason] if reason else []

    def _collapse(self) -> str | None:
        logits = self.history.target_logits()
        if logits is None or self.priors is None or self.priors.multilabel:
            return None
        if self.facts.correction and self.facts.correction.statistics and not self.facts.config["losses"]:
            # Those logits came through the source's BatchNorm statistics, which the shipped model does not have.
            return None
        shares = logits.argmax(1).bincount(minlength=logits.shape[1]) / len(logits)
        expected = (
            self.priors.source if self.priors.interval is not None or self.priors.target is None else self.priors.target
        )
        used, usual = (float(torch.special.entr(p).sum().exp()) for p in (shares, expected))
        if used < COLLAPSED_SHARE * min(usual, len(logits)) or shares.max() > COLLAPSED_TOP_SHARE > expected.max():
            return (
                f"The target's predictions collapsed onto few classes: in effect {used:.1f} of {len(shares)}. Unless"
                " the target really holds so few, lower the losses' weights or check the target's preprocessing."
            )
        return None

    def _winning_discriminator(self) -> str | None:
        for name, (_, values) in self.curves().items():
            late = values[-max(1, len(values) // 5) :]
            if name.startswith(("dann_accuracy", "cdan_accuracy")) and sum(late) / len(late) > WINNING_ACCURACY:
                return (
                    f"The discriminator won: late in the run it told the domains apart {sum(late) / len(late):.0%} of"
                    " the time, so they are not aligned. Raise the loss's weight, or unfreeze more of the backbone."
                )
        return None


def _width(interval: Tensor) -> int:
    """On average, in percentage points."""
    return round(100 * float(interval.diff().mean()))
