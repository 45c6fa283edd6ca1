"""RWKV6, and Qwen2 with RWKV6's time mix in place of attention."""

from abc import ABC, abstractmethod
from dataclasses import replace
from operator import itemgetter
from typing import Any

from pyllm import nn
from pyllm.formats import (
    DECODER,
    HuggingFaceTable,
    Metadata,
    Opened,
    Rule,
    Target,
    constant,
    head_size,
    integer,
    number,
    own_output,
    reordered,
    size_of,
    transposed,
)
from pyllm.formats.mixes import block_of
from pyllm.formats.transforms import stacked, widened
from pyllm.nn import TOKENS, ops

_MIXES = "wkvrg"  # What the five blends of a token and the one before are for: decay, key, value, receptance and gate.
_HEAD_NORM_EPSILON = 64e-5


def _time_mix_tensors(module: str) -> dict[str, Target]:
    return {
        **{f"{module}.time_maa_{mix}": f"time_mix_lerp_{mix}.weight" for mix in f"x{_MIXES}"},
        **{f"{module}.time_maa_{part}": transposed(f"time_mix_{part}.weight") for part in ("w1", "w2")},
        **{f"{module}.time_decay_{part}": transposed(f"time_mix_decay_{part}.weight") for part in ("w1", "w2")},
        f"{module}.time_decay": "time_mix_decay.weight",
        f"{module}.gate": "time_mix_gate",
    }


