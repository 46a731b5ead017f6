"""How many more rows the second model gets right, from labels for a random part of those in dispute."""

from typing import NamedTuple

import numpy as np

_DRAWS = 40_000


class Tally(NamedTuple):
    """The disputed rows: who is right on the labelled ones, and how many have no label."""

    wins: int
    losses: int
    neither: int
    unlabelled: int

    @property
    def labelled(self) -> int:
        return self.wins + self.losses + self.neither

    def net_wins(self) -> float:
        return (self.wins - self.losses) * (1 + self.unlabelled / max(self.labelled, 1))

    def interval(self) -> tuple[int, int]:
        """95% bounds on the net wins of all disputed rows."""
        return self._lower_bound(), -self._replace(wins=self.losses, losses=self.wins)._lower_bound()

    def _lower_bound(self) -> int:
        """The unlabelled rows are Dirichlet-multinomial, and the prior is one more loss.

        As in Clopper-Pearson intervals, each bound has the prior that is worst for it, so it holds at small counts.
        """
        generator = np.random.default_rng(0)
        weights = generator.standard_gamma([self.wins, self.losses + 1, self.neither], (_DRAWS, 3))
        counts = generator.multinomial(self.unlabelled, weights / weights.sum(1, keepdims=True))
        return self.wins - self.losses + int(np.quantile(counts[:, 0] - counts[:, 1], 0.025, method="lower"))
