"""The two operators on the CPU."""

import multiprocessing
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from oracle import (
    FIXTURES,
    assert_same_output,
    assert_same_selection,
    attend,
    fixture,
    operator_arguments,
    paged,
    quantized,
    random_request,
    select,
)

from ascend_sfa import InvalidArgumentError, lightning_indexer, set_num_threads, sparse_attention


def each_tensor(arguments, change):
    return {name: change(value) if torch.is_tensor(value) else value for name, value in arguments.items()}


def check_both(request, change=lambda tensor: tensor):
    indexer, attention = (each_tensor(arguments, change) for arguments in operator_arguments(request))
    topk, out = lightning_indexer(**indexer), sparse_attention(**attention)
    assert type(topk) is type(out) is type(indexer["q"])
    assert topk.shape == (len(request.topk), 1, request.topk.shape[1])
    assert out.dtype == attention["q_nope"].dtype
    assert_same_selection(topk, request.topk)
    assert_same_output(out, request.out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FIXTURES)
def test_results_match_transformers(name, dtype):
    check_both(fixture(name, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_numpy_in_gives_numpy_out(dtype):
    def read_only(tensor):
        array = tensor.numpy()
        array.flags.writeable = False
        return array

    check_both(random_request(70, 1, dtype=dtype), read_only)


def test_numpy_holds_bfloat16_through_ml_dtypes():
    request = random_request(70, 1, dtype=torch.bfloat16)

    def as_numpy(tensor):
        return (
            tensor.float().numpy().astype(ml_dtypes.bfloat16)
            if tensor.is_floating_point()
            else tensor.numpy()
        )

    out = sparse_attention(**each_tensor(operator_arguments(request)[1], as_numpy))
    assert out.dtype == ml_dtypes.bfloat16
    assert_same_output(torch.from_numpy(out.astype(np.float32)).bfloat16(), request.out)


def reversed_axes(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def inside_wider_rows(tensor):
    return torch.nn.functional.pad(tensor, (1, 2), value=99)[..., 1:-2]


def every_other_element(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize("library", [lambda tensor: tensor, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("strided", [reversed_axes, inside_wider_rows, every_other_element])
def test_strided_arguments_are_read_in_place(strided, library):
    check_both(random_request(70, 2), lambda tensor: library(strided(tensor)))


def test_a_strided_cache_is_not_copied():
    request = random_request(20, 3)
    arguments = each_tensor(operator_arguments(request)[1], torch.Tensor.numpy)
    both = np.zeros((4096, 16, 1, 128 + 16), np.float32)
    pages = len(arguments["latent_cache"])
    both[:pages] = np.concatenate([arguments["latent_cache"], arguments["rope_cache"]], -1)
    tracemalloc.start()
    out = sparse_attention(**arguments | {"latent_cache": both[..., :128], "rope_cache": both[..., 128:]})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert out.nbytes <= peak < both.nbytes / 100
    assert_same_output(out, request.out)


def test_the_log_sum_exp_comes_second():
    request = random_request(40, 4)
    out, lse = sparse_attention(**operator_arguments(request)[1], return_lse=True)
    assert_same_output(out, request.out)
    assert_same_output(lse, attend(request, request.topk)[1])


def test_only_the_causal_rule_drops_later_keys():
    request = random_request(30, 5)
    _, arguments = operator_arguments(request)
    chosen = torch.tensor([[0, 29]], dtype=torch.int32).expand(30, 2)
    arguments |= {"topk_indices": chosen[:, None], "seq_lens": torch.tensor([30, 30], dtype=torch.int32)}
    assert_same_output(sparse_attention(**arguments, causal=False), attend(request, chosen)[0])
    assert_same_output(sparse_attention(**arguments)[10:29], attend(request, chosen[:, :1])[0][10:29])


def test_padding_queries_get_no_keys_and_a_zero_output():
    indexer, attention = operator_arguments(random_request(30, 6))
    rows = {name: indexer[name][:1] for name in ("block_table", "cum_query_lens", "seq_lens")}
    assert (lightning_indexer(**indexer | rows)[10:] == -1).all()
    out, lse = sparse_attention(**attention | rows, return_lse=True)
    assert (out[10:] == 0).all()
    assert (lse[10:] == -torch.inf).all()


def test_no_queries_give_empty_results():
    indexer, attention = operator_arguments(random_request(30, 6))
    paging = ("key_cache", "latent_cache", "rope_cache")
    indexer, attention = (
        each_tensor(arguments, lambda tensor: tensor[:0])
        | {k: arguments[k] for k in paging if k in arguments}
        for arguments in (indexer, attention)
    )
    assert lightning_indexer(**indexer).shape == (0, 1, 8)
    assert sparse_attention(**attention).shape == (0, 4, 128)


def test_rope_width_zero_takes_empty_tensors_or_none():
    request = random_request(30, 7, rope=0)
    check_both(request)
    arguments = operator_arguments(request)[1] | {"q_rope": None, "rope_cache": None}
    assert_same_output(sparse_attention(**arguments), request.out)


def test_a_packed_int8_cache_matches_its_dequantised_values():
    request = random_request(40, 8, latent=256)
    _, arguments = operator_arguments(request)
    values, scales = quantized(request.kv_latent, 128)
    rows = torch.cat([values, request.k_rope.view(torch.int8), scales.view(torch.int8)], -1)
    arguments |= {"latent_cache": paged(rows, arguments["block_table"][0]), "rope_cache": None}
    request.kv_latent = values * scales.repeat_interleave(128, -1)
    assert_same_output(sparse_attention(**arguments), attend(request, request.topk)[0])


def test_an_int8_indexer_cache_is_a_pair_of_keys_and_scales():
    request = random_request(40, 9)
    request.index_q[..., 0] = 127  # Queries then quantise without loss.
    arguments, _ = operator_arguments(request)
    table, scales = arguments["block_table"][0], 2.0 ** (torch.arange(40) % 3)[:, None]
    arguments["key_cache"] = (paged(request.index_k.to(torch.int8), table), paged(scales.half(), table))
    request.index_k = request.index_k * scales
    assert_same_selection(lightning_indexer(**arguments), select(request, 8))


def test_the_thread_count_does_not_change_results():
    request = random_request(70, 10)
    for threads in (1, 3, None):
        set_num_threads(threads)
        check_both(request)
    with pytest.raises(InvalidArgumentError, match=r"^threads"):
        set_num_threads(0)


def test_threads_may_call_at_once():
    requests = [random_request(50 + seed, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_both, requests))


def test_other_threads_run_during_a_call():
    arguments = each_tensor(operator_arguments(fixture("glm_long"))[0], torch.Tensor.numpy)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    other.start()
    # The other thread can now take the GIL only if a call gives it up.
    sys.setswitchinterval(1000)
    try:
        go.set()
        ran_during_a_call = any(lightning_indexer(**arguments).size and ran for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert ran_during_a_call


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    arguments = each_tensor(operator_arguments(fixture("glm_long"))[0], torch.Tensor.numpy)
    expected = lightning_indexer(**arguments)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(lightning_indexer(**arguments), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
