"""The target is computed as the source is, and the logits and labels are those that the loss uses."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ctc import DomainAdaptation
from lightning_ctc._batches import tensors
from tests.capture.steps import XT, Stepping, X, Y, as_one_batch, assert_close, in_order, seen
from tests.helpers import blobs, fit, loader

SITE = torch.arange(12) % 2


def parts(step, width=3, **more):
    return Stepping(step, body=nn.Sequential(nn.Linear(6, 8), nn.Tanh()), head=nn.Linear(8, width), **more)


def net(m, x):
    return m.head(m.body(x))


def frozen_body(m, x):
    with torch.no_grad():
        features = m.body(x)
    return m.head(features)


def after_other_rows(m, x):
    m.head(torch.ones(5, 8))
    return net(m, x)


#: Each maps a model and inputs to the logits, and to the features.
LOGITS = {
    "scaled input": (lambda m, x: net(m, x / 255 - 0.5), lambda m, x: m.body(x / 255 - 0.5)),
    "through numpy": (lambda m, x: net(m, torch.from_numpy(x.numpy() * 2)), lambda m, x: m.body(2 * x)),
    "temperature": (lambda m, x: m.head(F.normalize(m.body(x))) / 0.05, lambda m, x: F.normalize(m.body(x))),
    "frozen body": (frozen_body, lambda m, x: m.body(x)),
    "head on other rows first": (after_other_rows, lambda m, x: m.body(x)),
    "mean of two views": (lambda m, x: (net(m, x) + net(m, -x)) / 2, lambda m, x: (m.body(x) + m.body(-x)) / 2),
    "half of stacked views": (lambda m, x: net(m, torch.cat([-x, x]))[len(x) :], lambda m, x: m.body(x)),
    "mean over crops": (
        lambda m, x: net(m, torch.stack([x, 2 * x], 1).flatten(0, 1)).view(-1, 2, 3).mean(1),
        lambda m, x: (m.body(x) + m.body(2 * x)) / 2,
    ),
    "mean over tokens": (
        lambda m, x: net(m, torch.stack([x, 2 * x], 1)).mean(1),
        lambda m, x: (m.body(x) + m.body(2 * x)) / 2,
    ),
    "unsorted after the head": (lambda m, x: net(m, x.flip(0)).flip(0), lambda m, x: m.body(x)),
    "cosine head": (
        lambda m, x: 9 * F.linear(F.normalize(m.body(x)), F.normalize(m.head.weight)),
        lambda m, x: F.normalize(m.body(x)),
    ),
    "prototypes": (lambda m, x: -torch.cdist(m.body(x), m.head.weight), lambda m, x: m.body(x)),
}


@pytest.mark.parametrize("name", LOGITS)
def test_logits_and_features_equal_the_same_function_by_hand(name):
    logits, features = LOGITS[name]
    model = parts(lambda m, b: F.cross_entropy(logits(m, b[0]), b[1]))
    for source, target in seen(model):
        for domain, x in ((source, X), (target, XT)):
            assert_close(domain.logits, logits(model, x))
            assert_close(domain.features, features(model, x))
        assert torch.equal(source.labels, Y)


def by_hand(logits, labels):
    return -logits.log_softmax(1)[torch.arange(len(labels)), labels].mean()


def focal(logits, labels):
    errors = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-errors).exp()) ** 2 * errors).mean()


CRITERIA = {
    "module": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.1),
    "keywords": lambda z, y: F.cross_entropy(target=y, input=z),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(1), y),
    "margin": F.multi_margin_loss,
    "focal": focal,
    "by hand": by_hand,
    "squared error": lambda z, y: F.mse_loss(z.softmax(1), F.one_hot(y, 3).float()),
    "changed in place": lambda z, y: F.cross_entropy(z, y).mul_(2),
    "after distillation": lambda z, y: F.cross_entropy(z, X[: len(z), :3].softmax(1)) + F.cross_entropy(z, y),
    "after a logged loss": lambda z, y: (F.cross_entropy(2 * z, 2 - y), F.cross_entropy(z, y))[1],
}


@pytest.mark.parametrize("name", CRITERIA)
def test_every_loss_gives_its_own_labels_and_not_the_site_column(name):
    model = parts(lambda m, b: CRITERIA[name](net(m, b[0]), b[2]))
    for source, target in seen(model, (X, SITE, Y), (XT, SITE[:10])):
        assert_close(target.logits.softmax(1), net(model, XT).softmax(1))
        assert torch.equal(source.labels if source.labels.ndim == 1 else source.labels.argmax(1), Y)


def test_probabilities_of_a_binary_head_become_logits_again():
    model = parts(lambda m, b: F.binary_cross_entropy(net(m, b[0]).sigmoid()[:, 0], (b[1] > 0).float()), width=1)
    for source, target in seen(model):
        assert_close(target.logits[:, 1:], net(model, XT))
        assert torch.equal(source.labels[:, 1], (Y > 0).float())


def test_labels_that_the_step_makes_and_its_ignore_index():
    model = parts(lambda m, b: F.cross_entropy(net(m, b[0]), b[1] - 1, ignore_index=2))
    for source, _ in seen(model, (X, Y + 1)):
        assert torch.equal(source.labels, Y.where(Y != 2, -100))


def test_labels_that_come_as_names():
    model = parts(lambda m, b: F.cross_entropy(net(m, b["x"]), torch.tensor(["abc".index(n) for n in b["name"]])))
    for source, target in seen(model, {"x": X, "name": ["abc"[y] for y in Y]}, {"x": XT}):
        assert torch.equal(source.labels, Y)
        assert_close(target.logits, net(model, XT))


@pytest.mark.parametrize("is_before_the_head", [False, True])
def test_rows_that_are_dropped_by_their_labels_are_dropped_from_the_source_alone(is_before_the_head):
    def step(m, b):
        kept = b[1] >= 0
        return F.cross_entropy(net(m, b[0][kept]) if is_before_the_head else net(m, b[0])[kept], b[1][kept])

    model = parts(step)
    for source, target in seen(model, (X, Y.where(SITE == 0, -1))):
        assert torch.equal(source.labels, Y[::2])
        assert_close(source.features, model.body(X[::2]))
        assert_close(target.logits, net(model, XT))


@pytest.mark.parametrize("criterion", [F.cross_entropy, by_hand])
def test_rows_that_are_sorted_keep_their_labels(criterion):
    def step(m, b):
        order = b[0][:, 0].argsort()
        return criterion(net(m, b[0][order]), b[1][order])

    for source, _ in seen(parts(step)):
        expected = Y[X[:, 0].argsort()]
        assert_close(source.labels, expected if criterion is F.cross_entropy else F.one_hot(expected).float())


def mixup(criterion, chance=1.0):
    def step(m, b):
        (x, y), share, order = b, torch.rand(()), torch.randperm(len(b[1]))
        if m.global_step % round(1 / chance) < 1 / chance - 1:
            m.acted_on.append(y)
            return criterion(net(m, x), y)
        logits = net(m, share * x + (1 - share) * x[order])
        loss = share * criterion(logits, y) + (1 - share) * criterion(logits, y[order])
        m.acted_on.append(share * F.one_hot(y, 3) + (1 - share) * F.one_hot(y[order], 3))
        return loss

    return step


@pytest.mark.parametrize(("criterion", "chance"), [(F.cross_entropy, 1), (F.cross_entropy, 0.5), (by_hand, 1)])
def test_mixup_gives_the_labels_that_the_loss_acted_on(criterion, chance):
    model = parts(mixup(criterion, chance), acted_on=[])
    for (source, _), expected in zip(seen(model, steps=4), model.acted_on, strict=True):
        assert_close(source.labels, expected)


@pytest.mark.parametrize("losses", [None, []])
def test_the_prior_survives_mixup(losses):
    model = parts(mixup(F.cross_entropy), lr=0.1, acted_on=[])
    adapt = DomainAdaptation(loader(blobs([420, 120, 60], seed=1)[0], batch_size=60), losses=losses)
    fit(model, adapt, source=loader(*blobs([200] * 3), batch_size=60), max_steps=200)
    assert (adapt.target_prior - torch.tensor([0.7, 0.2, 0.1])).abs().sum() < 0.1


def test_the_class_head_is_told_from_a_site_head_a_decoder_and_a_contrastive_loss():
    def step(m, b):
        features = m.body(b["x"])
        others = F.cross_entropy(m.site(features), b["site"]) + F.mse_loss(m.decoder(features), b["x"])
        others = others + F.cross_entropy(features @ features.T, torch.arange(len(features)))
        return others + F.cross_entropy(m.out(features), b["label"])

    model = Stepping(step, body=nn.Linear(6, 8), site=nn.Linear(8, 3), decoder=nn.Linear(8, 6), out=nn.Linear(8, 3))
    for source, target in seen(model, {"x": X, "site": SITE, "label": Y}, {"x": XT}):
        assert torch.equal(source.labels, Y)
        assert_close(target.logits, model.out(model.body(XT)))


@pytest.mark.parametrize("by_backward", [False, True])
def test_an_adversarial_step_gives_its_clean_logits(by_backward):
    def step(m, b):
        x = b[0].clone().requires_grad_()
        attack = F.cross_entropy(net(m, x), b[1])
        if by_backward:
            attack.backward()
        direction = (x.grad if by_backward else torch.autograd.grad(attack, x)[0]).sign()
        return F.cross_entropy(net(m, b[0]), b[1]) + F.cross_entropy(net(m, b[0] + direction), b[1])

    model = parts(step)
    for _, target in seen(model):
        assert_close(target.logits, net(model, XT))


def test_a_margin_after_the_head_leaves_its_output_as_the_logits():
    model = parts(lambda m, b: F.cross_entropy(net(m, b[0]) - 0.5 * m.global_step * F.one_hot(b[1], 3), b[1]))
    for source, target in seen(model):
        assert_close(source.logits, net(model, X))
        assert_close(target.logits, net(model, XT))


class Margin(nn.Module):
    def __init__(self, read=lambda labels: labels):
        super().__init__()
        self.weight, self.read = nn.Parameter(torch.randn(3, 8)), read

    def forward(self, features, labels=None):
        logits = features @ self.weight.T
        return logits if labels is None else logits - F.one_hot(self.read(labels), 3)


@pytest.mark.parametrize("read", [lambda labels: labels, lambda labels: torch.tensor(labels.tolist())])
@pytest.mark.parametrize("target", [(XT,), (XT, Y[:10])])
def test_a_head_that_takes_the_labels_is_refused_by_name_and_forward_mends_it(read, target):
    model = Stepping(
        lambda m, b: F.cross_entropy(m.head(m.body(b[0]), b[1]), b[1]), body=nn.Linear(6, 8), head=Margin(read)
    )
    with pytest.raises(ValueError, match=r"labels, batch\[1\], reach .* 'head', as with a margin head.*`forward="):
        seen(model, target=target)
    assert_close(seen(model, target=target, forward=lambda m, b: net(m, b[0]))[-1][1].logits, net(model, XT))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, extra: x * extra[:, None],
        lambda x, extra: x * torch.tensor(extra.tolist())[:, None],
        lambda x, extra: x + torch.eye(6)[extra],
        lambda x, extra: x[extra],
    ],
)
@pytest.mark.parametrize("extra", [SITE, torch.ones(12).long()])
def test_an_input_that_the_target_lacks_is_named(use, extra):
    model = parts(lambda m, b: F.cross_entropy(net(m, use(b["x"], b["extra"])), b["y"]))
    with pytest.raises(ValueError, match=r"batch\['extra'\], which the target's batches lack"):
        seen(model, {"x": X, "extra": extra, "y": Y}, {"x": XT})


def test_entries_that_only_the_loss_or_a_log_reads_may_be_lacking():
    def step(m, b):
        m.log("longest", float(max(map(len, b["path"]))) + b["weight"].sum().item())
        return (b["weight"] * F.cross_entropy(net(m, b["x"]), b["y"], reduction="none")).mean()

    model, source = parts(step), {"path": [str(row) for row in range(12)], "weight": torch.rand(12), "x": X, "y": Y}
    assert_close(seen(model, source, {"x": XT})[-1][1].logits, net(model, XT))


def test_a_loss_by_hand_with_two_possible_labels_asks_for_them():
    model = parts(lambda m, b: by_hand(net(m, b[0]), b[2]) * b[1].float().mean())
    with pytest.raises(ValueError, match=r"batch\[1\] and batch\[2\] could each be its labels.*`labels="):
        seen(model, (X, SITE, Y))
    assert torch.equal(seen(model, (X, SITE, Y), labels=lambda batch: batch[2])[-1][0].labels, Y)


def test_a_step_may_change_to_a_loss_by_hand():
    model = parts(lambda m, b: (by_hand if m.global_step else F.cross_entropy)(net(m, b[0]), b[1]))
    for source, target in seen(model):
        assert torch.equal(source.labels, Y)
        assert_close(target.logits, net(model, XT))


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_the_targets_labels_may_be_anything(norm):
    def step(m, b):
        labels = F.one_hot(b[1], 3).float()
        return F.cross_entropy(m.head(m.norm(m.body(b[0]))), labels)

    model = parts(step, norm=norm(8))
    with_labels, without = seen(model, target=(XT, torch.full((10,), -1))), seen(model)
    for first, second in zip(with_labels, without, strict=True):
        assert_close(first[1].logits, second[1].logits)


def test_transfer_hooks_get_the_target_in_the_sources_layout():
    model = parts(lambda m, b: F.cross_entropy(net(m, b.pop("x")), b.pop("y")))
    model.on_before_batch_transfer = lambda batch, _: [batch[0].mul_(2), batch[1].sub_(1)]
    model.on_after_batch_transfer = lambda batch, _: {"x": batch[0] + 1, "y": F.one_hot(batch[1], 3).float()}
    for _, target in seen(model, (X, Y + 1)):
        assert_close(target.logits, net(model, 2 * XT + 1))


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    y: torch.Tensor | None = None


class Tagged(torch.Tensor):
    """Like MONAI's, it carries metadata through every operation."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tagged):
            result.meta = {"spacing": object()}
        return result


