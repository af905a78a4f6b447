"""vllm-ascend's pool worker of rank 0, made by its own constructor, over any function as its store."""

import hashlib
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, ManagerConfig, MLAAttentionSpec
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store import pool_worker
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.layerwise.pool_worker import (
    LayerwiseKVPoolWorker,
)

MODEL = "org/DeepSeek-V3.2"
BLOCK = 128


def hashes(count):
    return [hashlib.sha256(b"%d" % number).hexdigest() for number in range(count)]


def stock_lookup(worker, *args, **kwargs):
    """The hit of upstream's own code, whether or not the plugin has wrapped it."""
    method = pool_worker.BaseKVPoolWorker.lookup_scheduler
    return getattr(method, "__wrapped__", method)(worker, *args, **kwargs).hit_length


def make_worker(
    exists, sizes, pp=1, kv_heads=None, layers=None, hash_block=None, max_model_len=1 << 24, **extra
):
    """`sizes` is (TP, PCP, DCP). `kv_heads` makes a model without MLA, and `layers` a layerwise worker."""
    tp, pcp, dcp = sizes
    config = MagicMock(additional_config=extra, num_hash_lookahead_tokens=0, kv_events_config=None)
    config.cache_config.block_size = BLOCK
    config.parallel_config.pipeline_parallel_size = pp
    config.parallel_config.tensor_parallel_size = tp
    config.parallel_config.prefill_context_parallel_size = pcp
    config.kv_transfer_config = SimpleNamespace(kv_role="kv_both", kv_connector_extra_config={})
    config.model_config = SimpleNamespace(
        model=MODEL,
        use_mla=kv_heads is None,
        max_model_len=max_model_len,
        hf_text_config=SimpleNamespace(),
        get_total_num_kv_heads=lambda: kv_heads,
        get_num_layers=lambda _: layers or 1,
    )
    spec = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    caches = KVCacheConfig(
        num_blocks=1,
        kv_cache_groups=[KVCacheGroup({"model.layers.0.attn": spec}, manager, BLOCK, dcp_sharded=True)],
        kv_cache_tensors=[],
        hash_block_size=hash_block or BLOCK * dcp,
        cache_hit_alignment_tokens=BLOCK * dcp,
    )

    def group(size):
        return lambda: SimpleNamespace(world_size=size, rank_in_group=0)

    base = pool_worker.BaseKVPoolWorker
    worker = object.__new__(LayerwiseKVPoolWorker if layers else pool_worker.KVPoolWorker)
    with (
        patch.multiple(
            pool_worker,
            get_tensor_model_parallel_rank=lambda: 0,
            get_tensor_model_parallel_world_size=lambda: tp,
            get_pp_group=group(pp),
            get_pcp_group=group(pcp),
            get_dcp_group=group(dcp),
        ),
        patch.multiple(base, _init_backend=lambda *_: None, _collect_group_pp_ranks=lambda _: None),
    ):
        base.__init__(worker, config, bool(layers), caches)
    worker.m_store = SimpleNamespace(exists=exists)
    return worker
