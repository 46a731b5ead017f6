"""What the target's passes are given, and the checks that no placeholder passes for an input."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._batches import Path, cloned, describe, entries, map_entries, spelled, tensors
from lightning_ctc.capture.graph import plain
from lightning_ctc.capture.masks import Mask, source_mask, target_mask
from lightning_ctc.capture.provenance import Provenance
from lightning_ctc.capture.target_pass import PASS_FORWARD, TargetPasses
from lightning_ctc.capture.trace import Site, Trace
from lightning_ctc.capture.tracing import labels_reach_head_error
from lightning_ctc.data.layout import LaidOut, lay_out, with_other_values
from lightning_ctc.tasks.base import Seen

#: Makes a batch on the device. It is called inside a pass, so that the transfer hooks have no side effects either.
Maker = Callable[[], Any]


class TargetBatches:
    """Holds one step's two batches as their loaders gave them."""

    def __init__(self, passes: TargetPasses) -> None:
        self._passes = passes
        self._kept_labels: Tensor | None = None
        self.source: Any = None
        self.target: Any = None
        self._laid: dict[frozenset[Path], LaidOut] = {}
        self._made: dict[frozenset[Path], Any] = {}

    def begin_step(self, source: Any, target: Any, trace: Trace | None) -> None:
        # Placeholders are made from these later, when a hook or the step may have changed the originals in place.
        inputs = () if trace is None else trace.inputs
        self.source = map_entries(source, lambda path, entry: entry if path in inputs else cloned(entry))
        self.target, self._is_first, self._made, self._laid = target, trace is None, {}, {}

    def end_step(self) -> None:
        self.source, self.target, self._made, self._laid = None, None, {}, {}

    def of(self, *, source: Any = None, target: Any = None) -> "TargetBatches":
        """A copy that outlasts the step, with either batch replaced."""
        other = copy.copy(self)
        other.begin_step(self.source if source is None else source, self.target if target is None else target, None)
        return other

    def as_it_came(self) -> Any:
        return self._passes.transfer(cloned(self.target) if self._is_first else self.target)

    def source_mask(self, given: Mask, trace: Trace) -> Tensor | None:
        return source_mask(given, self.source, self.target, trace.withheld) if trace.is_masked else None

    def target_mask(self, given: Mask, trace: Trace) -> Tensor | None:
        return target_mask(given, self.source, self.target) if trace.is_masked else None

    def main_input(self, trace: Trace) -> Tensor | None:
        """The largest, as its loader gave it."""
        batch = self._laid_out(trace.withheld)[0]
        inputs = [x for path, x in entries(batch) if path in trace.inputs and isinstance(x, Tensor)]
        return max(map(plain, inputs), key=Tensor.numel, default=None)

    def differ(self) -> bool:
        """False where the target may hold the very rows that the source does."""
        own, other = ([plain(x) for x in tensors(batch)] for batch in (self.source, self.target))
        largest = max(other, key=Tensor.numel, default=None)
        return largest is None or not any(x.shape == largest.shape and x.to(largest).equal(largest) for x in own)

    def on_device(self) -> list[Any]:
        """The target's batches that this step's passes were given."""
        return list(self._made.values())

    def for_step(self, trace: Trace) -> Maker:
        return self._maker(trace.withheld, trace.inputs)

    def with_only(self, used: set[Path]) -> Maker:
        """Before the labels are known: the target's may be anything, so it supplies only what the step has used."""
        return self._maker(frozenset(path for path, _ in entries(self.source)) - used, ())

    def learn(self, trace: Trace, provenance: Provenance, site: Site) -> None:
        """A step that drops rows by their labels gets placeholders that it is known to keep."""
        if site.losses and trace.withheld & provenance.selecting and not site.losses[0].given.is_floating_point():
            kept = site.losses[0].given.unique().cpu()
            given = [x.cpu() for path, x in entries(self.source) if path in trace.withheld and isinstance(x, Tensor)]
            is_as_loaded = len(given) == 1 and len(kept) and torch.isin(kept, given[0]).all()
            self._kept_labels, self._laid = kept if is_as_loaded else None, {}

    def check_unfollowed(self, trace: Trace, provenance: Provenance, run: Callable[[Maker], Seen]) -> None:
        """Where a placeholder cannot be followed, as through ``tolist()``, change it and see if the logits change."""
        batch, placeholders = self._laid_out(trace.withheld)
        suspects = placeholders & (provenance.escaped | (provenance.selecting - trace.withheld))

        def logits(changed: Collection[Path]) -> Tensor:
            found = run(lambda: self._passes.transfer(cloned(with_other_values(batch, changed)))).logits
            assert found is not None
            return found.detach().float().nan_to_num(0, 0, 0)

        def matter(changed: Collection[Path]) -> bool:
            try:
                found = logits(changed)
            except (ValueError, RuntimeError):
                return True
            if found.shape != usual.shape:
                return True
            # A step may sort its rows by their labels.
            is_labels = trace.withheld.issuperset(changed)
            return bool((found.sort(0).values - usual.sort(0).values if is_labels else found - usual).norm() > noise)

        if not suspects:
            return
        usual = logits(())
        noise = 3 * (logits(()) - usual).norm() + 1e-5 * usual.norm()
        if matter(suspects):
            culprits = {path for path in suspects if matter({path})}
            if culprits - trace.withheld:
                raise _lacking_error(culprits - trace.withheld)
            if culprits:
                raise labels_reach_head_error(culprits, trace.head)

    def refusal(self, error: BaseException | None, trace: Trace) -> ValueError:
        lacking = self._laid_out(frozenset())[1] - trace.withheld
        return ValueError(
            f"The step refused the target batch, of shape {describe(self.target)}; the source's is"
            f" {describe(self.source)}.{f' The target lacks {spelled(lacking)}.' if lacking else ''} Give the target"
            f" the source's transforms and layout, or pass {PASS_FORWARD}. It said: {error}"
        )

    def _maker(self, withheld: frozenset[Path], inputs: Collection[Path]) -> Maker:
        def make() -> Any:
            if withheld not in self._made:
                batch, placeholders = self._laid_out(withheld)
                if lacking := placeholders.intersection(inputs):
                    raise _lacking_error(lacking)
                self._made[withheld] = self._passes.transfer(cloned(batch) if self._is_first else batch)
            return self._made[withheld]

        return make

    def _laid_out(self, withheld: frozenset[Path]) -> LaidOut:
        if withheld not in self._laid:
            self._laid[withheld] = self._lay_out(withheld)
        return self._laid[withheld]

    def _lay_out(self, withheld: frozenset[Path]) -> LaidOut:
        source, kept = self.source, self._kept_labels
        if kept is not None:

            def only_kept(path: Path, entry: Any) -> Any:
                is_labels = path in withheld and isinstance(entry, Tensor)
                return entry.where(torch.isin(entry, kept.to(entry)), kept[0].to(entry)) if is_labels else entry

            source = map_entries(source, only_kept)
        return lay_out(source, self.target, withheld)


def _lacking_error(paths: Collection[Path]) -> ValueError:
    return ValueError(
        f"The step computes its logits from {spelled(paths)}, which the target's batches lack. Give them that entry in"
        " the same place as the source's; any values will do for labels that come before it. Or pass"
        f" {PASS_FORWARD}."
    )
