"""FSDP2 on two real processes, over gloo on 127.0.0.1. They are launched once."""

import pytest
import torch

from tests import sharded


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sharded"))
        return sharded.launch(list(sharded.SCENARIOS))


def outcomes(two_ranks, name):
    found = [results[name] for results in two_ranks]
    if errors := [x for x in found if isinstance(x, str)]:
        pytest.fail("\n".join(errors), pytrace=False)
    return found


@pytest.mark.parametrize("name", sharded.LIKE_ONE_PROCESS)
def test_two_ranks_equal_one_process(two_ranks, name):
    reference = sharded.LIKE_ONE_PROCESS[name]()
    for found in outcomes(two_ranks, name):
        torch.testing.assert_close(found, reference, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", sharded.LIKE_DDP)
def test_what_depends_on_each_ranks_rows_equals_ddp(two_ranks, name):
    for found, reference in outcomes(two_ranks, name):
        torch.testing.assert_close(found, reference, atol=1e-5, rtol=0)


def test_gathering_in_bfloat16_stays_near_float32(two_ranks):
    reference = sharded.SCENARIOS["bfloat16"]()
    for found in outcomes(two_ranks, "bfloat16"):
        torch.testing.assert_close(found["model"], reference["model"], atol=0.02, rtol=0)


@pytest.mark.parametrize("words", sharded.REFUSED)
def test_every_rank_refuses_what_would_be_wrong(two_ranks, words):
    for results in two_ranks:
        assert words in results[words] and "Traceback" not in results[words]
