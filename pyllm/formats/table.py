"""The declarative table by which a model file says how a Hugging Face checkpoint maps to GGUF's conventions."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pyllm.errors import ModelFileError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.config import Setting, head_size, integer, number, rope_settings, sliding_layers
from pyllm.formats.metadata import Metadata
from pyllm.formats.transforms import Rule, stacked, widened

Target = str | Rule | None
"""What becomes of a tensor: it gets this name, it goes through this rule, or it is dropped."""

_INDEX = re.compile(r"(?<=\.)\d{1,9}(?=\.|$)", re.ASCII)


class _Route(NamedTuple):
    """A tensor's way through a table. Its new names go between `prefix` and `suffix`."""

    target: Target
    prefix: str
    suffix: str
    stack: str | None = None
    position: int = 0


@dataclass(frozen=True, kw_only=True)
class HuggingFaceTable:
    """How one family's config.json and tensors become GGUF's keys and tensors.

    Tensors are listed without ".weight" or ".bias", which carry over. A name listed in full gets exactly the new name
    given. A "*" stands for a number, and stacks those tensors in its order.
    """

    architecture: str
    """The family's name in GGUF."""
    model_types: Mapping[str, Mapping[str, Any]]
    """The values of "model_type" that the table serves, each with the defaults in which it differs from `defaults`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values that transformers gives to settings that config.json leaves out."""
    requires: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Settings that GGUF has no key for, each with the values that the forward pass implements."""
    keys: Mapping[str, Setting] = field(default_factory=dict)
    """GGUF's keys, less the architecture's prefix."""
    groups: Mapping[str, Callable[[Metadata], Mapping[str, Any]]] = field(default_factory=dict)
    """Functions that derive several keys, or tensors, together. They have names so that `extend` can replace them."""
    tensors: Mapping[str, Target] = field(default_factory=dict)
    """The tensors outside the blocks."""
    blocks: Mapping[str, Target] = field(default_factory=dict)
    """The tensors of each block."""
    block_names: Mapping[str, str] = field(default_factory=lambda: {"layers": "blk"})
    """What comes before a block's number, in the checkpoint and in GGUF."""
    root: str = "model."
    """A prefix that the checkpoint's names may have."""

    def extend(
        self, architecture: str, model_types: Mapping[str, Mapping[str, Any]], **more: Any
    ) -> "HuggingFaceTable":
        """The table of a related family. Mappings in `more` add to this table's, and other values replace them."""
        merged: dict[str, Any] = {
            name: {**getattr(self, name), **new} if isinstance(new, Mapping) else new for name, new in more.items()
        }
        return replace(self, architecture=architecture, model_types=model_types, **merged)

    def settings(self, config: Metadata) -> dict[str, Any]:
        """The GGUF keys, and any tensors, that follow from a configuration."""
        settings = {key: setting(config) for key, setting in self.keys.items()}
        for group in self.groups.values():
            settings |= group(config)
        return settings

    def drops(self, name: str) -> bool:
        """Whether the checkpoint's tensor of this name is known to be of no use."""
        route = self._route(name)
        return route is not None and route.target is None

    def convert(self, sources: Mapping[str, StoredTensor], settings: Metadata) -> dict[str, StoredTensor]:
        """A checkpoint's tensors in GGUF's form. Those that the table does not list keep their names."""
        routed: list[tuple[StoredTensor, _Route]] = []
        stacks: dict[_Route, dict[int, StoredTensor]] = defaultdict(dict)
        for name, tensor in sources.items():
            route = self._route(name) or _Route(name, "", "")
            if route.stack:
                stacks[route._replace(position=0)][route.position] = tensor
            else:
                routed.append((tensor, route))
        for route, parts in stacks.items():
            name = str(route.stack)
            if gaps := set(range(len(parts))) - parts.keys():
                raise ModelFileError(f"tensor {name.replace('*', str(min(gaps)))!r} is missing")
            routed.append((stacked(name, [parts[position] for position in sorted(parts)]), route))

        converted: dict[str, StoredTensor] = {}
        for tensor, (target, prefix, suffix, *_) in routed:
            results = target(tensor, settings) if callable(target) else {target: tensor} if target else {}
            for stem, result in results.items():
                name = prefix + stem + suffix
                if name in converted:
                    raise ModelFileError(f"{tensor.name!r} and another tensor both stand for {name!r}")
                # GGUF holds norms and biases as F32 whatever the matrices are.
                converted[name] = replace(widened(result) if len(result.shape) == 1 else result, name=name)
        return converted

    def _route(self, name: str) -> _Route | None:
        local, prefix, targets = name.removeprefix(self.root), "", self.tensors
        for source, renamed in self.block_names.items():
            if block := re.fullmatch(rf"{re.escape(source)}\.(\d+)\.(.+)", local, re.ASCII):
                local, prefix, targets = block[2], f"{renamed}.{block[1]}.", self.blocks
                break
        for suffix in filter(local.endswith, ["", ".weight", ".bias"]):
            stem = local.removesuffix(suffix)
            if stem in targets and "*" not in stem:
                return _Route(targets[stem], prefix, suffix)
            if (index := _INDEX.search(stem)) and (pattern := _INDEX.sub("*", stem, count=1)) in targets:
                stack = name.removesuffix(local) + pattern + suffix
                return _Route(targets[pattern], prefix, suffix, stack, int(index[0]))
        return None


DECODER = HuggingFaceTable(
    architecture="",
    model_types={},
    defaults={
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    },
    requires={"hidden_act": ["silu", "swish"]},
    keys={
        "vocab_size": integer("vocab_size"),
        "context_length": integer("max_position_embeddings"),
        "block_count": integer("num_hidden_layers"),
        "embedding_length": integer("hidden_size"),
        "feed_forward_length": integer("intermediate_size"),
        "attention.head_count": integer("num_attention_heads"),
        "attention.head_count_kv": integer("num_key_value_heads", "num_attention_heads"),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": number("rms_norm_eps"),
        "attention.sliding_window": integer("sliding_window"),
        "attention.sliding_window_pattern": sliding_layers,
        "expert_count": integer("num_experts", "num_local_experts"),
        "expert_used_count": integer("num_experts_per_tok"),
    },
    groups={"rope": rope_settings},
    tensors={"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output", "rotary_emb.inv_freq": None},
    blocks={
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.rotary_emb.inv_freq": None,
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    },
)
"""The names that most decoders in transformers share. A family's table extends it with what differs."""
