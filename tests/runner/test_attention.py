"""Steps through the real attention layer with the plugin, against transformers.

The stock kernels do not exist here, so a step that passes has run the native core.
"""

import pytest
from harness import serving, stock_core
from harness.model import SIZES, deepseek, glm_with_shared_topk
from harness.ranks import run_ranks
from harness.runner import FULL, PIECEWISE, Chunk, Runner
from harness.serving import chunk, errors, serve

WITH_DCP = [(2, 2, 4), (2, 2, 2), (1, 4, 4), (2, 1, 2)]
WITHOUT_DCP = [(2, 2, 1), (2, 1, 1)]

PREFILL = [chunk(0, 0, 1000)]
CHUNKED = [chunk(1, 0, 3), chunk(3, 0, 9), chunk(0, 1000, 100)]
MIXED = [chunk(0, 1100, 1), chunk(1, 3, 1), chunk(2, 0, 301)]
MIXED_CHUNKED = [chunk(0, 1101, 1), chunk(2, 301, 249)]
PROMPT_TAIL = [chunk(2, 550, 1), chunk(1, 4, 1)]
DECODE = [chunk(0, 1102, 1), chunk(1, 5, 1), chunk(2, 551, 1), chunk(3, 9, 1)]
# Without DCP, one PCP rank has no token in this step.
LONE_DECODE = [chunk(0, 1103, 1)]
STEPS = [PREFILL, CHUNKED, MIXED, MIXED_CHUNKED, PROMPT_TAIL, DECODE, LONE_DECODE]

ROW_BYTES = (SIZES["kv_lora_rank"] + SIZES["qk_rope_head_dim"]) * 4
LEAST_BYTES = {"ASCEND_SFA_ROUTES": "least-bytes", "ASCEND_SFA_QUERY_SPLIT": "on"}
UPSTREAM = {"ASCEND_SFA_ROUTES": "gather", "ASCEND_SFA_QUERY_SPLIT": "off"}


def on_ranks(work, model, sizes, env=None, blocks=64, **options):
    def start(config):
        if sizes[2] == 1:
            stock_core.install_attention()
        return work(Runner(config, model, blocks))

    serving.expected(model)
    return run_ranks(start, model, sizes, env, **options)


def causal_pairs(steps):
    """The pairs that one device scores. A query that sees no more than top-k keys takes them all unscored."""
    visible = (c.computed + token + 1 for step in steps for c in step for token in range(c.scheduled))
    return sum(keys for keys in visible if keys > SIZES["index_topk"])


def received_bytes(runner, run_step):
    before = runner.native.traffic.recv_bytes
    run_step()
    return runner.native.traffic.recv_bytes - before


@pytest.mark.parametrize("env", [{}, LEAST_BYTES, UPSTREAM], ids=["auto", "least-bytes", "gather"])
@pytest.mark.parametrize("sizes", WITH_DCP, ids=str)
def test_every_kind_of_step_matches_transformers(sizes, env):
    model = deepseek()

    def work(runner):
        serve(runner, model, *STEPS)
        assert runner.native.backend.startswith("cpu")
        assert runner.native.traffic.collectives >= len(STEPS)
        return runner.native.scored_pairs

    scored = on_ranks(work, model, sizes, env)
    assert min(scored) > 0
    if env is LEAST_BYTES:
        assert sum(scored) == causal_pairs(STEPS)


@pytest.mark.parametrize("sizes", WITHOUT_DCP, ids=str)
def test_selection_alone_without_dcp_scores_each_pair_once(sizes):
    model = deepseek()

    def work(runner):
        serve(runner, model, *STEPS)
        return runner.native.scored_pairs

    scored = on_ranks(work, model, sizes, LEAST_BYTES)
    assert min(scored) > 0
    assert sum(scored) == causal_pairs(STEPS)


