"""Every wrong argument of the operators raises an error that names it."""

import contextlib
import random

import numpy as np
import pytest
import torch
from oracle import assert_same_output, operator_arguments, random_request

from ascend_sfa import InvalidArgumentError, lightning_indexer, sparse_attention

REQUEST = random_request(40, 0)
INDEXER, ATTENTION = operator_arguments(REQUEST)
OPERATORS = [(lightning_indexer, INDEXER), (sparse_attention, ATTENTION)]
TENSORS = [
    pytest.param(operator, arguments, name, id=f"{operator.__name__}-{name}")
    for operator, arguments in OPERATORS
    for name, value in arguments.items()
    if torch.is_tensor(value)
]


def shrunk_storage(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(4)
    return tensor


FAULTS = {
    "64-bit": lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.long(),
    "other kind": lambda tensor: tensor.int() if tensor.is_floating_point() else tensor.float(),
    "extra axis": lambda tensor: tensor[None, None],
    "scalar": lambda tensor: tensor.flatten()[0],
    "meta device": lambda tensor: tensor.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "shrunk storage": shrunk_storage,
    "list": torch.Tensor.tolist,
    "reversed": lambda tensor: tensor.numpy()[::-1],
    "byte-swapped": lambda tensor: tensor.numpy().astype(tensor.numpy().dtype.newbyteorder()),
    "unaligned": lambda tensor: np.frombuffer(
        b"\0" + tensor.numpy().tobytes(), tensor.numpy().dtype, offset=1
    ).reshape(tensor.shape),
}


def refused(operator, arguments, name, value):
    with pytest.raises(InvalidArgumentError) as caught:
        operator(**arguments | {name: value})
    return caught.value


@pytest.mark.parametrize(("operator", "arguments", "name"), TENSORS)
def test_a_wrong_tensor_is_named(operator, arguments, name):
    for fault, spoil in FAULTS.items():
        assert refused(operator, arguments, name, spoil(arguments[name])).field == name, fault


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weights", REQUEST.index_weights[1:]),
        ("key_cache", INDEXER["key_cache"][..., 1:]),
        ("key_cache", INDEXER["key_cache"].half()),
        ("key_cache", INDEXER["key_cache"].expand(-1, -1, 2, -1)),
        ("topk", 0),
        ("topk", -1),
        ("topk", 2**40),
        ("q_rope", REQUEST.q_rope[:, 1:]),
        ("latent_cache", ATTENTION["latent_cache"][..., 1:]),
        ("rope_cache", ATTENTION["rope_cache"][1:]),
        ("rope_cache", None),
        ("topk_indices", ATTENTION["topk_indices"][1:]),
        ("scale", float("nan")),
        ("block_table", [[1, 2, 3], [1, 2, 5]]),
        ("block_table", [[1, 2, 3], [1, -1, 3]]),
        ("block_table", [[1, 2, 3]]),
        ("cum_query_lens", [13, 41]),
        ("cum_query_lens", [13, 12]),
        ("cum_query_lens", [-1, 40]),
        ("seq_lens", [13, 49]),
        ("seq_lens", [-13, 40]),
        ("seq_lens", [13]),
    ],
)
def test_a_wrong_size_or_entry_is_named(name, value):
    value = torch.tensor(value, dtype=torch.int32) if isinstance(value, list) else value
    errors = [refused(operator, given, name, value) for operator, given in OPERATORS if name in given]
    assert {error.field for error in errors} == {name}
    assert_same_output(sparse_attention(**ATTENTION), REQUEST.out)


def test_random_tables_never_reach_unchecked_memory():
    rng, accepted = random.Random(0), 0
    for _ in range(400):
        operator, arguments = rng.choice(OPERATORS)
        name = rng.choice(
            [
                name
                for name in ("block_table", "cum_query_lens", "seq_lens", "topk_indices")
                if name in arguments
            ]
        )
        value = arguments[name].clone()
        value.view(-1)[rng.randrange(value.numel())] = rng.choice([-(2**31), -2, 0, 1, 4, 5, 47, 2**31 - 1])
        with contextlib.suppress(InvalidArgumentError):
            assert len(operator(**arguments | {name: value})) == 40
            accepted += 1
    assert 0 < accepted < 400
