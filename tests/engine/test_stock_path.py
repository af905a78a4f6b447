"""When the stock core runs, and when it must not."""

import pytest
import transformers
import workloads
from checkpoints import glm
from offline import mtp, run

import ascend_sfa


def test_a_setting_that_we_cannot_serve_keeps_the_stock_core_with_one_warning():
    def work(engine):
        engine.check(workloads.decodes())
        for rank in engine.reports():
            passes = rank.stats["stock_select"]
            assert passes > 0
            assert rank.stats == {
                "select": 0,
                "attend": 0,
                "stock_select": passes,
                "stock_attend": 2 * passes,
            }

    (line,) = run(work, glm("FSFS"), (1, 1, 1), pipeline_parallel_size=2, **mtp()).plugin_lines()
    assert "WARNING" in line
    assert line.endswith(
        "stock attention in place, because it does not support MTP with pipeline parallelism."
    )


def forward_on_old_metadata(worker):
    runner = worker.model_runner
    layers = worker.vllm_config.compilation_config.static_forward_context
    name, metadata = next(
        item for item in runner.model_state.attn_metadata.items() if "indexer" not in item[0]
    )
    worker.execute_dummy_batch()
    with pytest.raises(ascend_sfa.Error, match=f"{name} .* holds no plan"):
        layers[name].impl.forward(name, None, layers[name].kv_cache, metadata)


def test_a_layer_without_a_plan_raises():
    def work(engine):
        engine.check([[(workloads.text(3), 1)]])
        engine.on_ranks(forward_on_old_metadata)
        engine.assert_our_core_ran()

    line, _ = run(work, glm(), (1, 1, 1)).plugin_lines()
    assert f"ascend-sfa {ascend_sfa.__version__} replaces selection and attention (routes=auto, " in line


def test_another_model_type_starts_with_one_warning():
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}
    llama = transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes)
    (line,) = run(lambda engine: None, llama, (1, 1, 1)).plugin_lines()
    assert line.endswith("does not support model type 'llama'.")
