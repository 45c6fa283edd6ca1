"""The numbers by which llama.cpp names its settings."""

DEFAULT_SEED = 0xFFFFFFFF
UNSPECIFIED = -1

SPLIT_MODES = {0: "none", 1: "layer", 2: "row", 3: "tensor"}
ROPE_SCALINGS = {UNSPECIFIED: "unspecified", 0: "none", 1: "linear", 2: "yarn", 3: "longrope"}
POOLINGS = {UNSPECIFIED: "unspecified", 0: "none", 1: "mean", 2: "cls", 3: "last", 4: "rank"}
ATTENTIONS = {UNSPECIFIED: "unspecified", 0: "causal", 1: "non_causal"}
CACHE_TYPES = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl", 30: "bf16"}

_GROUPS = {
    "LLAMA_SPLIT_MODE": SPLIT_MODES,
    "LLAMA_ROPE_SCALING_TYPE": ROPE_SCALINGS,
    "LLAMA_POOLING_TYPE": POOLINGS,
    "LLAMA_ATTENTION_TYPE": ATTENTIONS,
    "GGML_TYPE": CACHE_TYPES,
    "GGML_NUMA_STRATEGY": dict(enumerate(["disabled", "distribute", "isolate", "numactl", "mirror"])),
}
VALUES = {"LLAMA_DEFAULT_SEED": DEFAULT_SEED} | {
    f"{prefix}_{name.upper()}": number for prefix, group in _GROUPS.items() for number, name in group.items()
}
"""By the names that programs import."""
