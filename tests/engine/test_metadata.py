"""Our metadata builders, on the steps that the real scheduler makes."""

from dataclasses import fields, is_dataclass

import pytest
import torch
import workloads
from checkpoints import glm
from cpu_npu import journal
from offline import decode_graphs, run


def flatten(metadata, lengths, dcp):
    """Every field by name. Table rows are cut to their pages, past which stock ones hold stale values."""
    values = {}
    for field in fields(metadata):
        value = getattr(metadata, field.name)
        if is_dataclass(value):
            values |= {f"{field.name}.{name}": item for name, item in flatten(value, lengths, dcp).items()}
        elif not torch.is_tensor(value):
            values[field.name] = value
        elif field.name.endswith("block_table"):
            is_local = field.name == "block_table" and type(metadata).__name__ == "DCPContext"
            page_tokens = 128 * dcp if is_local else 128
            rows = zip(value.tolist(), lengths, strict=True)
            values[field.name] = value.dtype, [row[: -(-length // page_tokens)] for row, length in rows]
        elif field.name == "attn_mask":
            values[field.name] = value.dtype, value.shape
        else:
            values[field.name] = value.dtype, value.tolist()
    return values


def build_both_ways(worker):
    """Makes each of our builders run its stock parent too, and note the fields that differ."""
    from ascend_sfa.vllm._builders import _PlannedBuilder

    our_build = _PlannedBuilder.build
    dcp = worker.parallel_config.decode_context_parallel_size

    def build(builder, common_prefix_len, common_attn_metadata, **options):
        arguments = common_prefix_len, common_attn_metadata
        lengths = common_attn_metadata.seq_lens[: common_attn_metadata.num_reqs].tolist()
        stock = flatten(super(_PlannedBuilder, builder).build(*arguments, **options), lengths, dcp)
        # A fall-back to the stock code would compare it with itself.
        builder._build = None
        metadata = our_build(builder, *arguments, **options)
        del builder._build
        ours = flatten(metadata, lengths, dcp)
        journal.note("built", *(name for name in stock if ours[name] != stock[name]))
        return metadata

    _PlannedBuilder.build = build


@pytest.mark.parametrize("sizes", [(1, 2, 2), (2, 1, 2)], ids=str)
def test_on_the_gather_route_all_fields_equal_the_stock_ones(sizes):
    def work(engine):
        engine.on_ranks(build_both_ways)
        engine.check(workloads.mixed())
        engine.check(workloads.prefix_hits(span=256))
        for rank in engine.assert_our_core_ran():
            assert {entry for entry in rank.journal if entry[0] == "built"} == {("built",)}
            assert rank.count("replay") > 0

    upstream = {
        "ASCEND_SFA_ROUTES": "gather",
        "ASCEND_SFA_QUERY_SPLIT": "off",
        "ASCEND_SFA_TOKEN_SPLIT": "auto",
    }
    run(work, glm(), sizes, upstream, **decode_graphs(4))


def note_sizes(worker):
    """Notes the words of metadata that the planner fills, and those that are uploaded."""
    from ascend_sfa.vllm import _fields

    upload, copy = _fields.Uploader.upload, _fields.async_tensor_h2d

    def noting_upload(uploader, metadata, graph):
        journal.note("filled", bool(graph), metadata.words.size)
        return upload(uploader, metadata, graph)

    def noting_copy(words, **options):
        journal.note("uploaded", words.size)
        return copy(words, **options)

    _fields.Uploader.upload = noting_upload
    _fields.async_tensor_h2d = noting_copy


def test_a_graph_steps_metadata_follows_the_real_lengths():
    limit = 1 << 17

    def work(engine):
        engine.on_ranks(note_sizes)
        engine.check(workloads.decodes())
        for rank in engine.assert_our_core_ran():
            assert any(entry[:2] == ("filled", True) for entry in rank.journal)
            sizes = [entry[-1] for entry in rank.journal if entry[0] in ("filled", "uploaded")]
            # One row of the indexer's table, at the limit.
            assert max(sizes) < limit // 128

    options = {"max_model_len": limit, "kv_cache_memory_bytes": 400 << 20, "max_num_batched_tokens": 128}
    run(work, glm("FS", max_position_embeddings=limit), (2, 1, 2), **options, **decode_graphs(4))
