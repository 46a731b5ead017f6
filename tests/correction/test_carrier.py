"""Whatever the head is like, the model that is saved predicts the target's balance."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from lightning_ctc import AdaptationLoss, DomainAdaptation, adapt_model
from tests.helpers import Adam, blobs, fit, loader, without_verdicts

EVEN, UNEVEN = blobs([300] * 3, spread=2.0), blobs([100, 200, 600], spread=2.0)
X = blobs([630, 180, 90], spread=2.0, seed=1)[0]
PRIOR = torch.tensor([0.7, 0.2, 0.1])


class Net(Adam):
    """`predict(self, x)` is what the user ships, and `for_loss` what their step then does to it."""

    def __init__(self, predict, for_loss=lambda logits: logits, **layers):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.predict, self.for_loss = predict, for_loss
        for name, layer in ({"head": nn.Linear(16, 3)} | layers).items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.predict(self, x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.for_loss(self(batch[0])), batch[1])


def usual(m, x):
    return m.head(m.backbone(x))


def train(model, source=EVEN, **options):
    adapt = DomainAdaptation(loader(X, batch_size=90), **options)
    fit(model, adapt, source=loader(*source, batch_size=90), max_steps=100)
    return adapt


def assert_suits_the_target(logits):
    """An uncorrected model is about 0.2 off."""
    assert (logits.softmax(1).mean(0) - PRIOR).abs().max() < 0.08


HEADS = {
    "no bias": lambda: Net(usual, head=nn.Linear(16, 3, bias=False)),
    "functional": lambda: Net(lambda m, x: F.linear(m.backbone(x), m.head.weight, m.head.bias)),
    "cosine": lambda: Net(lambda m, x: 8 * F.normalize(m.backbone(x)) @ F.normalize(m.head.weight).T),
    "weight norm": lambda: Net(usual, head=nn.utils.parametrizations.weight_norm(nn.Linear(16, 3, bias=False))),
    "tied": lambda: Net(
        lambda m, x: m.neck(m.backbone(x @ m.head.weight[:, :6].T @ m.head.weight[:, :6] + x)) @ m.head.weight.T,
        neck=nn.Linear(16, 16),
    ),
    "sliced": lambda: Net(lambda m, x: usual(m, x)[:, 2:], head=nn.Linear(16, 5)),
    "log-softmax": lambda: Net(lambda m, x: usual(m, x).log_softmax(1)),
}


@pytest.mark.parametrize("name", HEADS)
def test_each_kind_of_head(name):
    model = HEADS[name]()
    assert train(model).diagnosis.action == "correct"
    assert_suits_the_target(model(X))


def test_labels_leave_fitted_weights_as_they_are_and_adjust_logits_adds_the_rest():
    model = HEADS["no bias"]()
    adapt, earlier = train(model), model.head.weight.detach().clone()
    with pytest.warns(UserWarning, match="adjust_logits"):
        adapt.add_labels(dict.fromkeys(adapt.rows_to_label(), 2))
    assert model.head.weight.equal(earlier)
    assert adapt.adjust_logits(model(X)).softmax(1).mean(0)[2] > 0.25


@pytest.mark.parametrize("is_in_the_step", [True, False])
def test_a_log_prior_that_is_added_for_the_loss_alone_or_in_the_model(is_in_the_step):
    prior = (UNEVEN[1].bincount() / 900).log()
    model = Net(usual, lambda z: z + prior) if is_in_the_step else Net(lambda m, x: usual(m, x) + prior)
    train(model, UNEVEN)
    assert_suits_the_target(model(X))


@pytest.mark.parametrize(
    "layers",
    [{"target_modules": ["0"], "modules_to_save": ["2"]}, {"target_modules": "all-linear"}, {"target_modules": ["0"]}],
)
def test_a_saved_lora_adapter_is_the_adapted_model(layers):
    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))

    model = Net(lambda m, x: m.net(x), net=peft.get_peft_model(base(), peft.LoraConfig(r=4, **layers)))
    train(model)
    model.net.save_pretrained("adapter")
    assert_suits_the_target(peft.PeftModel.from_pretrained(base(), "adapter")(X))


def test_adapt_model_on_a_model_that_ends_in_a_softmax():
    model, source = Net(usual), loader(*EVEN, batch_size=90)
    fit(model, source=source, max_steps=100)
    with without_verdicts():
        net = nn.Sequential(model.backbone, model.head, nn.Softmax(1))
        result = adapt_model(net, loader(X, batch_size=90), source=source, progress_bar=False)
    assert_suits_the_target(result.model(X).log())


@pytest.mark.parametrize("is_typed", [False, True])
def test_batches_of_graphs(is_typed):
    def graph(row, size, label):
        ring = torch.stack([torch.arange(size), torch.arange(size).roll(1)])
        label = {} if label is None else {"y": label[None]}
        if not is_typed:
            return Data(row.repeat(size, 1), ring, **label)
        return HeteroData({"atom": {"x": row.repeat(size, 1)}, ("atom", "to", "atom"): {"edge_index": ring}}, **label)

    def graphs(rows, labels=None):
        return [graph(row, 3 + i % 4, None if labels is None else labels[i]) for i, row in enumerate(rows)]

    class OnGraphs(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch), batch.y)

    def predict(m, batch):
        nodes, edges = (batch["atom"], batch["to"]) if is_typed else (batch, batch)
        return m.head(global_mean_pool(m.conv(nodes.x, edges.edge_index).relu(), nodes.batch, batch.num_graphs))

    model, target = OnGraphs(predict, conv=GCNConv(6, 16)), graphs(X)
    fit(model, DomainAdaptation(GraphLoader(target, 70)), source=GraphLoader(graphs(*EVEN), 90), max_steps=40)
    assert_suits_the_target(model(Batch.from_data_list(target)))


def test_a_decoder_is_aligned_at_the_token_that_it_classifies():
    class Noting(AdaptationLoss):
        def compute(self, source, target, context):
            seen.append(target.features)
            return {"nothing": 0 * target.features.sum()}

    class Decoder(Net):
        def training_step(self, batch, batch_idx):
            return self.net(**batch).loss

    sizes = {
        "vocab_size": 30,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    net = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(num_labels=3, pad_token_id=0, **sizes))
    lengths, seen = torch.randint(2, 10, (2, 12)), []
    masks = (torch.arange(9) < lengths[..., None]).long()
    source, target = ({"input_ids": torch.randint(3, 30, (12, 9)) * mask, "attention_mask": mask} for mask in masks)
    expected = net.model(**target).last_hidden_state[range(12), lengths[1] - 1]
    source, target = (torch.utils.data.DataLoader([x], None) for x in (source | {"labels": EVEN[1][:12]}, target))
    fit(Decoder(None, net=net), DomainAdaptation(target, losses=[Noting()], prior=None), source=source, max_steps=1)
    torch.testing.assert_close(seen[0], expected)


def test_a_step_that_does_not_read_its_batch_is_refused():
    class Stashing(Adam):
        def on_train_batch_start(self, batch, batch_idx):
            self.stash = batch

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(self.stash[0]), batch[1])

    with pytest.raises(RuntimeError, match=r"does not reach the model.*`forward="):
        fit(Stashing(), DomainAdaptation(loader(X)))
