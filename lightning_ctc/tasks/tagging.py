"""A class, or several, at each token or moment of a sequence."""

from torch import Tensor

from lightning_ctc.tasks.grids import GridTask


class Tagging(GridTask):
    kind = "tagging"

    def class_axis(self, logits: Tensor) -> int:
        """Last after a linear head, and second after a convolution."""
        widths = (1, 2) if self.num_classes == 2 else (self.num_classes,)
        return 1 if logits.ndim == 3 and logits.shape[-1] not in widths else -1
