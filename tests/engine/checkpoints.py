"""Tiny random checkpoints, written by transformers.

usage: checkpoints.py {deepseek,glm,glm-moe} FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 32,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 99,
}
EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}


def deepseek(layers=2, **changes):
    architectures = ["DeepseekV32ForCausalLM"]
    return transformers.DeepseekV32Config(
        num_hidden_layers=layers, architectures=architectures, **SIZES | changes
    )


def glm(pattern="FSF", **changes):
    """A layer is `F` if it has an indexer, and `S` if it shares the selection of the last one that has."""
    return transformers.GlmMoeDsaConfig(
        num_hidden_layers=len(pattern),
        index_topk_pattern=pattern,
        architectures=["GlmMoeDsaForCausalLM"],
        **SIZES | changes,
    )


def glm_moe():
    return glm("FS", **EXPERTS)


@torch.no_grad()
def write(config, folder):
    """Writes the checkpoint, and returns the model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, 1 if "embed_tokens" in name else weight.shape[-1] ** -0.5)
    weights = _one_tensor_an_expert(model.state_dict())
    if hasattr(config, "num_nextn_predict_layers"):
        weights |= _mtp_layer(config, weights)
    config.save_pretrained(folder)
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
    return model


def _one_tensor_an_expert(weights):
    """transformers stacks the experts, and published checkpoints do not."""
    unstacked = {}
    for name, weight in weights.items():
        experts, _, part = name.rpartition(".")
        if not experts.endswith(".experts"):
            unstacked[name] = weight
            continue
        projections = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        for number, matrices in enumerate(weight):
            for projection, matrix in zip(projections, matrices.chunk(len(projections)), strict=True):
                unstacked[f"{experts}.{number}.{projection}.weight"] = matrix.clone()
    return unstacked


def _mtp_layer(config, weights):
    """A copy of the first layer that sees the next token's embedding, so that some drafts are accepted."""
    first, hidden = "model.layers.0.", config.hidden_size
    layer = {name.removeprefix(first): weight for name, weight in weights.items() if name.startswith(first)}
    for norm in "enorm", "hnorm", "shared_head.norm":
        layer[f"{norm}.weight"] = torch.ones(hidden)
    layer["eh_proj.weight"] = torch.eye(hidden, 2 * hidden)
    layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    layer["shared_head.head.weight"] = weights["lm_head.weight"]
    return {
        f"model.layers.{config.num_hidden_layers}.{name}": weight.clone() for name, weight in layer.items()
    }


if __name__ == "__main__":
    kinds = {"deepseek": deepseek, "glm": glm, "glm-moe": glm_moe}
    if len(sys.argv) != 3 or sys.argv[1] not in kinds:
        sys.exit(__doc__)
    write(kinds[sys.argv[1]](), sys.argv[2])
