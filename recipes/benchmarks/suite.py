"""What a benchmark is, and the folder that keeps its runs."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

#: Floats are tabulated. Anything else is kept for other runs to read.
Scores = dict[str, Any]


class Cell(NamedTuple):
    """One pair of domains under one condition."""

    family: str
    pair: str = ""
    condition: str = ""


@dataclass(frozen=True)
class Suite:
    """The first method is the usual one. ``run`` gives no scores for a cell that does not apply.

    Attributes:
        groups: Names for several families or conditions, for ``--only``.
        harm: A cell is harmed when its mean gain is more than this far below 0.
    """

    name: str
    about: str
    cells: Sequence[Cell]
    methods: Collection[str]
    run: Callable[["Trial"], Scores]
    groups: Mapping[str, Collection[str]] = field(default_factory=dict)
    harm: float = 3


@dataclass(frozen=True)
class Trial:
    """One run. Each has a file of its own, so that a benchmark resumes, and several processes can share it."""

    suite: Suite
    method: str
    cell: Cell
    seed: int
    data: Path
    output: Path

    @property
    def file(self) -> Path:
        name = "-".join([*filter(None, self.cell), str(self.seed)]).replace(">", "_to_").replace(" ", "_")
        return self.output / self.suite.name / self.method / f"{name}.json"

    def scores(self) -> Scores:
        if not self.file.exists():
            text, draft = json.dumps(self.suite.run(self)), self.file.with_suffix(".part")
            self.file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.file)
        return json.loads(self.file.read_text(encoding="utf-8"))

    def scores_of(self, method: str) -> Scores:
        return replace(self, method=method).scores()

    def with_gain(self, scores: Scores) -> Scores:
        """In points of accuracy, over the same cell and seed without adaptation."""
        if self.method == "none" or not scores:
            return scores
        return {"gain": scores["accuracy"] - self.scores_of("none")["accuracy"]} | scores
