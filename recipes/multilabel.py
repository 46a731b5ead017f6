"""Name the birds in recordings from some sites, having trained on others.

    python recipes/multilabel.py birds-train.arff birds-test.arff

The files are Mulan's `birds` data: features, the `location`, and then 19 species. Every other site is the target,
whose labels only score the result.
"""

import csv
from pathlib import Path

import torch
import torch.nn.functional as F
from dense_common import Data, Scored, parser_for, run_both
from torch import Tensor, nn
from torchmetrics.functional.classification import binary_average_precision

SPECIES = 19


def read(paths: list[Path]) -> list[Data]:
    texts = [path.read_text(encoding="utf-8-sig") for path in paths]
    names = [line.split()[1] for line in texts[0].splitlines() if line.lower().startswith("@attribute")]
    if "location" not in names:
        raise SystemExit(f"{paths[0]} has no attribute `location`. This recipe reads Mulan's birds data.")
    lines = [line for text in texts for line in text.splitlines() if line.strip() and line[0] not in "@%"]
    table = torch.tensor([list(map(float, row)) for row in csv.reader(lines)])
    site = table[:, names.index("location")].unique(return_inverse=True)[1]
    features = table[:, [index for index, name in enumerate(names[:-SPECIES]) if name != "location"]].asinh()
    return [{"x": features[site % 2 == half], "labels": table[site % 2 == half, -SPECIES:]} for half in (0, 1)]


class Birds(Scored):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = nn.BatchNorm1d(width), nn.Dropout(0.25), nn.Linear(width, 64), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Linear(64, SPECIES))

    def training_step(self, batch: Data, batch_idx: int) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.net(batch["x"]), batch["labels"])

    def score(self, data: Data) -> Tensor:
        return binary_average_precision(self.net(data["x"]).sigmoid(), data["labels"].long())


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    source, target = read(options.files)
    run_both(lambda: Birds(source["x"].shape[1]), source, target, "average precision", options)
