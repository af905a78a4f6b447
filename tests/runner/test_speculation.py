"""Speculative decoding, where the host may know a length only as an upper bound."""

import pytest
from harness import serving, stock_core
from harness.log import plugin_log
from harness.model import deepseek
from harness.ranks import run_ranks
from harness.runner import FULL, Runner
from harness.serving import chunk, serve
from vllm_ascend.attention.context_parallel.sfa_cp import AscendSFADCPImpl

# The model's second block serves as its MTP layer.
MTP = {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    "hf_overrides": {"num_hidden_layers": 1},
}
PROMPTS = [chunk(1, 0, 3), chunk(2, 0, 551)]


def on_ranks(work, sizes):
    model = deepseek(layers=2)
    serving.expected(model)

    def start(config):
        stock_core.install()
        with plugin_log() as log:
            work(config, model)
        return log

    return run_ranks(start, model, sizes, {"ASCEND_SFA_QUERY_SPLIT": "on"}, **MTP)


@pytest.mark.parametrize("sizes", [(2, 2, 4), (2, 1, 2)], ids=str)
def test_with_mtp_the_target_runs_natively_and_the_mtp_layer_stock(sizes):
    def work(config, model):
        runner = Runner(config, model)
        graph = runner.metadata(runner.dummy_inputs(4, 12), for_capture=True)
        assert runner.layers[1].impl.sfa_engine is None
        serve(runner, model, PROMPTS, [chunk(1, 3, 3), chunk(2, 551, 3), chunk(3, 0, 9)])
        # Both drafts of request 1 were rejected, and one of request 2.
        verify = [chunk(1, 4, 3), chunk(2, 553, 3)]
        serve(runner, model, verify)
        serve(runner, model, verify, mode=FULL, padded_tokens=12, captured=graph)
        assert runner.native.scored_pairs > 0

    (line,) = on_ranks(work, sizes)[0]
    assert "replaces selection and attention" in line
    assert "upper bounds" in line


def test_a_draft_step_takes_the_stock_path_and_leaves_the_plan_alone():
    def work(config, model):
        runner, draft = Runner(config, model), slice(1, 2)
        serve(runner, model, PROMPTS)
        before = runner.native.scored_pairs, runner.native.traffic
        step = [chunk(1, 3, 1, rejected=2), chunk(2, 551, 1, rejected=1)]
        groups = runner.attention_groups(layers=draft)
        metadata = runner.metadata(runner.prepare_inputs(step), groups=groups)
        hidden, reference = (tensor[draft] for tensor in serving.inputs_and_outputs(model, step))
        assert (runner.forward(metadata, hidden, draft) - reference).abs().max() < serving.TOLERANCE
        assert (runner.native.scored_pairs, runner.native.traffic) == before

    on_ranks(work, (2, 1, 2))


def test_inexact_target_lengths_keep_the_stock_classes_and_say_so_once():
    def work(config, model):
        # A real DFlash draft would need a second model, and the plugin reads only the method's name.
        config.speculative_config.method = "dflash"
        runner = Runner(config, model)
        assert {type(layer.impl) for layer in runner.layers} == {AscendSFADCPImpl}
        assert all(type(g.metadata_builders[0]).__module__.startswith("vllm_ascend.") for g in runner.groups)
        serve(runner, model, PROMPTS, [chunk(1, 3, 3, rejected=2), chunk(2, 551, 3, rejected=1)])

    logs = on_ranks(work, (2, 2, 4))
    (line,) = [line for log in logs for line in log]
    assert "'dflash'" in line
    assert "upper bounds" in line
