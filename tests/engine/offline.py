"""An engine driven through `LLM.generate`, and the checks that most cases make of it."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import checkpoints
from cpu_npu import journal
from forking import Fork
from reference import Answer, assert_matches
from vllm import LLM, SamplingParams

import ascend_sfa.vllm

TIMEOUT_S = 900
DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "block_size": 128,
    "max_model_len": 2048,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 32 << 20,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
}
# At these sizes `auto` seldom splits, so it is on unless the case or the caller says otherwise.
TOKEN_SPLIT = {"ASCEND_SFA_TOKEN_SPLIT": os.environ.get("ASCEND_SFA_TOKEN_SPLIT", "on")}


def mtp(drafts=2):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts}}


def decode_graphs(*sizes, warm_up=False):
    """Full graphs of these token counts. To save time the model is not compiled, nor by default warmed up."""
    compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": list(sizes)}
    return {
        "enforce_eager": False,
        "compilation_config": compilation,
        "kernel_config": {"enable_jit_warmup": warm_up},
    }


def cache_options(main_cache, index_cache):
    if main_cache == index_cache == "auto":
        return {}
    # The runner quantises only from 16 bits.
    return {
        "dtype": "bfloat16",
        "kv_cache_dtype": main_cache,
        "attention_config": {"indexer_kv_dtype": index_cache},
    }


class Report(NamedTuple):
    """What one rank has done."""

    stats: dict[str, int]
    """Since start-up."""
    journal: list[tuple]
    """Since the last report."""
    layers: int
    """Its sparse layers of the target model."""
    selecting_layers: int

    def count(self, *entry):
        return Counter(self.journal)[entry]


def report(worker):
    config = worker.model_config.hf_text_config
    layers = range(*worker.model_config.get_layers_start_end_indices(worker.parallel_config))
    pattern = getattr(config, "index_topk_pattern", None) or "F" * config.num_hidden_layers
    if "linear_attention" in getattr(config, "layer_types", ()):
        layers = [layer for layer in layers if config.layer_types[layer] != "linear_attention"]
    selecting_layers = sum(pattern[layer] == "F" for layer in layers)
    return Report(ascend_sfa.vllm.stats(), journal.take(), len(layers), selecting_layers)


def assert_our_core_ran(reports, has_drafts=False):
    """On each rank every target layer has run our core as often as the others, and none the stock core."""
    for rank in reports:
        passes = rank.stats["attend"] // rank.layers
        assert passes > 0
        assert rank.stats == {
            "select": passes * rank.selecting_layers,
            "attend": passes * rank.layers,
            "stock_select": 0,
            "stock_attend": 0,
        }
        # The stand-ins count for themselves. Only a draft layer may call the vendor's attention.
        assert rank.count("stage", "attention") > 0
        assert bool(rank.count("operator", "attention")) == has_drafts
        assert_one_group_at_a_time(rank.journal)


def assert_one_group_at_a_time(entries):
    """HCCL's AIV mode needs that."""
    groups_under_way = {}
    for kind, *details in entries:
        if kind == "start":
            number, group = details
            assert set(groups_under_way.values()) <= {group}
            groups_under_way[number] = group
        elif kind == "wait":
            groups_under_way.pop(details[0], None)


class Engine:
    def __init__(self, llm, model):
        self.llm = llm
        self._model = model
        self.start_up = self.reports()

    def on_ranks(self, function, *args):
        """Each rank's `function(worker, *args)`."""
        return self.llm.collective_rpc(function, args=args)

    def reports(self):
        return self.on_ranks(report)

    def metric(self, name):
        (value,) = (metric.value for metric in self.llm.get_metrics() if metric.name == f"vllm:{name}")
        return value

    def generate(self, workload):
        answers = []
        for requests in workload:
            prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
            options = [
                SamplingParams(temperature=0, max_tokens=count, logprobs=3, ignore_eos=True, detokenize=False)
                for _, count in requests
            ]
            answers += map(_answer, self.llm.generate(prompts, options, use_tqdm=False))
        return answers

    def check(self, workload):
        """Generates, and holds each answer against transformers."""
        answers = self.generate(workload)
        for answer in answers:
            assert_matches(self._model, answer)
        return answers

    def assert_our_core_ran(self):
        reports = self.reports()
        assert_our_core_ran(reports, self.llm.llm_engine.vllm_config.speculative_config is not None)
        return reports


def _answer(result):
    (output,) = result.outputs
    logprobs = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
    return Answer(result.prompt_token_ids, list(output.token_ids), logprobs, result.num_cached_tokens)


class Outcome(NamedTuple):
    result: Any
    log: str

    def plugin_lines(self):
        return [line for line in self.log.splitlines() if "] ascend-sfa " in line]


def run(work, config, sizes, environment=None, prepare=None, **options):
    """Runs `work(engine)` on a new engine of (TP, PCP, DCP). `prepare(folder)` runs in its process first."""
    tp, pcp, dcp = sizes
    parallel = {
        "tensor_parallel_size": tp,
        "prefill_context_parallel_size": pcp,
        "decode_context_parallel_size": dcp,
    }

    def main():
        model = checkpoints.write(config, folder)
        if prepare:
            prepare(Path(folder))
        llm = LLM(folder, **parallel | DEFAULTS | options)
        try:
            return work(Engine(llm, model))
        finally:
            llm.llm_engine.engine_core.shutdown()

    # The scheduler stays in the fork, so that `collective_rpc` can take a function.
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | TOKEN_SPLIT | (environment or {})
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        try:
            with Fork(main, environment, log) as fork:
                result = fork.result(TIMEOUT_S)
        except BaseException:
            print(log.read_text(errors="replace"), file=sys.stderr)
            raise
        return Outcome(result, log.read_text(errors="replace"))
