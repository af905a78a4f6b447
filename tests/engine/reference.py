"""Holds the engine's answers against transformers'."""

from typing import NamedTuple

import torch

TOLERANCE = 1e-3


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """For each new token, the likeliest candidates."""
    cached_tokens: int


@torch.no_grad()
def assert_matches(model, answer):
    """Each token is transformers' greedy choice, and each log-probability is transformers' too."""
    logits = model(torch.tensor([answer.prompt + answer.tokens[:-1]]), use_cache=False).logits
    expected = logits[0, len(answer.prompt) - 1 :].log_softmax(-1)
    errors = [
        max(abs(value - float(row[token])) for token, value in found.items())
        for row, found in zip(expected, answer.logprobs, strict=True)
    ]
    where = f"a prompt of {len(answer.prompt)} tokens has the errors {errors}"
    assert answer.tokens == expected.argmax(-1).tolist(), where
    assert all(error <= TOLERANCE for error in errors), where
