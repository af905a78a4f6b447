"""With the gather route, the plugin's builders give what the stock builders give."""

import random
from dataclasses import fields, is_dataclass

import pytest
import torch
from harness.model import deepseek
from harness.ranks import run_ranks
from harness.runner import EAGER, FULL, PIECEWISE, Chunk, Runner
from vllm_ascend.attention.context_parallel import sfa_cp
from vllm_ascend.attention.indexer import AscendSFAIndexerMetadataBuilder

BATCHES = 150
MAX_REQUESTS, MAX_MODEL_LEN, BLOCKS = 8, 4096, 160
GRAPH_SIZES = (8, 4)


def random_chunk(rng, slot, decode):
    computed = rng.choice([0, 1, 127, 128, 511, 512, rng.randrange(3000)])
    if decode or rng.random() < 0.4:
        return Chunk(slot, computed + 1, 1, rng.randint(1, computed + 1))
    scheduled = rng.choice([1, rng.randint(2, 16), rng.randint(2, 120)])
    return Chunk(slot, computed, scheduled, computed + scheduled + rng.choice([0, 50]))


def random_step(rng, runner):
    """Schedules requests in the runner's order. Some hold a spare block, and some share their first block."""
    decode = rng.random() < 0.4
    slots = rng.sample(range(MAX_REQUESTS), rng.randint(1, MAX_REQUESTS))
    chunks = sorted((random_chunk(rng, slot, decode) for slot in slots), key=lambda chunk: chunk.scheduled)
    free = rng.sample(range(BLOCKS), BLOCKS)
    prefix = free.pop()
    for chunk in chunks:
        count = -(-chunk.positions.stop // runner.block_span) + (rng.random() < 0.3)
        blocks = [free.pop() for _ in range(count)]
        if chunk.computed >= runner.block_span and rng.random() < 0.5:
            blocks[0] = prefix
        runner.give_blocks(chunk.request, blocks, overwrite=True)
    mode = rng.choice([EAGER, PIECEWISE, FULL] if decode else [EAGER, PIECEWISE])
    tokens = sum(chunk.scheduled for chunk in chunks)
    graph = min(size for size in GRAPH_SIZES if size >= len(chunks))
    return chunks, mode, {EAGER: 0, PIECEWISE: tokens + rng.randrange(20), FULL: graph}[mode]


def flatten(metadata, blocks, dcp):
    """Every field by name. Table rows are cut to their blocks, past which stock ones hold stale values."""
    values = {}
    for field in fields(metadata):
        value = getattr(metadata, field.name)
        if is_dataclass(value):
            values |= {f"{field.name}.{name}": item for name, item in flatten(value, blocks, dcp).items()}
        elif torch.is_tensor(value) and field.name.endswith("block_table"):
            local = isinstance(metadata, sfa_cp.DCPContext) and field.name == "block_table"
            rows = [
                row[: count * (1 if local else dcp)]
                for row, count in zip(value.tolist(), blocks, strict=True)
            ]
            values[field.name] = value.dtype, value.is_contiguous(), rows
        elif torch.is_tensor(value) and field.name == "attn_mask":
            values[field.name] = value.dtype, value.shape, int(value.count_nonzero())
        else:
            values[field.name] = (value.dtype, value.tolist()) if torch.is_tensor(value) else value
    return values


@pytest.mark.parametrize("sizes", [(2, 2, 4), (2, 2, 2), (1, 4, 4), (2, 1, 2)], ids=str)
def test_fields_equal_the_stock_builders_on_random_batches(sizes):
    model, (_, pcp, dcp) = deepseek(), sizes
    attention = sfa_cp.AscendSFAPCPDCPMetadataBuilder if pcp > 1 else sfa_cp.AscendSFADCPMetadataBuilder
    stock_builders = attention, AscendSFAIndexerMetadataBuilder

    def work(config):
        runner, rng, seen = Runner(config, model, blocks=2), random.Random(5), set()
        stock_groups = runner.attention_groups(stock_builders)
        for group, stock in zip(runner.groups, stock_builders, strict=True):
            assert type(group.metadata_builders[0]).__module__.startswith("ascend_sfa.")
            assert isinstance(group.metadata_builders[0], stock)
            # A fall-back to the stock code would compare it with itself.
            group.metadata_builders[0]._build = None
        for size in GRAPH_SIZES:
            runner.metadata(runner.dummy_inputs(size, size), for_capture=True)

        for _ in range(BATCHES):
            chunks, mode, padded_tokens = random_step(rng, runner)
            inputs = runner.prepare_inputs(chunks, mode, padded_tokens)
            batch = inputs[0]
            blocks = runner.tables.num_blocks.np[0, batch.idx_mapping_np].tolist()
            blocks += [0] * (batch.num_reqs_after_padding - batch.num_reqs)
            ours, stock = (
                {
                    name: flatten(built, blocks, dcp)
                    for name, built in runner.metadata(inputs, mode, groups).items()
                }
                for groups in (runner.groups, stock_groups)
            )
            for layer, expected in stock.items():
                for name, value in expected.items():
                    assert ours[layer][name] == value, f"{name} of {layer}, {mode} {padded_tokens} {chunks}"
            seen.add((mode, batch.has_prefill))
        return seen

    options = {"max_num_seqs": MAX_REQUESTS, "max_model_len": MAX_MODEL_LEN}
    for seen in run_ranks(work, model, sizes, {"ASCEND_SFA_ROUTES": "gather"}, **options):
        assert len(seen) == 5
