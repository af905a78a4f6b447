"""What verify mode takes for a mismatch, on scores that are known by construction."""

import pytest
import torch

from ascend_sfa.vllm._compare import IndexerInputs, compare_outputs, compare_selections

# One query at position 5, with one head of one value. Keys 1 and 2 tie, and key 3 is a rounding error away.
SCORES = [9.0, 4.0, 4.0, 4.0001, 1.0, 0.5, 7.0]


def compare(ours, stock, int8=False):
    keys = torch.zeros(2, 128, 1, 1)
    keys[1, : len(SCORES), 0, 0] = torch.tensor(SCORES)
    one = torch.ones(1, 1, 1)
    rest = {"weights": one[0], "block_table": torch.tensor([[1]]), "token_rows": torch.tensor([0])}
    rest["positions"] = torch.tensor([5])
    if int8:
        inputs = IndexerInputs(
            one.char(), one[0].half(), cache=(torch.ones_like(keys).char(), keys.half()), **rest
        )
    else:
        inputs = IndexerInputs(one, None, cache=(keys,), **rest)
    return compare_selections(torch.tensor([[ours]]).int(), torch.tensor([[stock]]).int(), inputs)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("ours", "common"), [([1, 0], 2), ([0, 2], 1), ([3, 0], 1)])
def test_order_ties_and_rounding_are_no_mismatch(ours, common, int8):
    assert compare(ours, [0, 1], int8) == (common, 2, None)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    "wrong", [[0, 4], [1, 2], [0, -1], [0, 0], [0, 6]], ids=["worse", "best lost", "short", "twice", "future"]
)
def test_any_other_difference_is_one_on_either_side(wrong, int8):
    assert compare(wrong, [0, 1], int8)[2].token == 0
    assert compare([0, 1], wrong, int8)[2].token == 0


@pytest.mark.parametrize("spoilt", [1.1, float("nan"), float("inf")])
def test_outputs_may_differ_by_their_last_places_only(spoilt):
    stock = torch.ones(3, 2, 4, dtype=torch.bfloat16)
    ours = stock + 2**-7
    assert compare_outputs(ours, stock) == (2**-7, None)
    ours[1, 1, 2] = spoilt
    assert compare_outputs(ours, stock)[1].token == 1
