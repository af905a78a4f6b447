"""Puts the layer into a Hugging Face DeepSeek-V3.2 or GLM-5 model, and checks that the tokens stay the same.

It needs torch and transformers, and runs one request on the CPU. By default the model is small and has random
weights, so nothing is downloaded. The exit status is 1 if the tokens differ.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.deepseek_v32.modeling_deepseek_v32 import (
    apply_rotary_pos_emb,
    apply_rotary_pos_emb_interleave,
)

import ascend_sfa as sfa

NEW_TOKENS = 24


class SparseAttention(torch.nn.Module):
    """Takes the place of transformers' attention module, and keeps its projections and RoPE.

    The caches, the top-k selection and the attention over the selected keys are the layer's.
    """

    def __init__(self, original: torch.nn.Module, layer: sfa.Layer, num_blocks: int) -> None:
        super().__init__()
        self.original = original
        self.layer = layer
        self.cache = layer.allocate_cache(num_blocks, has_indexer=original.indexer is not None)
        self.is_glm = original.config.model_type == "glm_moe_dsa"

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        prev_topk_indices: torch.Tensor | None = None,
        **_unused: Any,
    ) -> tuple[torch.Tensor | None, ...]:
        original = self.original
        # The layer's tensors have no batch axis: they are [tokens, heads, width] or [tokens, width].
        hidden = hidden_states[0]
        cos, sin = (table[0] for table in position_embeddings)

        q_latent = original.q_a_layernorm(original.q_a_proj(hidden))
        q = original.q_b_proj(q_latent).unflatten(-1, (original.num_heads, -1))
        q_nope, q_rope = q.split([original.qk_nope_head_dim, original.qk_rope_head_dim], dim=-1)
        kv = original.kv_a_proj_with_mqa(hidden)
        kv_latent, k_rope = kv.split([original.kv_lora_rank, original.qk_rope_head_dim], dim=-1)
        kv_latent = original.kv_a_layernorm(kv_latent)
        q_rope, k_rope = apply_rotary_pos_emb_interleave(q_rope, k_rope[:, None], cos, sin)

        # transformers expands each cached latent to a key and a value for every head. The layer attends to
        # the latents themselves, so the key matrix goes into the queries and the value matrix comes after.
        expansion = original.kv_b_proj.weight.unflatten(0, (original.num_heads, -1))
        to_key, to_value = expansion.split([original.qk_nope_head_dim, original.v_head_dim], dim=1)
        q_nope = torch.einsum("thn,hnc->thc", q_nope, to_key)

        if original.indexer is None:
            # Some of GLM's layers reuse the selection of an earlier one.
            selection = {"topk": prev_topk_indices}
        else:
            selection = self.indexer_inputs(hidden, q_latent, cos, sin)
        latents, topk = self.layer.forward(q_nope, q_rope, kv_latent, k_rope[:, 0], self.cache, **selection)

        values = torch.einsum("thc,hvc->thv", latents, to_value)
        output = original.o_proj(values.flatten(1))[None]
        # The second result stands for the attention weights, which the layer does not return.
        return (output, None, topk) if self.is_glm else (output, None)

    def indexer_inputs(
        self, hidden: torch.Tensor, q_latent: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        indexer = self.original.indexer
        q = indexer.wq_b(q_latent).unflatten(-1, (indexer.n_heads, -1))
        k = indexer.k_norm(indexer.wk(hidden))[:, None]
        rotate = apply_rotary_pos_emb_interleave if self.is_glm else apply_rotary_pos_emb
        width = indexer.qk_rope_head_dim
        q[..., :width], k[..., :width] = rotate(q[..., :width], k[..., :width], cos, sin)
        # transformers also scales the scores by a positive constant, which cannot change the top-k.
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        return {"index_q": q, "index_k": k[:, 0], "index_weights": weights.to(q.dtype)}


def use_sparse_attention(model: PreTrainedModel, max_length: int) -> None:
    """Changes `model` so that `generate` runs on the layer, for one request of up to `max_length` tokens."""
    shape = sfa.Model.from_json(model.config.to_json_string(use_diff=False)).shape
    topology = sfa.Topology()
    limits = sfa.Limits(max_tokens=max_length, max_requests=1, max_model_len=max_length)
    planner = sfa.Planner(topology, limits)
    blocks = list(range(math.ceil(max_length / topology.block_tokens)))

    # One Layer serves all of the model's layers, and each of them has a cache of its own.
    layer = sfa.Layer(sfa.LayerConfig(topology, shape, model.dtype, limits))
    for decoder_layer in model.model.layers:
        decoder_layer.self_attn = SparseAttention(decoder_layer.self_attn, layer, len(blocks))

    prompt_len = 0

    def plan_step(_module: torch.nn.Module, _args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        """Runs once a step, before the first layer."""
        nonlocal prompt_len
        positions = inputs.get("position_ids")
        if positions is None or len(positions) != 1 or (positions.diff() != 1).any():
            raise ValueError("pass one request without padding, through generate() or with position_ids")
        num_computed = int(positions[0, 0])
        num_scheduled = positions.shape[1]
        if num_computed == 0:
            prompt_len = num_scheduled
        planner.split(sfa.Batch([num_computed], [num_scheduled], [prompt_len], [blocks]))
        layer.load(planner)

    model.model.register_forward_pre_hook(plan_step, with_kwargs=True)


@torch.no_grad()
def random_model(family: str) -> PreTrainedModel:
    """Three layers without experts, which select 32 keys for each query."""
    sizes = {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "index_n_heads": 16,
        "index_topk": 32,
    }
    if family == "glm":
        # The second layer shares the first one's selection.
        config = transformers.GlmMoeDsaConfig(**sizes, index_topk_pattern="FSF")
    else:
        config = transformers.DeepseekV32Config(**sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    # With transformers' small initial weights, attention would hardly affect the tokens.
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
    return model


def generate(model: PreTrainedModel, prompt: torch.Tensor) -> list[int]:
    """The likeliest token at each step. An end-of-text token does not stop it."""
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
    )
    return tokens[0, -NEW_TOKENS:].tolist()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--family", choices=["deepseek", "glm"], default="deepseek", help="the random model")
    source.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="an unquantised model of your own")
    options = parser.parse_args(arguments)

    # Both runs are in float32: in 16 bits they round differently, which can change a close choice.
    torch.manual_seed(0)
    if options.checkpoint is None:
        model = random_model(options.family)
    elif not (options.checkpoint / "config.json").is_file():
        parser.error(f"{options.checkpoint} has no config.json")
    else:
        model = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=torch.float32)
    if model.config.model_type not in ("deepseek_v32", "glm_moe_dsa"):
        parser.error(f"the model type is {model.config.model_type}, not deepseek_v32 or glm_moe_dsa")

    topk = model.config.index_topk
    prompt_len = 5 * topk
    prompt = torch.randint(model.config.vocab_size, (1, prompt_len))
    print(f"{model.config.model_type}: a prompt of {prompt_len} tokens, of which each query selects {topk}")

    expected = generate(model, prompt)
    print("transformers:", *expected)
    use_sparse_attention(model, prompt_len + NEW_TOKENS)
    found = generate(model, prompt)
    print("ascend-sfa:  ", *found)

    if found != expected:
        print("The tokens differ.", file=sys.stderr)
        return 1
    print("The tokens are the same.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