BATCHES = {
    "dataclass": (Sample(X, Y), Sample(XT), lambda b: (b.x, b.y)),
    "subclass": ([X.as_subclass(Tagged), Y.as_subclass(Tagged)], [XT.as_subclass(Tagged)], lambda b: b),
    "ragged": ([list(X), Y], [list(XT)], lambda b: (torch.stack(b[0]), b[1])),
    "nested": ([{"a": X, "b": -X}, Y], [{"b": -XT, "a": XT}], lambda b: ((b[0]["a"] - b[0]["b"]) / 2, b[1])),
    "labels between inputs": ([X / 2, Y, X / 2], [XT / 4, 3 * XT / 4], lambda b: (b[0] + b[2], b[1])),
    "labels first": ([Y, X], XT, lambda b: b[::-1]),
}


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("norm", [False, True])
def test_batches_of_every_layout(name, norm):
    def step(m, batch):
        x, y = unpack(batch)
        return F.cross_entropy(m.head(m.norm(m.body(x))), y)

    source, target, unpack = BATCHES[name]
    model = parts(step, norm=nn.BatchNorm1d(8) if norm else nn.Identity())
    for found in seen(model, as_one_batch(source), as_one_batch(target)):
        assert_close(found[1].logits, model.head(model.norm(model.body(torch.cat([X, XT]))))[12:])
        assert {type(x) for domain in found for x in domain if x is not None} == {torch.Tensor}


