"""Tiny random checkpoints, written by transformers.

usage: checkpoints.py {deepseek,glm,glm-moe,glm-flash} FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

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
# From GLM-5.3-Flash's published configuration. vllm-ascend needs these fields, and assumes this epsilon.
GLM_FLASH = {
    "index_kpool": 4,
    "index_share_for_mtp_iteration": True,
    "mhc": True,
    "mla_use_nope": True,
    "rms_norm_eps": 1e-5,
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


def glm_flash(pattern="LFF", **changes):
    """GLM-5.3-Flash, which is published with a vision tower. A layer is `L` if it has linear attention."""
    layers = {
        "num_hidden_layers": len(pattern),
        "layer_types": ["linear_attention" if kind == "L" else "indexed_attention" for kind in pattern],
        "mlp_layer_types": ["dense"] * len(pattern),
        "qk_rope_head_dim": 0,
        # Their state makes vllm-ascend choose blocks of several pages, as it does for the real model.
        "linear_num_heads": 16,
        "pad_token_id": None,
    }
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 4, "intermediate_size": 64}
    return transformers.Glm5NextConfig(
        text_config=SIZES | GLM_FLASH | layers | changes,
        vision_config=vision | {"out_hidden_size": SIZES["hidden_size"], "projection_intermediate_size": 64},
        architectures=["Glm5NextForConditionalGeneration"],
    )


def write(config, folder):
    """Writes the checkpoint, and returns the model."""
    file = Path(folder, "model.safetensors")
    if config.model_type == "glm5_next":
        model = _random(transformers.AutoModelForImageTextToText, config)
        # This also gives the weights their published names.
        model.save_pretrained(folder)
        weights = load_file(file)
        weights |= _mtp_layer(config.text_config, weights, "model.language_model")
    else:
        model = _random(transformers.AutoModelForCausalLM, config)
        config.save_pretrained(folder)
        weights = _one_tensor_an_expert(model.state_dict())
        if hasattr(config, "num_nextn_predict_layers"):
            weights |= _mtp_layer(config, weights, "model")
    save_file(weights, file, {"format": "pt"})
    return model


@torch.no_grad()
def _random(auto_class, config):
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, 1 if "embed_tokens" in name else weight.shape[-1] ** -0.5)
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


def _mtp_layer(config, weights, root):
    """A copy of the first sparse layer. It sees the next token's embedding, so some drafts are accepted."""
    indexer = min(name for name in weights if ".self_attn.indexer." in name)
    first = indexer.partition("self_attn")[0]
    layer = {name.removeprefix(first): weight for name, weight in weights.items() if name.startswith(first)}
    # An MTP layer has a single residual stream.
    layer = {name: weight for name, weight in layer.items() if not name.startswith("hc_")}
    hidden = config.hidden_size
    for norm in "enorm", "hnorm", "shared_head.norm":
        layer[f"{norm}.weight"] = torch.ones(hidden)
    layer["eh_proj.weight"] = torch.eye(hidden, 2 * hidden)
    layer["embed_tokens.weight"] = weights[f"{root}.embed_tokens.weight"]
    layer["shared_head.head.weight"] = weights["lm_head.weight"]
    prefix = f"{root}.layers.{config.num_hidden_layers}"
    return {f"{prefix}.{name}": weight.clone() for name, weight in layer.items()}


if __name__ == "__main__":
    kinds = {"deepseek": deepseek, "glm": glm, "glm-moe": glm_moe, "glm-flash": glm_flash}
    if len(sys.argv) != 3 or sys.argv[1] not in kinds:
        sys.exit(__doc__)
    write(kinds[sys.argv[1]](), sys.argv[2])
