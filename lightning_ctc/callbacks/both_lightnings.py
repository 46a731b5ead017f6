"""A callback base that the Trainers of ``lightning`` and of ``pytorch_lightning`` both accept."""

import lightning.pytorch
from lightning_utilities.core import rank_zero

# Whichever package is imported last takes over the logger that both write to, which would undo the user's
# `logging.getLogger("lightning.pytorch").setLevel(...)`.
_log = rank_zero.log
import pytorch_lightning  # noqa: E402

rank_zero.log = _log


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
    pass
