"""Losses and a prior, evaluated together on one global batch: for the callback, and for a loss used alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ctc.distributed import Shard
from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import IGNORED, class_weights, memberships
from lightning_ctc.functional._tensors import both
from lightning_ctc.losses.context import SOURCE_PRIOR_SHARE, Context, progress_and_ramp
from lightning_ctc.losses.faults import is_finite
from lightning_ctc.priors.running import RunningPrior


class Part(NamedTuple):
    """One loss, as an objective sees it.

    Attributes:
        evaluate: Gives the weighted loss, and its detached terms.
        compared: The rows that the loss compares, which an estimator of its own should compare too.
        running: That estimator's state, if it has one.
        progress: How far the loss's own ramp has come, if it has one.
    """

    evaluate: Callable[[Domain, Domain, Context], tuple[Tensor, dict[str, Tensor]]]
    compared: Callable[[Domain, Domain, Tensor], tuple[Domain, Domain]]
    running: RunningPrior | None
    progress: Tensor | None


class Outcome(NamedTuple):
    """``total`` is ``None`` without losses. ``checks`` are true where nothing is wrong, and have not been read."""

    total: Tensor | None
    terms: dict[str, Tensor]
    checks: dict[str, Tensor]

    def plus(self, name: str, term: Tensor, weight: float) -> "Outcome":
        total = weight * term if self.total is None else self.total.add(term, alpha=weight)
        return Outcome(total, self.terms | {name: term.detach().float()}, self.checks)


class Objective(NamedTuple):
    """Holds no state of its own.

    Attributes:
        running: The source's class shares, and any estimate that the losses share. ``None`` if the classes are unknown.
        known_prior: Takes the place of every estimate.
        head: Maps the aligned features to logits.
        ignores_balance: Whether the losses are to leave out even the class weights that they can find by themselves.
        has_cic: Whether CIC or CTC is among the losses.
    """

    parts: Sequence[Part]
    running: RunningPrior | None
    known_prior: Tensor | None
    head: Callable[[Tensor], Tensor] | None
    ignores_balance: bool = False
    has_cic: bool = False

    def evaluate(
        self,
        source: Domain,
        target: Domain,
        shard: Shard | None,
        progress: float | Tensor | None,
        *,
        training: bool = True,
        mixed: bool = False,
        mass: Tensor | None = None,
        sources: Tensor | None = None,
        values: tuple[Domain, Domain] | None = None,
    ) -> Outcome:
        """Update the priors, then sum the losses.

        Args:
            mixed: Whether soft labels stand for rows that were blended.
            mass: How much each source row counts, where they were not drawn alike.
            sources: As in ``Context``.
            values: What a regression's losses get, in place of the domains that hold its bins.
        """
        running, labels, checks = (
            self.running,
            source.labels,
            {"source": is_finite(source), "target": is_finite(target)},
        )
        classes = source_prior = None
        if labels is None or running is None:
            classes = None if labels is None or labels.ndim > 1 else (labels != IGNORED)[:, None].to(source.features)
        else:
            checks["labels"] = running.accepts(labels)
            healthy = both(both(checks["source"], checks["target"]), checks["labels"])
            classes, mass = running.weighed(memberships(labels, len(running.class_rows)).to(source.features), mass)
            if training:
                self._observe(source, target, classes, shard, healthy, mixed, mass)
            source_prior = running.shares_with(None if training else classes).to(classes)

        total, terms, shared = None, [], progress_and_ramp(progress, source.features)
        for part in self.parts:
            done, ramp = shared if part.progress is None else progress_and_ramp(part.progress, source.features)
            prior = self.prior(part.running) if source_prior is not None else self.known_prior
            context = Context(
                prior=None if prior is None else prior.to(source.features),
                prior_is_known=self.known_prior is not None,
                source_prior=source_prior,
                classes=classes,
                progress=done,
                ramp=ramp,
                head=self.head,
                sources=sources,
                regression=values is not None,
                multilabel=running is not None and running.multilabel,
                _ignores_balance=self.ignores_balance,
                _has_cic=self.has_cic,
                _shard=shard,
                _mass=mass,
            )
            value, own_terms = part.evaluate(*(values or (source, target)), context)
            total = value if total is None else total + value
            terms.append(own_terms)
        return Outcome(total, merge_terms(terms), checks)

    def prior(self, own: RunningPrior | None = None) -> Tensor | None:
        running = self.running if own is None else own
        if self.known_prior is not None or running is None or running.estimator is None:
            return self.known_prior
        return running.estimate

    def class_weights(self) -> Tensor:
        """For the user's own loss: ``alpha / p_S``, and 1 for a class that has not been seen yet."""
        prior = self.prior()
        assert prior is not None and self.running is not None
        source_prior = self.running.source_prior
        prior = prior if self.known_prior is not None else prior.lerp(source_prior, SOURCE_PRIOR_SHARE)
        return class_weights(prior, source_prior).where(self.running.class_rows > 0, 1.0)

    def _observe(
        self,
        source: Domain,
        target: Domain,
        classes: Tensor,
        shard: Shard | None,
        healthy: Tensor,
        mixed: bool,
        mass: Tensor | None,
    ) -> None:
        assert self.running is not None
        with torch.no_grad():
            if not any(part.running is self.running for part in self.parts):
                self.running.observe(source, target, classes, shard, healthy, mixed=mixed, mass=mass)
            for part in self.parts:
                if part.running is not None:
                    part.running.observe(*part.compared(source, target, classes), classes, shard, healthy, mixed=mixed)


def merge_terms(each: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """A name that is taken gets its loss's place in the list as a suffix."""
    merged: dict[str, Tensor] = {}
    for index, terms in enumerate(each):
        merged |= {f"{name}_{index}" if name in merged else name: term for name, term in terms.items()}
    return merged
