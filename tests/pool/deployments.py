"""Serves one prompt through the Python package, each time on a new set of processes, a rank each.

It reads one JSON command a line: [MASTER, [TP, PCP, DCP], INTERLEAVE, INDEXER_SHARDS]. The ranks load what
the pool has, compute the rest, check each token against transformers' output, and save. The reply has each
rank's report.
"""

import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from oracle import fixture
from serving import DECODES, Rank, config_for

from ascend_sfa import Topology
from ascend_sfa.distributed import TorchCommunicator
from ascend_sfa.pool import KeySpace, Prefix, Store

BLOCK = 16
REQUEST = fixture("dsv32_real_dims", torch.bfloat16)
PROMPT = len(REQUEST.q_nope) - DECODES
HASHES = [bytes([block]) for block in range(PROMPT // BLOCK)]


def serve(rank, meeting, master, sizes, interleave, indexer_shards):
    topology = Topology(*sizes, block_size=BLOCK, interleave=interleave, indexer_shards=indexer_shards)
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=topology.world_size)
    config = config_for(REQUEST, topology)
    served = Rank(REQUEST, config, rank, TorchCommunicator(topology, timeout=60), threads=1)
    store = Store.mooncake(master)
    space = KeySpace("m", config, portable=True)
    cache = served.new_cache()
    blocks = list(reversed(range(served.num_blocks)))[::2]

    # Rank 0 stands for the scheduler.
    hit = [space.lookup(PROMPT, HASHES, store.exists).hit_tokens if rank == 0 else None]
    dist.broadcast_object_list(hit)
    loaded, miss = Prefix(space, PROMPT, HASHES, blocks, [cache], end=hit[0]).load(served.layer, store)
    steps = [(loaded, PROMPT - loaded), *((PROMPT + token, 1) for token in range(DECODES))]
    served.serve([[step, (0, 0)] for step in steps], cache)
    written, _ = Prefix(space, PROMPT, HASHES, blocks, [cache], start=loaded).save(served.layer, store)
    dist.barrier()
    return {
        "prompt": PROMPT,
        "hit": hit[0],
        "loaded": loaded,
        "miss": miss and miss.reason,
        "written": written,
    }


def deploy(master, sizes, interleave, indexer_shards):
    ranks = sizes[0] * sizes[1]
    # Forking spares each rank the import of torch. This process never loads Mooncake.
    processes = ProcessPoolExecutor(ranks, multiprocessing.get_context("fork"))
    with tempfile.TemporaryDirectory() as folder, processes:
        layout = (Path(folder) / "meeting", master, sizes, interleave, indexer_shards)
        reports = [processes.submit(serve, rank, *layout) for rank in range(ranks)]
        return [report.result() for report in reports]


print("=null", flush=True)
for line in sys.stdin:
    print("=" + json.dumps(deploy(*json.loads(line))), flush=True)