def _hidden_size(config: Metadata) -> int:
    return config.integer("intermediate_size", config.integer("hidden_size") * 7 // 64 * 32)


def _from_rkvwg(name: str) -> Rule:
    order = ["rkvwg".index(mix) for mix in _MIXES]
    return transposed(reordered(name, lambda rows, _: rows.reshape(len(order), -1)[order], axis=0))


def _fused_blends(model: Opened) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for layer in range(model.keys.integer("block_count")):
        fused, *names = (f"blk.{layer}.time_mix_lerp_{mix}.weight" for mix in ["fused", *_MIXES])
        shape = (1, 1, model.keys.integer("embedding_length"))
        parts = [replace(widened(model.tensors[name]), shape=shape) for name in names]
        changes |= dict.fromkeys(names) | {fused: stacked(fused, parts)}
    return changes


def _rescaling(name: str, keys: Metadata) -> float:
    """In GGUF, what joins the halved stream is halved in the weights."""
    period = keys.integer("rescale_every_n_layers", 0)
    joins = name.endswith(("time_mix_output.weight", "channel_mix_value.weight"))
    return 0.5 ** ((block_of(name) or 0) // period) if joins and period else 1


_GGUF_KEYS = {
    "time_mix_extra_dim": size_of("*.time_mix_w2.weight", -1),
    "time_decay_extra_dim": size_of("*.time_mix_decay_w2.weight", -1),
}
_GGUF_GROUPS = {
    "blends": _fused_blends,
    "output": own_output,
    "keys": lambda model: {"attention.head_count": 0, "rescale_in_weights": None},
}


RWKV6 = HuggingFaceTable(
    architecture="rwkv6",
    model_types={"rwkv6": {}},
    defaults={"vocab_size": 65536, "head_size": 64, "layer_norm_epsilon": 1e-5, "rescale_every": 6},
    requires={"head_size_divisor": [8]},
    keys={
        "vocab_size": integer("vocab_size"),
        "context_length": constant(1 << 20),
        "block_count": integer("num_hidden_layers"),
        "embedding_length": integer("hidden_size"),
        "feed_forward_length": _hidden_size,
        "attention.layer_norm_epsilon": number("layer_norm_epsilon"),
        "wkv.head_size": integer("head_size"),
        "rescale_every_n_layers": integer("rescale_every"),
        "rescale_in_weights": constant(False),
    },
    # The embedding's norm is stored within the first block, as "blocks.0.pre_ln".
    root=("rwkv.", "blocks.0.pre_"),
    block_names={"blocks": "blk"},
    tensors={"embeddings": "token_embd", "ln": "token_embd_norm", "ln_out": "output_norm", "head": "output"},
    blocks={
        "ln1": "attn_norm",
        **_time_mix_tensors("attention"),
        **{f"attention.{part}": f"time_mix_{part}" for part in ("receptance", "key", "value", "output")},
        "attention.time_faaaa": "time_mix_first.weight",
        "attention.ln_x": "time_mix_ln",
        "ln2": "attn_norm_2",
        **{f"feed_forward.time_maa_{mix}": f"channel_mix_lerp_{mix}.weight" for mix in "kr"},
        **{f"feed_forward.{part}": f"channel_mix_{part}" for part in ("receptance", "key", "value")},
    },
    gguf_keys=_GGUF_KEYS,
    gguf_groups=_GGUF_GROUPS,
    gguf_factor=_rescaling,
)

RWKV6_QWEN2 = DECODER.extend(
    "rwkv6qwen2",
    model_types={"rwkv6qwen2": {"vocab_size": 151936, "intermediate_size": 22016}},
    requires={"use_rope": [False], "use_tokenshift": [True], "groupnorm_att": [False], "balance_state": [True]},
    groups={"rope": None},
    keys={
        "context_length": constant(1 << 20),
        "wkv.head_size": head_size,
        **dict.fromkeys(["attention.sliding_window", "attention.sliding_window_pattern"]),
    },
    blocks={
        **_time_mix_tensors("self_attn"),
        "self_attn.time_maa_w1": _from_rkvwg("time_mix_w1.weight"),
        "self_attn.time_maa_w2": _from_rkvwg("time_mix_w2.weight"),
        "self_attn.q_proj": "time_mix_receptance",
        "self_attn.k_proj": "time_mix_key",
        "self_attn.v_proj": "time_mix_value",
        "self_attn.o_proj": "time_mix_output",
    },
    gguf_keys=_GGUF_KEYS | {"token_shift_count": 1},
    gguf_groups=_GGUF_GROUPS,
)


def _towards_previous(x: nn.Tensor) -> nn.Tensor:
    return ops.neighbours(x, 1)[:, 0] - x


class TimeMix(ABC):
    """Linear attention, whose every input is its own blend of a token and the one before."""

    def __init__(self, config: nn.Config, weights: nn.Weights, kv_heads: int = 0) -> None:
        self.name, width = weights.name("attn_out"), config.width
        self.size, self.heads = config.count("wkv.head_size"), config.quotient(width, "wkv.head_size")
        self.repeats = config.quotient(self.heads, "attention.head_count_kv", kv_heads or self.heads)
        if "time_mix_lerp_fused.weight" in weights:
            fused = weights.stored("time_mix_lerp_fused.weight", len(_MIXES), width)
            for row, mix in enumerate(_MIXES):
                weights.add(f"time_mix_lerp_{mix}.weight", nn.recomputed(fused, (width,), itemgetter(row)))
        self.blends = {mix: weights.floats(f"time_mix_lerp_{mix}.weight", width) for mix in f"x{_MIXES}"}

        rank = config.count("time_mix_extra_dim", weights.shape("time_mix_w2.weight")[-1])
        self.blend_down = nn.Linear(weights / "time_mix_w1", width, len(_MIXES) * rank)
        self.blend_up = nn.Linear(weights / "time_mix_w2", rank, width, heads=len(_MIXES))
        rank = config.count("time_decay_extra_dim", weights.shape("time_mix_decay_w2.weight")[-1])
        self.decay_down = nn.Linear(weights / "time_mix_decay_w1", width, rank)
        self.decay_up = nn.Linear(weights / "time_mix_decay_w2", rank, width)
        self.decay_bias = weights.floats("time_mix_decay.weight", width)
        self.receptance, self.gate, self.output = (
            nn.Linear(weights / f"time_mix_{part}", width, width) for part in ("receptance", "gate", "output")
        )
        self.key, self.value = (
            nn.Linear(weights / f"time_mix_{part}", width, width // self.repeats) for part in ("key", "value")
        )

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        shift = _towards_previous(x)
        low_rank = ops.tanh(self.blend_down(x + shift * self.blends["x"]))
        offsets = self.blend_up(low_rank.reshape(TOKENS, len(_MIXES), -1))
        blended = {mix: x + shift * (offsets[:, row] + self.blends[mix]) for row, mix in enumerate(_MIXES)}
        decay = ops.exp(-ops.exp(self.decay_up(ops.tanh(self.decay_down(blended["w"]))) + self.decay_bias))
        parts = self.receptance(blended["r"]), self.key(blended["k"]), self.value(blended["v"]), decay
        queries, keys, values, decay = (part.reshape(TOKENS, -1, self.size) for part in parts)
        return self.output(self.recall(queries, keys, values, decay, self.gate(blended["g"]))).named(self.name)

    @abstractmethod
    def recall(
        self, queries: nn.Tensor, keys: nn.Tensor, values: nn.Tensor, decay: nn.Tensor, gate: nn.Tensor
    ) -> nn.Tensor:
        """From [tokens, heads, size] to the gated result, which is [tokens, width] as the gate is."""


class BonusTimeMix(TimeMix):
    """A token reads the state before it writes, and sees itself with a weight of its own."""

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        super().__init__(config, weights)
        self.bonus = weights.floats("time_mix_first.weight", self.heads, self.size)
        self.scale, self.bias = (weights.floats(f"time_mix_ln.{part}", config.width) for part in ("weight", "bias"))

    def recall(
        self, queries: nn.Tensor, keys: nn.Tensor, values: nn.Tensor, decay: nn.Tensor, gate: nn.Tensor
    ) -> nn.Tensor:
        own = (queries * keys * self.bonus).sum(axis=-1)[..., None] * values
        y = ops.linear_attention(queries, keys, values, decay, read_first=True) + own
        return (ops.layer_norm(y, _HEAD_NORM_EPSILON).reshape(TOKENS, -1) * self.scale + self.bias) * ops.silu(gate)


class GroupedTimeMix(TimeMix):
    """Heads share keys and values, and each writes as much as it forgets."""

    def recall(
        self, queries: nn.Tensor, keys: nn.Tensor, values: nn.Tensor, decay: nn.Tensor, gate: nn.Tensor
    ) -> nn.Tensor:
        grouped = (TOKENS, self.heads // self.repeats, self.repeats, self.size)
        keys = (keys[:, :, None] * (1 - decay).reshape(*grouped)).reshape(*decay.shape)
        values = values[:, :, None].broadcast_to(*grouped).reshape(*decay.shape)
        y = ops.linear_attention(queries * self.size**-0.5, keys, values, decay)
        return y.reshape(TOKENS, -1) * ops.sigmoid(gate)


class Block:
    """A time mix, then a channel mix, which also looks one token back."""

    def __init__(self, config: nn.Config, weights: nn.Weights, layer: int) -> None:
        self.name, width, hidden = weights.name("ffn_out"), config.width, config.feed_forward_widths[layer]
        # To stay within F16, the stream is halved every few layers. What joins it later must shrink to match.
        period = config.count("rescale_every_n_layers", 0, least=0)
        self.halves = period > 0 and (layer + 1) % period == 0
        self.scale = 1 if not period or config.keys.flag("rescale_in_weights", True) else 0.5 ** (layer // period)

        norm = nn.LayerNorm(weights / "attn_norm", width, config.layer_norm_epsilon)
        self.time_mix = nn.Residual(norm, BonusTimeMix(config, weights), scale=self.scale)
        self.norm = nn.LayerNorm(weights / "attn_norm_2", width, config.layer_norm_epsilon)
        self.blends = {mix: weights.floats(f"channel_mix_lerp_{mix}.weight", width) for mix in "kr"}
        self.gate = nn.Linear(weights / "channel_mix_receptance", width, width)
        self.up = nn.Linear(weights / "channel_mix_key", width, hidden)
        self.down = nn.Linear(weights / "channel_mix_value", hidden, width)

    def __call__(self, x: nn.Tensor, narrow: nn.Layer) -> nn.Tensor:
        x = self.time_mix(x)
        y = self.norm(x)
        x, y, shift = narrow(x), narrow(y), narrow(_towards_previous(y))
        gate = ops.sigmoid(self.gate(y + shift * self.blends["r"]))
        y = (gate * self.down(nn.relu_squared(self.up(y + shift * self.blends["k"])))).named(self.name)
        x = x + (y if self.scale == 1 else y * self.scale)
        return x * 0.5 if self.halves else x


class Rwkv6(nn.Decoder):
    table = RWKV6
    required = ("output.weight", "*_norm.bias", "*_norm_2.bias")

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        super().__init__(config, weights)
        self.embedding_norm = self.make_norm(weights / "token_embd_norm")

    def make_block(self, weights: nn.Weights, layer: int) -> nn.AnyBlock:
        return Block(self.config, weights, layer)

    def make_norm(self, weights: nn.Weights) -> nn.Layer:
        return nn.LayerNorm(weights, self.config.width, self.config.layer_norm_epsilon)

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        return super().forward(self.embedding_norm(x), batch)


class Rwkv6Qwen2(nn.Decoder):
    table = RWKV6_QWEN2
    required = ("output.weight",)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return GroupedTimeMix(self.config, weights, self.config.count("attention.head_count_kv", 0, least=0))
