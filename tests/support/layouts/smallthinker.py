"""SmallThinker."""


def write_folder(contents, folder, **settings):
    config = {"model_type": "smallthinker", "vocab_size": 160, "hidden_size": 64, "num_hidden_layers": 5}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 0.02}
    config |= {"moe_num_primary_experts": 8, "moe_num_active_primary_experts": 2, "moe_ffn_hidden_size": 16}
    config |= {"rope_theta": 500, "sliding_window_size": 8, "tie_word_embeddings": False}
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    block = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    block |= {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "output")}
    block |= {f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{part}" for part in ("gate", "up", "down")}
    block["ffn_gate_inp"] = "block_sparse_moe.primary_router"
    return contents.write_folder(folder, config | settings, names, "model.layers", block)
