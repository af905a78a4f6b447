"""The scheduler's and the runner's features, each against transformers."""

import json

import handover
import pytest
import workloads
from checkpoints import deepseek, glm, glm_moe
from offline import decode_graphs, mtp, run


def test_preempted_requests_start_again_in_other_blocks():
    def work(engine):
        engine.check(workloads.outgrowing(span=256))
        assert engine.metric("num_preemptions") > 0
        engine.assert_our_core_ran()

    # Four blocks are free, and the requests come to need six.
    run(work, glm(), (1, 2, 2), num_gpu_blocks_override=5, max_model_len=1000)


@pytest.mark.parametrize(
    ("model", "sizes"), [(glm, (2, 2, 4)), (deepseek, (1, 2, 2))], ids=["glm", "deepseek"]
)
def test_mtp_with_accepted_and_rejected_drafts_under_pcp_and_dcp(model, sizes):
    def work(engine):
        engine.check(workloads.decodes())
        accepted = engine.metric("spec_decode_num_accepted_tokens")
        assert 0 < accepted < engine.metric("spec_decode_num_draft_tokens")
        engine.assert_our_core_ran()

    graphs = decode_graphs(12) if model is deepseek else {}
    run(work, model(), sizes, **mtp(), **graphs)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (2, 2, 1)], ids=str)
def test_full_decode_graphs_under_pcp(sizes):
    """Without DCP each decode has one PCP rank, so the other has no token when one request is left."""

    def work(engine):
        engine.check(workloads.decodes())
        engine.check([[(workloads.text(1), 2)]])
        for rank in engine.assert_our_core_ran():
            assert rank.count("replay") >= 6

    run(work, glm(), sizes, **decode_graphs(2, 4, warm_up=True))


def test_a_pcp_rank_without_tokens_stays_in_step():
    def work(engine):
        engine.check(workloads.decodes())
        first, *_, last = engine.assert_our_core_ran()
        assert last.stats["attend"] < first.stats["attend"]

    run(work, glm(), (2, 2, 1))


def test_a_pipeline_stage_that_starts_on_a_shared_layer():
    def work(engine):
        engine.check(workloads.decodes())
        reports = engine.assert_our_core_ran()
        assert [rank.selecting_layers for rank in reports] == [2, 2, 1, 1]
        assert all(rank.count("replay") for rank in reports)

    run(work, glm("FSFSFS"), (2, 1, 2), pipeline_parallel_size=2, **decode_graphs(4))


def test_a_mixture_of_experts():
    def work(engine):
        engine.check(workloads.decodes())
        engine.assert_our_core_ran()

    run(work, glm_moe(), (1, 2, 2), enable_expert_parallel=True)


def test_a_decode_node_with_dcp_and_our_builders():
    def work(engine):
        engine.check(workloads.decodes())
        assert all(answer.cached_tokens for answer in engine.check(workloads.decodes()))
        engine.assert_our_core_ran()

    run(work, glm(), (2, 1, 2), **handover.DECODE_NODE, **decode_graphs(4))


def test_a_hardware_file_and_a_wide_selection(tmp_path):
    """On a device without fixed costs, narrow index rows pay at this top-k."""
    free = dict.fromkeys(["attention_start_us", "indexer_start_us", "launch_us", "collective_latency_us"], 0)
    rates = {
        "attention_token_us": 57,
        "attention_head_us": 0.2,
        "indexer_pair_us": 1e-4,
        "memory_gb_per_s": 1200,
    }
    hardware = tmp_path / "hardware.json"
    hardware.write_text(json.dumps(free | rates | {"attention_cores": 1}))

    def work(engine):
        engine.check([[(workloads.text(1100), 3)]])
        assert all(rank.count("replay") for rank in engine.assert_our_core_ran())

    environment = {"ASCEND_SFA_HARDWARE": str(hardware), "ASCEND_SFA_TOKEN_SPLIT": "auto"}
    run(work, glm("FS", index_topk=1024), (2, 1, 2), environment, **decode_graphs(2))
