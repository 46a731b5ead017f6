"""A callback base that the Trainers of ``lightning`` and of ``pytorch_lightning`` both accept."""

from lightning_utilities.core import rank_zero

# Whichever package is imported last takes over the logger that both write to, which would undo the user's
# `logging.getLogger(...).setLevel(...)`. So no other core module imports either, and the user's choice is put back.
_chosen = rank_zero.log
import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402

if _chosen.name.startswith(("lightning.pytorch", "pytorch_lightning")):
    rank_zero.log = _chosen


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    pass
