import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from lightning_ctc.data.sample import sample_batches
from tests.data.test_stream import LOADERS


def rows(loader, most, rank=0, ranks=1):
    return [row for batch in sample_batches(loader, most, 5, rank, ranks, is_shared=True) for row in batch.tolist()]


@pytest.mark.parametrize("kind", LOADERS)
def test_the_ranks_together_see_each_row_once_and_draw_no_random_number(kind):
    loader, state = LOADERS[kind](), torch.get_rng_state()
    assert sorted(rows(loader, 99, 0, 2) + rows(loader, 99, 1, 2)) == list(range(24))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sample_is_spread_over_the_dataset_and_the_same_on_any_number_of_ranks():
    alone = rows(DataLoader(range(1000), 8), 21)
    shards = [DataLoader(range(1000), 4, sampler=DistributedSampler(range(1000), 2, rank)) for rank in (0, 1)]
    assert len(alone) == 21 and max(alone) > 500
    assert sorted(alone) == sorted(rows(shards[0], 21, 0, 2) + rows(shards[1], 21, 1, 2))


def test_a_samplers_own_generator_is_left_as_it_was_and_repeats_are_dropped():
    generator = torch.Generator().manual_seed(1)
    state, sampler = generator.get_state(), WeightedRandomSampler([1, 1, 0, 1], 50, generator=generator)
    assert sorted(rows(DataLoader(range(4), 2, sampler=sampler), 99)) == [0, 1, 3]
    assert torch.equal(generator.get_state(), state)