@pytest.mark.parametrize("sizes", WITH_DCP, ids=str)
def test_a_mixed_step_gathers_no_decode_history(sizes):
    model, histories, dcp = deepseek(), (8192, 12288), sizes[2]

    def work(runner):
        for cache in runner.caches():
            cache.normal_()
        hidden, _ = serving.inputs_and_outputs(model, [chunk(2, 0, 301)])
        steps = [[Chunk(0, history, 1, 100), Chunk(1, 0, 300, 300)] for history in histories]
        return [received_bytes(runner, lambda step=step: runner.step(step, hidden)) for step in steps]

    options = {"blocks": 96 // dcp + 8, "max_model_len": 16384}
    no_split = {"ASCEND_SFA_QUERY_SPLIT": "off"}
    remote_bytes = [history * ROW_BYTES * (dcp - 1) // dcp for history in histories]
    for short, long in on_ranks(work, model, sizes, no_split, **options):
        assert 0 < short == long < remote_bytes[0]
    for short, long in on_ranks(work, model, sizes, UPSTREAM, **options):
        assert long - short == remote_bytes[1] - remote_bytes[0]


@pytest.mark.parametrize("sizes", [(2, 2, 4), (2, 2, 2), (1, 4, 4)], ids=str)
def test_a_prefill_that_gathers_nothing_keeps_the_sharded_output_projection_right(sizes):
    from vllm_ascend.attention.context_parallel.sfa_cp import AscendSFADCPImpl

    model, (tp, pcp, _) = deepseek(), sizes
    extension = [chunk(0, 1000, 16)]

    def work(runner):
        impl = runner.layers[0].impl
        assert impl.o_proj.weight.shape[1] == SIZES["num_attention_heads"] * SIZES["v_head_dim"] // (tp * pcp)
        serve(runner, model, PREFILL)
        assert received_bytes(runner, lambda: serve(runner, model, extension)) < 1000 * ROW_BYTES / 4
        # The same step shows the fault once the stock test for a prefill is back.
        impl._has_pcp_prefill_for_o_proj = AscendSFADCPImpl._has_pcp_prefill_for_o_proj
        assert errors(runner, model, extension).max() > 100 * serving.TOLERANCE

    on_ranks(work, model, sizes, LEAST_BYTES)


@pytest.mark.parametrize("sizes", [(2, 2, 4), (2, 2, 1)], ids=str)
def test_a_layer_without_an_indexer_reuses_the_selection(sizes):
    model = glm_with_shared_topk()

    def work(runner):
        assert [layer.impl.has_indexer for layer in runner.layers] == [True, False, True]
        serve(runner, model, *STEPS)
        return runner.native.scored_pairs

    assert sum(on_ranks(work, model, sizes, LEAST_BYTES)) == 2 * causal_pairs(STEPS)


@pytest.mark.parametrize("sizes", [(2, 2, 4), (2, 1, 2), (2, 2, 1)], ids=str)
def test_padded_steps_and_replays_of_captured_metadata(sizes):
    model = deepseek()

    def work(runner):
        graphs = {}
        for size in 8, 4:
            graphs[size] = runner.metadata(runner.dummy_inputs(size, size), for_capture=True)
            assert runner.forward(graphs[size], serving.expected(model)[0][0][:, :size]).isfinite().all()
        serve(runner, model, PREFILL)
        serve(runner, model, CHUNKED, MIXED, MIXED_CHUNKED, mode=PIECEWISE, padded_tokens=320)
        serve(runner, model, PROMPT_TAIL, mode=PIECEWISE, padded_tokens=8)
        # A replay sees only the tensors of its capture, which the step's own preparation must have refilled.
        serve(runner, model, DECODE, mode=FULL, padded_tokens=8, captured=graphs[8])
        serve(runner, model, LONE_DECODE, DECODE[1:], mode=FULL, padded_tokens=4, captured=graphs[4])
        with pytest.raises(Exception, match="did not capture"):
            serve(runner, model, LONE_DECODE, mode=FULL, padded_tokens=2)

    on_ranks(work, model, sizes, LEAST_BYTES)


def test_a_reused_request_slot_gets_its_new_blocks():
    model = deepseek()

    def work(runner):
        serve(runner, model, [chunk(2, 0, 551)])
        # As after a pre-emption: the request starts again in other blocks.
        runner.give_blocks(2, [runner.free_blocks.pop()], overwrite=True)
        for cache in runner.caches():
            cache.fill_(float("nan"))
        serve(runner, model, [chunk(2, 0, 300)], [chunk(2, 300, 251)], [chunk(2, 551, 1)])

    on_ranks(work, model, (2, 1, 2))


@pytest.mark.parametrize(("kv_cache_dtype", "bound"), [("auto", 0.02), ("int8", 0.03)])
def test_bfloat16_with_each_cache_format(kv_cache_dtype, bound):
    model = deepseek()

    def work(runner):
        assert len(runner.layers[0].kv_cache) == (1 if kv_cache_dtype == "int8" else 2)
        # Rounding changes a few selections, so only the typical token is close.
        for step in STEPS[:4]:
            assert errors(runner, model, step).median() < bound
        assert errors(runner, model, [chunk(1, 4, 1), chunk(3, 9, 1)]).max() < 2 * bound

    on_ranks(work, model, (2, 2, 4), LEAST_BYTES, dtype="bfloat16", kv_cache_dtype=kv_cache_dtype)
