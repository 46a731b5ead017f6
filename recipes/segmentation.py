"""Find the vessels in retinas from one camera, having trained on another's.

    python recipes/segmentation.py DRIVE/images DRIVE/1st_manual STARE/images STARE/labels-ah

Each folder's pictures and masks are paired in the order of their names. The target's masks only score the result.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from dense_common import Data, Scored, parser_for, run_both
from PIL import Image
from torch import Tensor, nn
from torchmetrics.functional.classification import binary_f1_score

SIDE, TILE = 192, 32


def tiles(folder: Path, channel: str) -> Tensor:
    paths = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in Image.registered_extensions()]
    if not paths:
        raise SystemExit(f"{folder} holds no pictures. Unpack them there.")
    pictures = [Image.open(path).convert("RGB").getchannel(channel).resize((SIDE, SIDE)) for path in paths]
    values = torch.from_numpy(np.stack(pictures)).float()
    return F.unfold(values[:, None] / 255, TILE, stride=TILE).mT.reshape(-1, 1, TILE, TILE)


def read(pictures: Path, masks: Path) -> Data:
    # Vessels show best in green.
    x, y = tiles(pictures, "G"), tiles(masks, "G")
    if len(x) != len(y):
        raise SystemExit(f"{pictures} and {masks} must hold as many pictures as each other.")
    return {"image": x, "labels": (y > y.max() / 2).float()}


class Vessels(Scored):
    batch_size = 8

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for channels, gap in ((1, 1), (12, 2), (12, 1)):
            self.net.append(nn.Conv2d(channels, 12, 3, padding=gap, dilation=gap, padding_mode="replicate"))
            self.net.extend([nn.BatchNorm2d(12), nn.ReLU()])
        self.net.append(nn.Conv2d(12, 1, 1))

    def training_step(self, batch: Data, batch_idx: int) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.net(batch["image"]), batch["labels"])

    def score(self, data: Data) -> Tensor:
        return binary_f1_score(self.net(data["image"]) > 0, data["labels"].long())


if __name__ == "__main__":
    parser = parser_for(__doc__)
    for name in ("source_pictures", "source_masks", "target_pictures", "target_masks"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    source = read(options.source_pictures, options.source_masks)
    run_both(Vessels, source, read(options.target_pictures, options.target_masks), "Dice", options)
