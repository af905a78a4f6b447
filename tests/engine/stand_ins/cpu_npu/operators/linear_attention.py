"""The operators of GLM-5.3-Flash's linear-attention layers, and of its residual streams."""

from itertools import pairwise

import torch
from torch.nn import functional

FLA = {"causal_conv1d_fn", "causal_conv1d_update", "chunk_kda_fwd", "recurrent_kda"}
CUSTOM = {"npu_hc_pre_v2", "npu_hc_post"}


def _rows(starts):
    """The number and the tokens of each row that has any."""
    for row, (start, end) in enumerate(pairwise(map(int, starts))):
        if end > start:
            yield row, slice(start, end)


def _convolve(history, x, weight):
    windows = torch.cat([history, x]).float().unfold(0, len(weight), 1)
    return functional.silu((windows * weight.float().T).sum(-1)).to(x.dtype)


def causal_conv1d_fn(x, weight, bias, conv_states, query_start_loc, cache_indices, **options):
    """A state starts with the inputs that the next token's window needs."""
    assert bias is None
    kept = len(weight) - 1
    out = torch.zeros_like(x)
    for row, tokens in _rows(query_start_loc):
        if cache_indices[row] in (options["pad_slot_id"], options["null_block_id"]):
            continue
        state = conv_states[cache_indices[row], :kept]
        history = state if options["has_initial_state"][row] else torch.zeros_like(state)
        out[tokens] = _convolve(history, x[tokens], weight)
        state.copy_(torch.cat([history, x[tokens]])[-kept:])
    return out


def causal_conv1d_update(x, conv_states, weight, conv_state_indices, query_start_loc, out, **options):
    """A state also keeps the drafts' inputs, and the next step skips as many as were accepted."""
    kept = len(weight) - 1
    accepted = options["num_accepted_tokens"]
    for row, tokens in _rows(query_start_loc):
        if conv_state_indices[row] == options["null_block_id"]:
            continue
        state = conv_states[conv_state_indices[row]]
        first = 0 if accepted is None else int(accepted[row]) - 1
        history = state[first : first + kept]
        out[tokens] = _convolve(history, x[tokens], weight)
        inputs = torch.cat([history[1:], x[tokens]])
        state[: len(inputs)] = inputs
    return out


class _DeltaRule:
    """Kimi delta attention. A state is `[heads, value, key]`."""

    def __init__(self, q, k, v, gate, beta, scale, options):
        assert options["state_v_first"]
        assert options["safe_gate"]
        assert options["use_qk_l2norm_in_kernel"]
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q[0].float(), k[0].float()))
        gate = gate[0].float() + options["dt_bias"].view(gate.shape[2:])
        self._decay = (options["lower_bound"] * (options["A_log"].exp()[:, None] * gate).sigmoid()).exp()
        self._q = q * scale
        self._k = k
        self._v = v[0].float()
        self._beta = beta[0].float()
        self.out = torch.zeros_like(v)

    def advance(self, state, token):
        """Updates `state` in place, and writes the token's output."""
        key = self._k[token, :, None]
        state *= self._decay[token, :, None]
        change = (self._v[token, :, None] - key @ state.mT) * self._beta[token, :, None, None]
        state.baddbmm_(change.mT, key)
        self.out[0, token] = (self._q[token, :, None] @ state.mT)[:, 0]


def chunk_kda_fwd(q, k, v, gate, beta, scale, chunk_size, initial_state, cu_seqlens, **options):
    rule = _DeltaRule(q, k, v, gate, beta, scale, options)
    states = initial_state.clone()
    for row, tokens in _rows(cu_seqlens):
        for token in range(tokens.start, tokens.stop):
            rule.advance(states[row], token)
    return rule.out, states


def recurrent_kda(q, k, v, gate, beta, states, cu_seqlens, ssm_state_indices, scale, **options):
    """Each token's state goes to a slot of its own, and a step starts from the last accepted token's."""
    assert options["use_beta_sigmoid_in_kernel"]
    rule = _DeltaRule(q, k, v, gate, beta.float().sigmoid(), scale, options)
    accepted = options["num_accepted_tokens"]
    for row, tokens in _rows(cu_seqlens):
        slots = ssm_state_indices[row].view(-1).tolist()
        first = slots[0 if accepted is None else int(accepted[row]) - 1]
        if first <= 0:
            continue
        state = states[first].float().clone()
        for slot, token in zip(slots, range(tokens.start, tokens.stop), strict=False):
            rule.advance(state, token)
            states[slot] = state
    return rule.out, None


def npu_hc_pre_v2(x, weight, scale, base, streams, iterations, norm_epsilon, epsilon):
    """Returns a layer's input, the weights of its output in each stream, and the streams' mixing matrix."""
    flat = x.flatten(1).float()
    sizes = [streams, streams, streams**2]
    logits = functional.rms_norm(flat, flat.shape[1:], eps=norm_epsilon) @ weight.T
    pre, post, mix = (logits * scale.repeat_interleave(torch.tensor(sizes)) + base).split(sizes, -1)
    mix = mix.unflatten(-1, (streams, streams)).softmax(-1) + epsilon
    for axis in [-2] + [-1, -2] * (iterations - 1):
        mix = mix / (mix.sum(axis, keepdim=True) + epsilon)
    layer_input = ((pre.sigmoid() + epsilon)[..., None] * x).sum(1)
    return layer_input.to(x.dtype), 2 * post.sigmoid(), mix


def npu_hc_post(x, residual, post, mix):
    return (post[..., None] * x[..., None, :] + mix.mT @ residual.float()).to(x.dtype)
