"""`batch_norm="joint"` shares BatchNorm's statistics between the domains, and nothing else."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.steps import XT, Stepping, X, assert_close, seen


def block(inputs=8):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))


@pytest.mark.parametrize("criterion", [F.cross_entropy, lambda z, y: -z.log_softmax(1).gather(1, y[:, None]).mean()])
def test_several_modules_with_code_between_them_equal_one_joint_batch(criterion):
    def logits(m, x):
        first = m.first(m.stem(x / 2)).mul_(3)
        return m.head(m.second(first.sin()) + m.second(first) + first)

    model = Stepping(
        lambda m, b: criterion(logits(m, b[0]), b[1]),
        stem=nn.Linear(6, 6),
        first=block(6),
        second=block(),
        head=nn.Linear(8, 3),
    )
    reference, rows = copy.deepcopy(model), []
    model.stem.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    for source, target in seen(model):
        joint = logits(reference, torch.cat([X, XT]))
        assert_close(torch.cat([source.logits, target.logits]), joint)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert set(rows) == {12, 10}


class Centring(nn.Module):
    def forward(self, rows):
        return rows - rows.mean(0)


class SometimesMixing(nn.Module):
    """As MixStyle does: only in training, and only on some batches."""

    def forward(self, rows):
        return rows + rows.flip(0) if self.training and torch.rand(()) < 0.9 else rows


class Penalising(nn.Module):
    def forward(self, rows):
        self.penalty = rows.abs().mean(1)
        return rows


@pytest.mark.parametrize("make", [Centring, SometimesMixing, Penalising])
def test_a_module_that_treats_its_rows_together_never_gets_both_domains(make):
    class Counting(make):
        def forward(self, rows):
            sizes.append(len(rows))
            return super().forward(rows)

    sizes = []
    net = nn.Sequential(block(6), Counting(), block(), nn.Linear(8, 3))
    model = Stepping(lambda m, b: F.cross_entropy(m.net(b[0]), b[1]), net=net)
    seen(model)
    assert 22 not in sizes
    assert net[2][1].num_batches_tracked == 3
    assert_close(net[0][1].running_mean, (1 - 0.9**3) * net[0][0](torch.cat([X, XT])).mean(0))


def test_a_network_that_is_safe_runs_once_a_step():
    class Counting(nn.Linear):
        def forward(self, rows):
            sizes.append(len(rows))
            return super().forward(rows)

    sizes = []
    model = Stepping(
        lambda m, b: F.cross_entropy(m.head(m.neck(m.trunk(b[0]))), b[1]),
        trunk=Counting(6, 8),
        neck=block(),
        head=nn.Linear(8, 3),
    )
    seen(model)
    # The first step's check reads each domain once, and so does the diagnosis; the source twice if they differ.
    assert [size for size in sizes if size > 5] in ([22, 12, 10, 10, 12, 22, 22], [22, 12, 10, 10, 12, 12, 22, 22])


def test_the_targets_pass_starts_outside_the_blocks_that_the_source_is_in():
    def step(m, batch):
        rows = m.first(batch[0])
        with torch.no_grad():
            gate = m.second(rows)
        return F.cross_entropy(m.head(m.third(rows * gate)), batch[1])

    model = Stepping(step, first=block(6), second=block(), third=block(), head=nn.Linear(8, 3))
    assert all(target.features.requires_grad for _, target in seen(model))


def test_other_shapes_fall_back_to_separate_batches_and_say_so():
    net = nn.Sequential(nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3))
    model = Stepping(lambda m, b: F.cross_entropy(m.net(b[0][:, None]), b[1]), net=net)
    with pytest.warns(UserWarning, match="their shapes differ.*fell back to batch_norm='target'"):
        steps = seen(model, target=(XT[:, :5],))
    assert_close(net[1].running_mean, net[0](XT[:, None, :5]).mean((0, 2)))
    assert_close(steps[-1][1].logits, net(XT[:, None, :5]))


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        (lambda x: x, 0),
        (lambda x: x / 2, 1),
        (lambda x: x.div_(2), 2),
        # The source's rows are left alone, and the target's are not.
        (lambda x: x / 9 if x.max() > 20 else x, 2),
    ],
)
def test_the_targets_passes_are_spared_only_where_the_step_does_nothing_to_its_rows(change, passes):
    calls = []

    def step(self, batch):
        calls.append(self.global_step)
        return F.cross_entropy(self.net(change(batch[0])), batch[1])

    model = Stepping(step, net=nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
    _, target = seen(model, target=(30 * XT,))[-1]
    assert_close(target.logits, model.net(torch.cat([change(X.clone()), change(30 * XT)]))[12:])
    assert calls.count(2) == 1 + passes


def test_a_slice_that_keeps_the_sources_rows_still_cuts_a_larger_target():
    model = Stepping(lambda self, batch: F.cross_entropy(self.net(batch[0])[:10], batch[1][:10]), net=block(6))
    model.net.append(nn.Linear(8, 3))
    assert [len(domain.logits) for domain in seen(model, (XT, torch.arange(10) % 3), (X,))[-1]] == [10, 10]
