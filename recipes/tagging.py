"""Tag the parts of speech in one genre, having trained on another.

    python recipes/tagging.py en_ewt-ud-train.conllu reviews weblog

The file is CoNLL-U. A genre is how its sentences' `sent_id` begins. The target's tags only score the result.
"""

import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from dense_common import Data, Scored, parser_for, run_both
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

TAGS = ["ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"]
TAGS += ["PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"]
BUCKETS = 8192


def pieces(word: str) -> list[int]:
    """A word's spelling, ending and shape, hashed. Bucket 0 is padding."""
    parts = word.lower(), "-" + word[-3:], f"{word.istitle()}{word.isalpha()}"
    return [zlib.crc32(part.encode()) % (BUCKETS - 1) + 1 for part in parts]


def read(path: Path, genre: str) -> Data:
    blocks = [block for block in path.read_text(encoding="utf-8-sig").split("\n\n") if f"# sent_id = {genre}" in block]
    if not blocks:
        raise SystemExit(f"No `sent_id` in {path} begins with {genre!r}.")
    lines = [[line.split("\t") for line in block.splitlines()] for block in blocks]
    sentences = [[fields for fields in sentence if fields[0].isdigit()] for sentence in lines]
    words = pad_sequence([torch.tensor([pieces(x[1]) for x in sentence]) for sentence in sentences], True)
    tags = pad_sequence([torch.tensor([TAGS.index(x[3]) for x in sentence]) for sentence in sentences], True, -100)
    return {"input_ids": words, "attention_mask": words[..., 0] > 0, "labels": tags}


class Tagger(Scored):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.noise = nn.Embedding(BUCKETS, 24, padding_idx=0), nn.Dropout(0.25)
        self.window, self.head = nn.Conv1d(72, 64, 3, padding=1), nn.Linear(64, len(TAGS))
        self.words.weight.data *= 0.05

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.window(self.noise(self.words(words).flatten(2)).mT).relu().mT)

    def training_step(self, batch: Data, batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch["input_ids"]).mT, batch["labels"])

    def score(self, data: Data) -> Tensor:
        return (self(data["input_ids"]).argmax(2) == data["labels"])[data["attention_mask"]].float().mean()


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("treebank", type=Path)
    parser.add_argument("genres", nargs=2, metavar="GENRE", help="the source's, then the target's")
    options = parser.parse_args()
    run_both(Tagger, *(read(options.treebank, genre) for genre in options.genres), "accuracy", options)
