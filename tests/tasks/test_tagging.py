"""Heads that give logits at every token."""

import pytest
import torch
import torch.nn.functional as F

from tests.capture.steps import Stepping, assert_close, seen
from tests.tasks.dense import sentences, token_net, unlabelled

SOURCE = sentences([0.6, 0.3, 0.1])
TARGET = unlabelled(sentences([0.2, 0.3, 0.5], 4, 9, seed=1))


def real(values, batch):
    return values[batch["attention_mask"].bool()]


STEPS = {
    "flattened": lambda net, x, y: F.cross_entropy(net(x).flatten(0, 1), y.flatten()),
    "transposed": lambda net, x, y: F.cross_entropy(net(x).mT, y),
    "selected": lambda net, x, y: F.cross_entropy(net(x)[y >= 0], y[y >= 0]),
    "flattened before the head": lambda net, x, y: F.cross_entropy(net(x.flatten()), y.flatten()),
    "by hand": lambda net, x, y: (
        -(net(x).log_softmax(2).gather(2, y.clamp_min(0)[..., None])[..., 0] * (y >= 0)).mean()
    ),
}


@pytest.mark.parametrize("step", STEPS)
def test_each_token_is_a_row_and_padding_is_left_out(step):
    model = Stepping(lambda self, batch: STEPS[step](self.net, batch["input_ids"], batch["labels"]), net=token_net())
    for source, target in seen(model, SOURCE, TARGET, steps=2):
        assert source.labels.equal(real(SOURCE["labels"], SOURCE))
        assert_close(source.logits, real(model.net(SOURCE["input_ids"]), SOURCE))
        assert_close(target.features, real(model.net[:2](TARGET["input_ids"]), TARGET))


@pytest.mark.parametrize("arrangement", ["time first", "next token"])
def test_labels_follow_their_tokens(arrangement):
    def step(self, batch):
        x, y = batch["input_ids"], batch["labels"]
        logits, y = (
            (self.net(x.T).transpose(0, 1), y) if arrangement == "time first" else (self.net(x)[:, :-1], y[:, 1:])
        )
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    model = Stepping(step, net=token_net())
    for source, target in seen(model, SOURCE, TARGET, steps=2):
        assert F.cross_entropy(source.logits, source.labels).item() == pytest.approx(step(model, SOURCE).item())
        assert len(target.logits) == TARGET["attention_mask"].sum()


def test_one_logit_a_token():
    def step(self, batch):
        weights = batch["attention_mask"].float()
        return F.binary_cross_entropy_with_logits(
            self.net(batch["input_ids"])[..., 0], (batch["labels"] > 0).float(), weights
        )

    for source, _ in seen(Stepping(step, net=token_net(1)), SOURCE, TARGET, steps=2):
        assert source.labels.argmax(1).equal(real(SOURCE["labels"], SOURCE).clamp_max(1))


def tuples():
    return Stepping(
        lambda self, batch: F.cross_entropy(self.net(batch[0]).mT, batch[1], ignore_index=9), net=token_net()
    )


def test_padding_without_an_attention_mask_needs_mask():
    source, target = (
        (SOURCE["input_ids"], SOURCE["labels"].masked_fill(SOURCE["labels"] < 0, 9)),
        (TARGET["input_ids"],),
    )
    with pytest.warns(UserWarning, match="all of its positions count.*`mask="):
        assert len(seen(tuples(), source, target)[0][1].logits) == 36
    own, other = seen(tuples(), source, target, mask=lambda batch: batch[0] != 0)[-1]
    assert (len(own.logits), len(other.logits)) == (SOURCE["attention_mask"].sum(), TARGET["attention_mask"].sum())


def test_a_mask_in_the_place_of_the_sources_labels_is_not_read_there():
    source = SOURCE["input_ids"], SOURCE["labels"].masked_fill(SOURCE["labels"] < 0, 9)
    own, _ = seen(tuples(), source, tuple(TARGET.values()), mask=lambda batch: batch[1])[-1]
    assert own.labels.equal(SOURCE["labels"].flatten())


def test_a_target_that_lacks_the_sources_attention_mask_is_refused():
    model = Stepping(lambda self, b: STEPS["flattened"](self.net, b["input_ids"], b["labels"]), net=token_net())
    with pytest.raises(ValueError, match="padding would count"):
        seen(model, SOURCE, {"input_ids": TARGET["input_ids"]})


def test_long_sentences_count_for_more_in_a_sample_of_tokens():
    lengths = torch.tensor([400] * 4 + [40] * 8)[:, None]
    mask = torch.arange(400) < lengths
    batch = {"input_ids": (1 + (lengths == 40)) * mask, "attention_mask": mask, "labels": (lengths == 40) * mask * 1}
    model = Stepping(lambda self, b: STEPS["flattened"](self.net, b["input_ids"], b["labels"]), net=token_net())
    target = seen(model, batch, unlabelled(batch), steps=1)[0][1]
    is_short = (target.logits - model.net(torch.tensor(2))).norm(dim=1) < 1e-5
    assert len(is_short) < 1100 and is_short.float().mean().item() == pytest.approx(1 / 6, abs=0.01)
    assert model.trainer.callbacks[0].source_prior[1].item() == pytest.approx(1 / 6, abs=0.01)


def test_a_hugging_face_token_classifier_works_unedited():
    from transformers import BertConfig, BertForTokenClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    bert = BertForTokenClassification(BertConfig(vocab_size=31, num_labels=3, **sizes)).eval()
    for source, target in seen(Stepping(lambda self, batch: self.bert(**batch).loss, bert=bert), SOURCE, TARGET, 2):
        assert source.labels.equal(real(SOURCE["labels"], SOURCE))
        assert_close(target.logits, real(bert(**TARGET).logits, TARGET))
