import copy

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from lightning_ctc.comparison import compare

X = torch.randn(65, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, torch.full((65,), torch.nan))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


def models(width=3):
    torch.manual_seed(0)
    return [
        nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, width))
        for _ in range(2)
    ]


def differing(pair, inputs=X):
    first, second = (copy.deepcopy(model).eval()(inputs.clone()) for model in pair)
    return (first.argmax(1) != second.argmax(1)).nonzero().flatten().tolist()


TARGETS = {
    "dataset": lambda: DATA,
    "tensor": lambda: X,
    "no labels to collate": lambda: [(row, None) for row in X],
    "dicts": lambda: [{"x": row, "label": None, "name": "a"} for row in X],
    "shuffled": lambda: DataLoader(DATA, 16, shuffle=True, drop_last=True),
    "distributed": lambda: DataLoader(DATA, 16, sampler=DistributedSampler(DATA, 2, 1)),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 16, True)),
    "indexed by lists": lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 16, True)),
    "ready batches": lambda: DataLoader(X.split(16), None, shuffle=True),
    "own collate": lambda: DataLoader(range(65), 16, collate_fn=lambda rows: {"x": X[rows]}),
    "stream": lambda: DataLoader(Stream(), 16, drop_last=True, num_workers=2),
    "generator": lambda: iter(X.split(16)),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_the_target_is_read_in_the_datasets_order_and_nothing_is_changed(kind):
    pair, inputs = models(), X.clone()
    pair[0][1].eval()
    state, generator = copy.deepcopy(pair[1].state_dict()), torch.get_rng_state()
    assert sorted(compare(*pair, TARGETS[kind]()).rows_to_label(65)) == differing(pair) != []
    assert [module.training for module in pair[0]] == [True, False, True, True, True] and pair[1].training
    torch.testing.assert_close(pair[1].state_dict(), state)
    assert torch.equal(X, inputs) and torch.equal(generator, torch.get_rng_state())


def test_a_subset_keeps_the_datasets_indices():
    pair = models()
    found = compare(*pair, DataLoader(DATA, 8, sampler=SubsetRandomSampler(range(40, 65))))
    assert sorted(found.rows_to_label(65)) == [row for row in differing(pair) if row >= 40]
    with pytest.raises(ValueError, match="from 40 to 64"):
        found.with_labels({3: 0})


def test_one_logit_even_when_squeezed_against_two():
    one, two = nn.Linear(4, 1), nn.Linear(4, 2)
    found = compare(one, two, DATA, forward=lambda model, batch: model(batch[0]).squeeze())
    truth = two(X).argmax(1)
    gain = found.with_labels(dict(enumerate(truth))).gain
    assert gain == pytest.approx(((one(X)[:, 0] > 0) != truth).float().mean().item())


def test_hugging_face_models():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    pair = [
        BertForSequenceClassification(BertConfig(vocab_size=9, initializer_range=1.0, **sizes)).eval() for _ in range(2)
    ]
    inputs = {"input_ids": torch.randint(9, (30, 5)), "attention_mask": torch.ones(30, 5).tril(2).long()}
    rows = [{key: value[row] for key, value in inputs.items()} | {"labels": 99} for row in range(30)]
    assert compare(*pair, rows).rows_to_label() == compare(*(model(**inputs).logits for model in pair)).rows_to_label()
    pair[0].config.id2label, pair[1].config.id2label = {0: "bad", 1: "good"}, {0: "good", 1: "bad"}
    with pytest.raises(ValueError, match="same order"):
        compare(*pair, rows)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_model_runs_on_its_own_device():
    pair = models()
    expected = differing(pair)
    assert sorted(compare(pair[0].cuda(), pair[1], DATA).rows_to_label(65)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, X[:, :3]), "4 classes and `after` has 3"),
        ((nn.Linear(4, 3), nn.Linear(4, 5), DATA), "3 classes and `after` has 5"),
        ((X, X[:9]), "65 rows and `after` has 9"),
        ((X, X.index_fill(0, torch.tensor(7), torch.nan)), "not finite in 1 of 65 rows, first at position 7"),
        ((X[None], X[None]), "Per-token"),
        ((nn.Linear(4, 3), nn.Linear(4, 3), X.view(13, 5, 4)), "Per-token"),
        ((X[:0], X[:0]), "a row or more"),
        ((X.argmax(1), X.argmax(1)), "before the argmax"),
        ((X, X, DATA), "leave them out"),
        ((X, nn.Linear(4, 4)), "Tensor and Linear"),
        ((*models(),), "need a `target`"),
        ((*models(), []), "empty"),
        ((*models(), [{"x": X[0], "id": 0}]), "forward="),
        ((nn.Flatten(0), nn.Flatten(0), DATA), "must be one row"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(*arguments)


def test_a_sigmoids_output_is_warned_of():
    with pytest.warns(UserWarning, match="before the sigmoid"):
        compare(X[:, 0].sigmoid().numpy(), X[:, 1].numpy())
