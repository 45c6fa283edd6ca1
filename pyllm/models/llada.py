"""LLaDA, LLaDA-MoE and LLaDA2-MoE: familiar decoders whose tokens see ahead, and which fill in masks."""

from pyllm import nn
from pyllm.formats import HuggingFaceTable, heads_fill_width, integer, own_output
from pyllm.models.bailing import BAILING_MOE2, BailingMoe2
from pyllm.models.llama import Llama
from pyllm.models.qwen import QWEN3_MOE, Qwen3Moe

_UNMASKING = {
    "attention.causal": False,
    "diffusion.shift_logits": False,
    "tokenizer.ggml.mask_token_id": lambda model: model.keys.get("mask_token_id"),
}

LLADA_MOE = QWEN3_MOE.extend(
    "llada-moe",
    model_types={"llada": {}},
    requires={
        "architectures": [["LLaDAMoEModel"], ["LLaDAMoEModelLM"]],  # The dense LLaDA has the same model type.
        "is_causal": None,
        "qk_layernorm": [True],
        "clip_qkv": [None],
        "moe_router_score_function": ["softmax"],
        "moe_router_enable_expert_bias": [False],
        "routed_scaling_factor": [1],
        "shared_expert_intermediate_size": [None, 0],
    },
    keys={
        "feed_forward_length": integer("dense_intermediate_size", "intermediate_size"),
        "expert_feed_forward_length": integer("expert_intermediate_size"),
        "expert_weights_norm": None,  # The original ignores "norm_topk_prob".
        "mask_token_id": integer("mask_token_id"),
    },
    gguf_limits={"head_dim": heads_fill_width},
    gguf_keys=_UNMASKING,
    gguf_groups={"output": own_output},
)

LLADA2 = BAILING_MOE2.extend(
    "llada2",
    model_types={"llada2_moe": {}},
    # With a capacity, the tokens of a block choose their experts together.
    requires={"expert_capacity": [None], "is_causal": None},
    keys={"attention.block_length": integer("block_length", "block_size"), "mask_token_id": integer("mask_token_id")},
    gguf_keys=_UNMASKING,
)


class Llada(Llama):
    table = HuggingFaceTable(architecture="llada", model_types={})
    unmasks = True

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.Attention(self.config, weights, layer, self.rope, block=nn.WHOLE_SEQUENCE)


class LladaMoe(Qwen3Moe):
    table = LLADA_MOE
    required = ("output.weight",)
    unmasks = True
    normalizes_experts = False
    attention_block = nn.WHOLE_SEQUENCE


class Llada2(BailingMoe2):
    table = LLADA2
    unmasks = True

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.attention_block = config.count("attention.block_length", 32, most=1 << 16)
        super().__init__(config, weights)
