"""When a fit's model holds its correction: during a save, and once training has ended or been cut short."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from lightning_ctc.callbacks.progress import is_last_step
from lightning_ctc.correction.value import Correction, Weights
from lightning_ctc.data.targets import ONLY
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.distributed import alone, gather_objects
from lightning_ctc.engine.checkpoint import RunState, correction_in, diagnosis_in, stored_correction, stored_diagnosis
from lightning_ctc.engine.request import diagnosis_of, fit_for, priors_of
from lightning_ctc.engine.run import Run
from lightning_ctc.engine.shipping import Shipped, Shipping
from lightning_ctc.priors.running import Priors


class Saver:
    """It begins by taking out any correction that ``saved`` left in the model."""

    def __init__(self, run: Run, trainer: Any, saved: RunState | None) -> None:
        self._run, self._trainer = run, trainer
        self._is_last = self._is_interrupted = False
        #: Whether training is over, so that the model keeps its correction.
        self.has_ended = False
        latest = saved and _shipped_in(saved)
        self.shipping = Shipping(run.model, self._fit, run.options.config, latest, saved["replaced"] if saved else [])
        self.shipping.take_out()

    @contextmanager
    def saving(self) -> Iterator[Callable[[Weights], Weights]]:
        """The model holds its correction meanwhile. Gives what corrects any other weights that are being saved."""
        with ExitStack() as stack:
            if not self._is_interrupted:
                self._is_last = self.has_ended or any(gather_objects(is_last_step(self._trainer)))
            elif not self._run.tap.shards:
                stack.enter_context(alone())
            if not self.has_ended:
                stack.callback(self.shipping.take_out)
                stack.callback(setattr, self, "_is_last", False)
            self._run.count_now()
            self.shipping.put_in(self._run.steps, is_final=self._is_last)
            yield partial(self.shipping.for_other_weights, step=self._run.steps, is_final=self._is_last)

    def ship(self) -> None:
        """Once training is over, leave the model corrected for the weights that it has now. It may be called again."""
        self.has_ended = True
        self._run.check()
        with self.saving():
            pass

    def interrupt(self, exception: BaseException) -> None:
        """Correct what there is of the model, if that can be done without the other ranks."""
        if not self.has_ended:
            self._is_interrupted = self.has_ended = True
            # This must not hide the exception that is on its way.
            with suppress(Exception):
                if not isinstance(exception, FloatingPointError) and not self._run.tap.shards:
                    self.ship()

    def diagnosis(self) -> Diagnosis | None:
        shipped = self._shipped()
        return diagnosis_of(self._run, None) if shipped is None else shipped.diagnosis

    def priors(self) -> Priors:
        shipped = self._shipped()
        return priors_of(self._run, None if shipped is None else shipped.correction)

    def state_dict(self) -> dict[str, Any]:
        """The part of a ``RunState`` that describes the model as it is now."""
        shipped = self._shipped()
        return self._described(shipped, ONLY) | {
            "is_finished": self._is_last,
            "replaced": self.shipping.replaced,
            "fingerprint": self.shipping.fingerprint if self.shipping.replaced else None,
        }

    def target_states(self) -> dict[str, dict[str, Any]]:
        shipped = self._shipped()
        each = {name: shipped and shipped.targets.get(name) for name in self._run.targets.loaders}
        return {name: {} if name == ONLY else self._described(own, name) for name, own in each.items()}

    def _described(self, shipped: Shipped | None, name: str) -> dict[str, Any]:
        correction = None if shipped is None else shipped.correction
        return {
            "priors": priors_of(self._run, correction)._asdict(),
            "diagnosis": stored_diagnosis(
                diagnosis_of(self._run, None, name) if shipped is None else shipped.diagnosis
            ),
            "correction": stored_correction(correction),
            "pictures": [] if shipped is None else shipped.pictures,
        }

    def _shipped(self) -> Shipped | None:
        """``None`` while the model trains."""
        if self.shipping.current is None and self.has_ended:
            return Shipped(stopped := Correction(obstacle="stopped"), diagnosis_of(self._run, stopped), [])
        return self.shipping.current

    def _fit(self, is_final: bool) -> Shipped | None:
        if self._is_interrupted and self._run.tap.shards:
            return None
        # The user's transfer hooks and step may ask the Trainer what it is doing, and get one answer every time.
        stage, self._trainer.training = self._trainer.state.stage, True
        try:
            return fit_for(self._run, is_final)
        except Exception:
            # What broke the run may break this too, and `save_on_exception` must still get its checkpoint.
            if self._is_interrupted:
                return None
            raise
        finally:
            self._trainer.state.stage = stage


def _shipped_in(state: Any) -> Shipped | None:
    if (correction := correction_in(state)) is None:
        return None
    each = {name: own for name, stored in state.get("targets", {}).items() if (own := _shipped_in(stored))}
    return Shipped(correction, diagnosis_in(state), state["pictures"], each)
