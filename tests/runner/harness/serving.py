"""Serves steps through a runner and compares them with transformers."""

import torch

from .runner import Chunk

TOLERANCE = 1e-4
# Request 1 is too short for PCP to split. Request 3 has a length that vllm and vllm-ascend split differently.
PROMPT_LENS = (1100, 3, 551, 9)
DECODED_TOKENS = 12


def chunk(request, computed, scheduled, **options):
    return Chunk(request, computed, scheduled, PROMPT_LENS[request], **options)


def expected(model):
    """Each request's attention inputs and outputs in transformers. Call it before the ranks fork."""
    return [model.trace(length + DECODED_TOKENS, seed) for seed, length in enumerate(PROMPT_LENS)]


def inputs_and_outputs(model, chunks):
    traces = expected(model)
    return [torch.cat([traces[c.request][kind][:, c.positions] for c in chunks], 1) for kind in (0, 1)]


def errors(runner, model, chunks, **options):
    """Runs one step. Returns each token's largest error over all layers."""
    hidden, reference = inputs_and_outputs(model, chunks)
    return (runner.step(chunks, hidden, **options) - reference).abs().amax((0, 2))


def serve(runner, model, *steps, **options):
    for chunks in steps:
        error = errors(runner, model, chunks, **options).max()
        assert error < TOLERANCE, f"error {error:.1e} in the step {chunks}"
