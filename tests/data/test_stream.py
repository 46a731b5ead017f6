import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler, TensorDataset

from lightning_ctc import DomainAdaptation
from lightning_ctc.data.stream import TargetStream
from tests.helpers import Model, assert_same_weights, fit, target_loader, target_rows


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


LOADERS = {
    "plain": lambda: DataLoader(range(24), 4),
    "workers": lambda: DataLoader(range(24), 4, shuffle=True, num_workers=1),
    "sampler": lambda: DataLoader(range(99), 4, sampler=SubsetRandomSampler(range(24), torch.Generator())),
    "batch sampler": lambda: DataLoader(range(99), batch_sampler=torch.arange(24).view(6, 4).tolist()),
    "iterable": lambda: DataLoader(Rows(range(24)), 4),
}


def take(loader, count, rank=0, ranks=1, position=(0, 0)):
    stream = TargetStream(loader, 5, rank, ranks, position)
    batches = [next(stream).tolist() for _ in range(count)]
    # Left to the garbage collector, each worker takes five seconds to stop.
    stream.close()
    return batches, stream.position


@pytest.mark.parametrize("kind", LOADERS)
def test_shards_are_disjoint_cover_each_pass_and_change_between_passes(kind):
    first, second = (torch.tensor(take(LOADERS[kind](), 6, rank, 2)[0]).view(2, 12).tolist() for rank in (0, 1))
    for index in (0, 1):
        assert sorted(first[index] + second[index]) == list(range(24))
    assert first[0] != first[1] or kind == "batch sampler"


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("done", [2, 6])
def test_a_stream_resumes_where_it_was(kind, done):
    whole = take(LOADERS[kind](), 14)[0]
    assert take(LOADERS[kind](), 14 - done, position=take(LOADERS[kind](), done)[1])[0] == whole[done:]


@pytest.mark.parametrize("order", [[3, 0, 2], [-1, 0, 2], torch.tensor([3, 0, 2])])
def test_plain_tensors_give_the_batch_that_their_loader_would(order):
    loader = DataLoader(TensorDataset(torch.randn(4, 2), torch.arange(4)), 3, sampler=order)
    torch.testing.assert_close(next(TargetStream(loader, 5, 0, 1, (0, 0))), next(iter(loader)))


def test_resuming_with_more_ranks_finishes_the_same_pass():
    seen, position = take(LOADERS["plain"](), 2)
    seen += [batch for rank in (0, 1) for batch in take(LOADERS["plain"](), 2, rank, 2, position)[0]]
    assert sorted(torch.tensor(seen).flatten().tolist()) == list(range(24))


def test_a_distributed_sampler_is_not_sharded_twice_and_collate_is_kept():
    sampler = DistributedSampler(range(24), 2, 1)
    batches = take(DataLoader(range(24), 4, sampler=sampler, collate_fn=lambda rows: -torch.tensor(rows)), 6, 1, 2)[0]
    assert (-torch.tensor(batches[3:])).flatten().tolist() == list(sampler)
    assert sampler.epoch == 1


def test_targets_that_cannot_supply_batches_are_named():
    with pytest.raises(ValueError, match="only once"):
        take(DataLoader(Rows(iter(range(8))), 4), 3)
    with pytest.raises(ValueError, match="too few for 4 ranks"):
        take(DataLoader(range(3), 4), 1, 0, 4)


def test_an_iterable_dataset_trains_like_a_loader():
    model, reference = Model(norm=True), Model(norm=True)
    fit(model, DomainAdaptation(Rows(target_rows()), batch_size=12))
    fit(reference, DomainAdaptation(target_loader()))
    assert_same_weights(model, reference)


def test_a_stop_iteration_from_the_dataset_is_not_the_end_of_an_epoch():
    broken = DataLoader(range(24), 12, collate_fn=lambda rows: next(iter([])))
    with pytest.raises(RuntimeError, match="target's dataset or collate function raised StopIteration"):
        fit(Model(), DomainAdaptation(broken))
