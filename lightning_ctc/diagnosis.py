"""What a run found out about the shift, and what it did."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The library builds it, and later releases may add fields and values.

    Attributes:
        shift: ``"balance"`` if a change of class balance explains the target, ``"inputs"`` if the inputs differ as
            well, and ``"unknown"`` if that could not be measured.
        action: ``"correct"``: train as without adaptation, then correct the head's bias for the target's balance.
            ``"sharpen"`` and ``"refine"``: adapt the features, strongly or gently. ``"wait"``: choose between those
            two later. ``"stand back"``: the run went wrong, and adaptation was stopped. ``"normalize"``: for pixels,
            tokens or several labels, BatchNorm takes the target's statistics, and the bias is corrected.
            ``"align"``: a regression's recipe. ``"watch"``: nothing, as ``losses=[]`` asks.
        reason: The evidence and the action, in plain sentences.
        residual: The MMD² that the best class shares leave, in standard deviations of chance. Above 2, the inputs
            differ.
    """

    shift: str
    action: str
    reason: str
    residual: float | None = None
