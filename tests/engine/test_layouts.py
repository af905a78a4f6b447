"""Each layout gives transformers' tokens and log-probabilities, through chunked, mixed and cached steps."""

import pytest
import workloads
from checkpoints import deepseek, glm
from offline import run

SPLIT = {"ASCEND_SFA_TOKEN_SPLIT": "on", "ASCEND_SFA_QUERY_SPLIT": "on"}
UNSPLIT = {"ASCEND_SFA_TOKEN_SPLIT": "off", "ASCEND_SFA_ROUTES": "least-bytes"}
DEFAULT = {"ASCEND_SFA_TOKEN_SPLIT": "auto"}
# Too little for the longest step at once.
TIGHT = {"ASCEND_SFA_WORKSPACE": "4m", "ASCEND_SFA_BATCH_INVARIANT": "1", "ASCEND_SFA_HARDWARE": "a3"}
CASES = {
    (glm, (2, 2, 4)): DEFAULT,
    (glm, (2, 2, 2)): SPLIT,
    (glm, (1, 2, 2)): UNSPLIT,
    (glm, (2, 1, 2)): DEFAULT | TIGHT,
    (glm, (2, 1, 1)): SPLIT,
    (deepseek, (2, 2, 4)): SPLIT,
    (deepseek, (2, 2, 2)): UNSPLIT,
    (deepseek, (1, 2, 2)): DEFAULT,
    (deepseek, (2, 1, 2)): SPLIT,
    (deepseek, (2, 1, 1)): DEFAULT,
}


def workspace_bytes(worker):
    from ascend_sfa.vllm._engine import Engine

    return Engine.of(worker.vllm_config).layer.workspace_bytes


def groups_used(entries):
    return {entry[2] for entry in entries if entry[0] == "start"}


@pytest.mark.parametrize(("model", "sizes"), CASES, ids=lambda value: getattr(value, "__name__", str(value)))
def test_a_layout_matches_transformers_in_the_memory_that_vllm_profiled(model, sizes):
    span = 128 * sizes[2]
    environment = CASES[model, sizes]

    def work(engine):
        reserved = engine.on_ranks(workspace_bytes)
        engine.check(workloads.mixed())
        _, *hits = engine.check(workloads.prefix_hits(span))
        assert [answer.cached_tokens for answer in hits] == [span] * len(hits)

        assert engine.on_ranks(workspace_bytes) == reserved
        if "ASCEND_SFA_WORKSPACE" in environment:
            assert 0 < max(reserved) <= 4 << 20
        for start_up, serving in zip(engine.start_up, engine.assert_our_core_ran(), strict=True):
            before_the_profile = start_up.journal[: start_up.journal.index(("profile",))]
            assert ("stage", "reserve") in before_the_profile
            assert groups_used(serving.journal) <= groups_used(before_the_profile)

    run(work, model(), sizes, environment)
