"""A Hugging Face classifier, unchanged, from film reviews to hotel reviews that are mostly happy. Needs transformers.

python recipes/text_model.py
"""

import argparse
import itertools
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_ctc import DomainAdaptation

FILMS = ["the film", "the acting", "this plot", "the ending of the movie", "its soundtrack", "the script"]
HOTELS = ["our room", "the breakfast", "the staff at the front desk", "the pool", "the view", "the bed"]
VERDICTS = [["awful", "a real disappointment", "poor", "terrible"], ["wonderful", "a real delight", "great", "lovely"]]


class Sentiment(L.LightningModule):
    def __init__(self, name: str, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    source = [
        {**tokenizer(f"{subject} was {verdict}"), "label": label}
        for label in (0, 1)
        for subject, verdict in itertools.product(FILMS, VERDICTS[label])
    ]
    verdicts = VERDICTS[0][:1] + VERDICTS[1]
    target = [tokenizer(f"we found {subject} {verdict}") for subject, verdict in itertools.product(HOTELS, verdicts)]
    pad = DataCollatorWithPadding(tokenizer)

    adapt = DomainAdaptation(DataLoader(target, 15, collate_fn=pad))
    trainer = L.Trainer(max_steps=options.steps, devices=1, callbacks=[adapt], logger=False, enable_checkpointing=False)
    trainer.fit(Sentiment(options.model, options.lr), DataLoader(source, 16, shuffle=True, collate_fn=pad))
    print("Estimated class balance, truly 0.2 and 0.8:", adapt.target_prior)


if __name__ == "__main__":
    main()
