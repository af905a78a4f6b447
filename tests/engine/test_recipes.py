"""Each distinct combination of settings among vllm-ascend's published recipes, scaled down."""

import json
import statistics
from functools import cache
from typing import NamedTuple

import handover
import pytest
import recipes
import torch
import workloads
from checkpoints import SIZES, glm
from offline import cache_options, decode_graphs, mtp, run
from safetensors.torch import load_file

SIZES_WITHOUT_DCP = (2, 1, 1)


class Combination(NamedTuple):
    main_cache: str
    index_cache: str
    has_mtp: bool
    graphs: str
    recomputes: bool
    has_dcp: bool

    @classmethod
    def of(cls, recipe):
        return cls(
            recipe["main_cache"],
            recipe["index_cache"],
            has_mtp=recipe["speculative"] == "mtp",
            # Nearly all recipes that record a graph mode have this one.
            graphs=recipe["graph"].replace("unrecorded", "FULL_DECODE_ONLY"),
            # vllm-ascend ignores the setting on a prefill node.
            recomputes=recipe["recompute_scheduler"] and recipe["role"] == "decode",
            has_dcp=recipe["dcp"] > 1,
        )

    def __str__(self):
        flags = {"mtp": self.has_mtp, "recompute": self.recomputes, "dcp": self.has_dcp}
        return "-".join([self.main_cache, self.index_cache, self.graphs, *filter(flags.get, flags)])

    def options(self):
        options = cache_options(self.main_cache, self.index_cache)
        # Under DCP each draft runs the stock merge, which is slow in Triton's interpreter.
        drafts = 1 if self.has_dcp else 2
        graph_tokens = 4 * (1 + drafts * self.has_mtp)
        if self.has_mtp:
            options |= mtp(drafts)
        if self.graphs != "NONE":
            options |= decode_graphs(graph_tokens)
        if self.graphs == "default":
            # vLLM then compiles the model, and captures piecewise graphs too.
            options["compilation_config"] = {"cudagraph_capture_sizes": [graph_tokens]}
        if self.recomputes:
            options |= handover.DECODE_NODE
        return options


@cache
def stock_answers(main_cache, index_cache):
    def work(engine):
        answers = engine.generate(workloads.decodes())
        for rank in engine.reports():
            assert rank.count("operator", "attention") > 0
            assert rank.count("stage", "attention") == 0
        return answers

    options = cache_options(main_cache, index_cache)
    return run(work, glm(), SIZES_WITHOUT_DCP, {"ASCEND_SFA_ENABLE": "0"}, **options).result


def assert_close_to_stock(answers, control):
    """Compares log-probabilities for as long as both runs have the same tokens behind them.

    Rounding changes a few selections. Healthy runs have shown a median error of 0.02 and a largest of 0.09.
    In transformers, a wrong selection in the last layer alone gives 0.32 and 0.44.
    """
    errors = []
    for ours, stock in zip(answers, control, strict=True):
        if len(ours.prompt) <= SIZES["index_topk"]:
            continue
        for step, (found, expected) in enumerate(zip(ours.logprobs, stock.logprobs, strict=True)):
            errors.append(
                max(abs(found[token] - expected[token]) for token in found.keys() & expected.keys())
            )
            if ours.tokens[step] != stock.tokens[step]:
                break
    assert statistics.median(errors) < 0.12, errors
    assert max(errors) < 0.3, errors


COMBINATIONS = sorted({Combination.of(recipe) for recipe in recipes.ALL if not recipes.obstacle(recipe)})


@pytest.mark.parametrize("combination", COMBINATIONS, ids=str)
def test_a_combination_is_served(combination):
    formats = combination.main_cache, combination.index_cache
    control = stock_answers(*formats) if "int8" in formats else None

    def serve(engine):
        if control is None:
            return engine.check(workloads.decodes())
        answers = engine.generate(workloads.decodes())
        assert_close_to_stock(answers, control)
        return answers

    def work(engine):
        serve(engine)
        reports = engine.assert_our_core_ran()
        if combination.recomputes:
            assert all(answer.cached_tokens >= len(answer.prompt) - 1 for answer in serve(engine))
            reports = engine.reports()
        for rank in reports:
            assert bool(rank.count("replay")) == (combination.graphs != "NONE")
        if combination.has_mtp:
            assert engine.metric("spec_decode_num_draft_tokens") > 0

    run(work, glm(), (2, 1, 2) if combination.has_dcp else SIZES_WITHOUT_DCP, **combination.options())


def describe_quantisation(folder):
    """A ModelSlim description that leaves the weights alone, and makes only the last indexer's cache int8."""
    description = dict.fromkeys(load_file(folder / "model.safetensors"), "FLOAT")
    description["model.layers.2.self_attn.indexer.quant_type"] = "INT8_DYNAMIC"
    (folder / "quant_model_description.json").write_text(json.dumps(description))


def index_cache_types(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context
    return [layer.kv_cache[0].dtype for name, layer in layers.items() if name.endswith("k_cache")]


def test_the_indexer_format_may_differ_by_layer():
    """The stock core is the control in every layer of every step."""

    def work(engine):
        assert engine.on_ranks(index_cache_types)[0] == [torch.bfloat16, torch.int8]
        engine.generate([[(workloads.text(140), 2), (workloads.text(60), 2)]])
        for rank in engine.reports():
            assert rank.stats["select"] == rank.stats["stock_select"] > 0

    options = cache_options("int8", "int8") | {"quantization": "ascend"}
    run(work, glm(), (1, 2, 2), {"ASCEND_SFA_VERIFY": "99"}, describe_quantisation, **options)
