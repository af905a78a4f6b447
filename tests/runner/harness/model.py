"""A small random model: transformers' results for it, and vLLM's attention layers with its weights."""

from functools import cache

import torch
import transformers
from vllm.utils.torch_utils import set_default_torch_dtype

SIZES = {
    "vocab_size": 32,
    "hidden_size": 128,
    "intermediate_size": 16,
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
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 131072,
    "attn_implementation": "eager",
}


class Model:
    def __init__(self, config):
        torch.manual_seed(0)
        self.config, self.trace = config, cache(self._trace)
        self.reference = transformers.AutoModel.from_config(config).eval()
        for module in self.reference.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, module.in_features**-0.5)

    def _trace(self, length, seed):
        """The attention inputs and outputs for one random sequence, each [layers, length, hidden]."""
        inputs, outputs = [], []

        def record(_module, _args, kwargs, result):
            inputs.append(kwargs["hidden_states"][0])
            outputs.append(result[0][0])

        hooks = [
            block.self_attn.register_forward_hook(record, with_kwargs=True) for block in self.reference.layers
        ]
        embeddings = torch.randn(
            1, length, SIZES["hidden_size"], generator=torch.Generator().manual_seed(seed)
        )
        self.reference(inputs_embeds=embeddings, use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.stack(inputs), torch.stack(outputs)

    def vllm_layers(self, vllm_config):
        """vLLM's attention layer for each block. Blocks past the config's count become MTP layers."""
        from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention

        config, dtype = vllm_config.model_config.hf_config, vllm_config.model_config.dtype
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        shared_topk = torch.zeros(tokens, config.index_topk, dtype=torch.int32)
        layers = []
        for number, block in enumerate(self.reference.layers):
            with set_default_torch_dtype(dtype):
                layer = DeepseekV2MLAAttention(
                    vllm_config,
                    config,
                    config.hidden_size,
                    config.num_attention_heads,
                    config.qk_nope_head_dim,
                    config.qk_rope_head_dim,
                    config.v_head_dim,
                    config.q_lora_rank,
                    config.kv_lora_rank,
                    config.max_position_embeddings,
                    vllm_config.cache_config,
                    prefix=f"model.layers.{number}.self_attn",
                    topk_indices_buffer=shared_topk,
                )
            load_weights(layer, block.self_attn.state_dict())
            layers.append(layer.mla_attn.mla_attn)
            layers[-1].impl.process_weights_after_loading(dtype)
        return layers


def load_weights(layer, weights):
    fused = {
        "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
        "indexer.wk_weights_proj": ("indexer.wk", "indexer.weights_proj"),
    }
    for name, parts in fused.items():
        if f"{parts[0]}.weight" in weights:
            weights[f"{name}.weight"] = torch.cat([weights[f"{part}.weight"] for part in parts])
    for name, parameter in layer.named_parameters():
        if name not in weights:
            continue
        if parameter.shape == weights[name].shape:
            parameter.copy_(weights[name])
        else:
            parameter.weight_loader(parameter, weights[name].to(parameter.dtype))


@cache
def deepseek(layers=1):
    architectures = ["DeepseekV32ForCausalLM"]
    return Model(
        transformers.DeepseekV32Config(num_hidden_layers=layers, architectures=architectures, **SIZES)
    )


@cache
def glm_with_shared_topk():
    """Three layers, of which the second has no indexer and reuses the first one's selection."""
    architectures = ["GlmMoeDsaForCausalLM"]
    return Model(
        transformers.GlmMoeDsaConfig(
            num_hidden_layers=3, index_topk_pattern="FSF", architectures=architectures, **SIZES
        )
    )