def test_no_tensor_subclass_reaches_the_checkpoint():
    source, target, _ = BATCHES["subclass"]
    adapt = DomainAdaptation(as_one_batch(target))
    fit(parts(lambda m, b: F.cross_entropy(net(m, b[0]), b[1])), adapt, source=as_one_batch(source))
    assert {type(x) for x in tensors(adapt.state_dict())} == {torch.Tensor}


def test_scripted_and_lazy_modules():
    layers = {"body": torch.jit.script(nn.Linear(6, 8)), "norm": nn.LazyBatchNorm1d(), "head": nn.LazyLinear(3)}
    model = Stepping(lambda m, b: F.cross_entropy(m.head(m.norm(m.body(b[0]))), b[1]), **layers)
    for _, target in seen(model):
        assert_close(target.logits, model.head(model.norm(model.body(torch.cat([X, XT]))))[12:])


def test_a_frozen_backbone_is_not_trained_by_our_losses():
    model = parts(lambda m, b: F.cross_entropy(frozen_body(m, b[0]), b[1]), lr=0.1)
    body, head = model.body[0].weight.clone(), model.head.weight.clone()
    fit(model, DomainAdaptation(in_order((XT,))), source=in_order((X, Y)))
    assert torch.equal(model.body[0].weight, body) and not torch.equal(model.head.weight, head)


