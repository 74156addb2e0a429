"""Real architectures at toy size, with random weights."""

import torch
import transformers

WINDOW = 8
SIZE = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
}
LAYER_TYPES = ["sliding_attention", "full_attention"] * 3
HEADS = [(0, 1), (1, 3), (2, 0), (4, 2), (5, 1)]  # In Gemma-4, layers 4 and 5 share keys.


def build_config(architecture, **changes):
    match architecture:
        case "gemma4":
            options = {
                "global_head_dim": 64,
                "num_kv_shared_layers": 2,
                "hidden_size_per_layer_input": 32,
                "vocab_size_per_layer_input": changes.get("vocab_size", SIZE["vocab_size"]),
                "final_logit_softcapping": 30.0,
            }
            config_class = transformers.Gemma4TextConfig
        case "gemma3":
            config_class, options = transformers.Gemma3TextConfig, {"query_pre_attn_scalar": 20}
        case "qwen3":
            config_class, options = transformers.Qwen3Config, {"use_sliding_window": True}
        case "smollm3":
            config_class = transformers.SmolLM3Config
            options = {"use_sliding_window": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        case "llama":  # With YaRN, RoPE also scales the keys.
            config_class = transformers.LlamaConfig
            rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
            return config_class(**SIZE | {"rope_parameters": rope} | changes)
        case "hunyuan":  # `FusedDecoder` does not implement it.
            config_class = transformers.HunYuanDenseV1Config
            rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0, "alpha": 1000.0}
            return config_class(**SIZE | {"rope_parameters": rope} | changes)
    return config_class(**SIZE | options | {"sliding_window": WINDOW, "layer_types": LAYER_TYPES} | changes)


def build_causal_model(architecture, attention, **changes):
    torch.manual_seed(0)
    untied = build_config(architecture, tie_word_embeddings=False, **changes)  # Tied ones only echo their input.
    model = transformers.AutoModelForCausalLM.from_config(untied, attn_implementation=attention).eval()
    for name, tensor in model.state_dict().items():
        if "norm" in name or "layer_scalar" in name:  # Their initial values are neutral, which would hide a mix-up.
            tensor += 0.1 * torch.randn_like(tensor)
    return model
