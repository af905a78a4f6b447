"""`ASCEND_SFA_VERIFY`, on a healthy engine and on one with a planted fault."""

import re

import pytest
import workloads
from checkpoints import deepseek, glm
from offline import decode_graphs, run

LINE = re.compile(
    r"verified step (\d+) of \d+: top-k overlap ([\d.]+)%, largest error (\S+); "
    r"ours ([\d.]+) ms .*stock ([\d.]+) ms"
)


def test_a_healthy_run_logs_each_verified_step_and_then_runs_our_core_alone():
    def work(engine):
        engine.check(workloads.decodes())
        for rank in engine.reports():
            assert (rank.stats["stock_select"], rank.stats["stock_attend"]) == (3 * 2, 3 * 3)
            assert (rank.count("operator", "indexer"), rank.count("operator", "attention")) == (3 * 2, 3 * 3)
            assert rank.stats["attend"] > 3 * 3

    steps = LINE.findall(run(work, glm(), (2, 2, 4), {"ASCEND_SFA_VERIFY": "3"}).log)
    assert [step for step, *_ in steps] == ["1", "2", "3"]
    for _, overlap, error, ours_ms, stock_ms in steps:
        assert float(overlap) > 99.9
        assert 0 < float(error) < 1e-4
        assert min(float(ours_ms), float(stock_ms)) > 0


def test_warm_ups_and_graphs_use_up_no_step_and_16_bits_are_no_mismatch():
    """The second layer has an indexer here, but is told to reuse the first one's selection."""

    def work(engine):
        assert all(rank.stats["stock_attend"] == 0 for rank in engine.start_up)
        engine.generate(workloads.decodes())
        for rank in engine.reports():
            assert (rank.stats["stock_select"], rank.stats["stock_attend"]) == (1, 2)

    options = {"dtype": "bfloat16", "hf_overrides": {"use_index_cache": True, "index_topk_pattern": "FS"}}
    outcome = run(
        work, deepseek(), (2, 1, 2), {"ASCEND_SFA_VERIFY": "9"}, **options, **decode_graphs(4, warm_up=True)
    )
    assert len(LINE.findall(outcome.log)) == 1


def plant(worker, stage):
    """Spoils the last rank's result for token 60 in the model's last layer."""
    from ascend_sfa.vllm._engine import Engine

    layer = Engine.of(worker.vllm_config).layer
    healthy = getattr(layer, stage)
    calls = []

    def faulty(*args, **kwargs):
        result = healthy(*args, **kwargs)
        calls.append(stage)
        if len(calls) == 2 and stage == "select":
            result[60, 0, 0] = min(set(range(61)) - set(result[60, 0].tolist()))
        elif len(calls) == 2:
            result[60, 0] *= 1.01
        return result

    if worker.rank == worker.parallel_config.world_size - 1:
        setattr(layer, stage, faulty)


@pytest.mark.parametrize(
    ("stage", "sizes", "finding"),
    [("select", (1, 1, 1), "only ours selected"), ("attention", (2, 1, 2), "the outputs differ")],
    ids=["select", "attention"],
)
def test_a_planted_fault_is_named(stage, sizes, finding):
    def work(engine):
        engine.on_ranks(plant, stage)
        # The first request has the step's first 10 tokens.
        place = rf"layer model\.layers\.1\.\S+, request 1\S*, position 50, on rank {sizes[0] - 1}: {finding}"
        with pytest.raises(Exception, match=place):
            engine.generate([[(workloads.text(10), 1), (workloads.text(70), 1)]])

    run(work, deepseek(), sizes, {"ASCEND_SFA_VERIFY": "1"})