def test_a_step_that_skips_the_target_is_an_error():
    model = parts(lambda m, b: F.cross_entropy(net(m, b[0]), b[1]) if len(b[0]) == 12 else None)
    with pytest.raises(RuntimeError, match="did not reach the head 'head'"):
        seen(model)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_the_target_starts_from_the_state_that_the_source_did(norm):
    def step(m, b):
        m.calls += 1
        m.offset.add_(0.5)
        loss = F.cross_entropy(m.head(m.norm(m.body(b[0] + m.offset))) * m.calls / m.temperature, b[1])
        m.temperature *= 0.5
        return loss

    model = parts(step, norm=norm(8), calls=0, temperature=1.0, offset=torch.zeros(()))
    for index, (_, target) in enumerate(seen(model), 1):
        expected = model.head(model.norm(model.body(torch.cat([X, XT]) + index / 2))) * index * 2 ** (index - 1)
        assert_close(target.logits, expected[12:])


def test_a_margin_that_begins_later_is_refused_then():
    def step(m, b):
        return F.cross_entropy(m.head(m.body(b[0]), b[1] if m.global_step > 20 else None), b[1])

    with pytest.raises(ValueError, match="as with a margin head"):
        seen(Stepping(step, body=nn.Linear(6, 8), head=Margin()), steps=40)
