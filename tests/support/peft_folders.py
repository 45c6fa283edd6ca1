"""Tiny random models with adapters, as the peft library saves them."""

import pytest

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*up_proj": 7}, "alpha_pattern": {"mlp.down_proj": 20}}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
CASES = {
    "patterns": ("llama", {}, PATTERNS),
    "rslora": ("llama", {}, {"use_rslora": True, "bias": "all", **PATTERNS}),
    "embedding and output": ("llama", {}, ENDS),
    "tied embedding": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
    "tied output": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
    "kept tied": ("llama", {"tie_word_embeddings": True}, ENDS | {"ensure_weight_tying": True}),
    "scaled embedding": ("gemma2", {"head_dim": 16}, {"target_modules": ["embed_tokens", "q_proj"]}),
    "fused experts": ("mixtral", EXPERTS, FUSED | {"alpha_pattern": {"down_proj": 3}}),
    "experts and router": ("mixtral", EXPERTS, {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "transposed experts": ("gpt_oss", EXPERTS | {"head_dim": 16, "intermediate_size": 64}, FUSED),
    "transposed matrices": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "c_fc", "lm_head", "wpe"]}),
    "merged matrices": ("phi3", {}, {}),
    "rows by head": ("bloom", {}, {}),
    "latent attention": ("deepseek_v3", LATENT, {}),
    "reordered columns": ("qwen3_5_text", HYBRID, {}),
}


def adapt(base, folder, **settings):
    """Save a model and a random adapter of it, and return the adapted model."""
    peft = pytest.importorskip("peft")
    base.save_pretrained(folder / "base")
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(base, config).eval().requires_grad_(False)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, 0.1)
    adapted.save_pretrained(folder / "adapter")
    return adapted


def adapt_case(transformers, folder, case):
    import torch

    torch.manual_seed(0)
    model_type, sizes, settings = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    return adapt(transformers.AutoModelForCausalLM.from_config(config), folder, **settings)
