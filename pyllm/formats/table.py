"""The declarative table by which a model file says how a Hugging Face checkpoint maps to GGUF's conventions."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pyllm.errors import ModelFileError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.config import Setting, head_size, integer, labels, number, sliding_layers
from pyllm.formats.export import Addition, Limit, Opened, implied, lacks
from pyllm.formats.metadata import Metadata
from pyllm.formats.rope import rope_settings
from pyllm.formats.rules import Target, applied, full_precision, scoring, split
from pyllm.formats.transforms import stacked, widened

# Early BERT files call a norm's weight and bias gamma and beta.
_SUFFIXES = {"": "", ".weight": ".weight", ".bias": ".bias", ".gamma": ".weight", ".beta": ".bias"}
_INDEX = re.compile(r"(?<=\.)\d{1,9}(?=\.|$)", re.ASCII)
_REMOVABLE = {"keys", "groups", "requires", "required", "gguf_limits", "gguf_keys", "gguf_groups", "gguf_variants"}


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
    given, as in `"mixer.dt_bias": "ssm_dt.bias"`. A "*" stands for a number, and stacks those tensors in its order.
    The rules for tensors are in `rules`, the settings for `keys` in `config`, and the groups for RoPE in `rope`.

    Blocks for multi-token prediction, which follow the last layer, are dropped. If the table has an "output" that an
    untied base model was saved without, the folder opens with the key "has_output" set to false.
    """

    architecture: str
    """The family's name in GGUF."""
    model_types: Mapping[str, Mapping[str, Any]]
    """The values of "model_type" that the table serves, each with the defaults in which it differs from `defaults`.

    For a multimodal checkpoint, list its outer type too. Settings then come from its "text_config", with the defaults
    of the type named there, or with those of the outer type if the table does not list that one.
    """
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values that transformers gives to settings that config.json leaves out."""
    requires: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Settings that GGUF has no key for, each with the values that the forward pass implements."""
    keys: Mapping[str, Setting] = field(default_factory=dict)
    """GGUF's keys, less the architecture's prefix."""
    groups: Mapping[str, Callable[[Metadata], Mapping[str, Any]]] = field(default_factory=dict)
    """Functions that derive several keys, or tensors, together. They have names so that `extend` can replace them."""
    required: Mapping[str, Setting] = field(default_factory=dict)
    """Patterns as in `Architecture.required`, each with whether config.json calls for those tensors, if it says."""
    tensors: Mapping[str, Target] = field(default_factory=dict)
    """The tensors outside the blocks."""
    blocks: Mapping[str, Target] = field(default_factory=dict)
    """The tensors of each block."""
    block_names: Mapping[str, str] = field(default_factory=lambda: {"layers": "blk"})
    """What comes before a block's number, in the checkpoint and in GGUF, as in `{"encoder.block": "enc.blk"}`."""
    stack_blocks: Mapping[str, Mapping[str, Target]] = field(default_factory=dict)
    """For a key of `block_names`, the tensors in which that stack's blocks differ from `blocks`."""
    root: str | Sequence[str] = "model."
    """A prefix that the checkpoint's names may have, or several, of which a name may have any run."""
    ignored: Sequence[str] = ()
    """Shell patterns, such as "visual.*", for names less their root. These tensors are dropped unread."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Full names of tensors that repeat another, each with the name of that one, for which it can stand in."""
    split_axes: Mapping[str, int] = field(default_factory=dict)
    """Shell patterns for the tensors of which tensor-parallel files each hold a slice, with the axis that was cut."""
    quantizations: Sequence[str] = ("fp8",)
    """The values of "quant_method" that the family accepts.

    Under "fp8", matrices reach the table as BF16. Under "mxfp4", "X_blocks" and "X_scales" reach it as one MXFP4 tensor
    "X_blocks", shaped [experts, outputs, inputs].
    """

    # The rest is for `convert`: how a file that llama.cpp also runs differs from the folder as it opens. See `export`.
    gguf_limits: Mapping[str, Limit] = field(default_factory=dict)
    """Settings of config.json, each with the test of whether GGUF can hold its value."""
    gguf_keys: Mapping[str, Any] = field(default_factory=dict)
    """Keys that llama.cpp needs, with a value or a function of the model, for where the folder gives none."""
    gguf_groups: Mapping[str, Addition] = field(default_factory=dict)
    """Functions that add, replace or remove keys and tensors."""
    gguf_factor: Callable[[str, Metadata], float] = lambda name, keys: 1
    """What the matrix of this name is multiplied by in the file. Its adapters are too."""
    gguf_variants: Mapping[str, Callable[[Opened], bool]] = field(default_factory=dict)
    """Other architectures in GGUF, each with the test for a folder of this family that is one."""

    def extend(
        self, architecture: str, model_types: Mapping[str, Mapping[str, Any]], **more: Any
    ) -> "HuggingFaceTable":
        """The table of a related family.

        Mappings in `more`, and `ignored`, add to this table's, and other values replace them. None removes an entry of
        `keys`, `groups`, `requires`, `required` or a `gguf_` mapping: a family without RoPE has
        `groups={"rope": None}`.
        """
        merged: dict[str, Any] = {
            name: {**getattr(self, name), **new} if isinstance(new, Mapping) else new for name, new in more.items()
        }
        for name in merged.keys() & _REMOVABLE:
            merged[name] = {key: value for key, value in merged[name].items() if value is not None}
        merged["ignored"] = (*self.ignored, *more.get("ignored", ()))
        return replace(self, architecture=architecture, model_types=model_types, **merged)

    def model_type(self, name: str) -> str | None:
        """The key of `model_types` that `name` spells. One taken from the name of a class lacks the punctuation."""
        return next((kind for kind in self.model_types if name in (kind, re.sub("[-_]", "", kind))), None)

    def settings(self, config: Metadata) -> dict[str, Any]:
        """The GGUF keys, and any tensors, that follow from a configuration."""
        settings = {key: setting(config) for key, setting in self.keys.items()}
        for group in self.groups.values():
            settings |= group(config)
        return settings

    def is_bare(self, names: Iterable[str]) -> bool:
        """Whether these tensors were saved from the model under a task's head, and so without the `root`."""
        return bool(self.root) and any(self._block(name) for name in names)

    def lists(self, name: str) -> bool:
        """Whether the table says what becomes of the checkpoint's tensor of this name."""
        return self._route(name) is not None

    def drops(self, name: str, config: Metadata | None = None) -> bool:
        """Whether the checkpoint's tensor of this name is known to be of no use."""
        if config is not None and (extra := integer("num_nextn_predict_layers", "num_mtp_layers")(config)):
            block = self._block(self._local(name))
            if block and 0 <= int(block[2]) - config.integer("num_hidden_layers") < extra:
                return True
        route = self._route(name)
        return route is not None and route.target is None and name not in self.copies

    def split_axis(self, name: str) -> int | None:
        """The axis along which the checkpoint's tensor of this name may be cut into several files."""
        return next((axis for pattern, axis in self.split_axes.items() if fnmatch.fnmatchcase(name, pattern)), None)

    def convert(self, sources: Mapping[str, StoredTensor], settings: Metadata) -> dict[str, StoredTensor]:
        """A checkpoint's tensors in GGUF's form. Those that the table does not list keep their names."""
        routed: list[tuple[StoredTensor, _Route]] = []
        stacks: dict[_Route, dict[int, StoredTensor]] = defaultdict(dict)
        stand_ins = {name: sources[copy] for copy, name in self.copies.items() if copy in sources}
        for name, tensor in {**stand_ins, **sources}.items():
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
            for stem, result in applied(target, tensor, settings).items():
                name = prefix + stem + suffix
                if name in converted:
                    raise ModelFileError(f"{tensor.name!r} and another tensor both stand for {name!r}")
                # GGUF holds norms and biases as F32 whatever the matrices are.
                is_small = len(result.shape) == 1 or name.endswith(".bias")
                converted[name] = replace(widened(result) if is_small else result, name=name)
        return converted

    def convert_one(
        self, name: str, tensor: StoredTensor, settings: Metadata
    ) -> tuple[dict[str, StoredTensor], int | None]:
        """What becomes of one tensor, which is nothing if the table does not list it, and its place in its stack.

        A member of a stack is converted as a stack of one.
        """
        target, prefix, suffix, stack, position = self._route(name) or _Route(None, "", "")
        results = applied(target, replace(tensor, shape=(1, *tensor.shape)) if stack else tensor, settings)
        return {prefix + stem + suffix: result for stem, result in results.items()}, position if stack else None

    def _local(self, name: str) -> str:
        roots = sorted([self.root] if isinstance(self.root, str) else self.root, key=len, reverse=True)
        return re.sub(f"^({'|'.join(map(re.escape, roots))})*", "", name)

    def _block(self, local: str) -> re.Match[str] | None:
        """The stack, the block's number and the rest of the name."""
        stacks = "|".join(map(re.escape, self.block_names))
        return re.fullmatch(rf"({stacks})\.(\d{{1,9}})\.(.+)", local, re.ASCII) if stacks else None

    def _route(self, name: str) -> _Route | None:
        local, prefix, targets = self._local(name), "", self.tensors
        if name in self.copies or any(fnmatch.fnmatchcase(local, pattern) for pattern in self.ignored):
            return _Route(None, "", "")
        if block := self._block(local):
            local, prefix = block[3], f"{self.block_names[block[1]]}.{block[2]}."
            targets = {**self.blocks, **self.stack_blocks.get(block[1], {})}
        for ending in filter(local.endswith, _SUFFIXES):
            stem, suffix = local.removesuffix(ending), _SUFFIXES[ending]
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
    requires={"hidden_act": ["silu", "swish"], "is_causal": [True]},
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
        "classifier.output_labels": labels,
    },
    groups={"rope": rope_settings},
    root=("model.", "language_model."),
    ignored=("vision_*", "visual.*", "audio_tower.*", "embed_vision.*", "embed_audio.*", "*_projector.*", "mtp.*"),
    tensors={
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "score": scoring("cls.output"),
        "rotary_emb.inv_freq": None,
    },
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
    gguf_limits={
        "architectures": lacks("cls.*"),
        "partial_rotary_factor": implied("rope.dimension_count", lambda model: model.keys["attention.key_length"]),
        "rope_scaling": lacks("rope_freqs.weight", "rope_factors_*"),
    },
)
"""The names that most decoders in transformers share. A family's table extends it with what differs."""

STACKED_EXPERTS: dict[str, Target] = {
    "mlp.gate": full_precision("ffn_gate_inp"),
    "mlp.experts.*.gate_proj": "ffn_gate_exps",
    "mlp.experts.*.up_proj": "ffn_up_exps",
    "mlp.experts.*.down_proj": "ffn_down_exps",
    # The experts as transformers 5 holds them, and may save them.
    "mlp.experts.gate_up_proj": split("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
"""The usual names of a block's router and experts, for a table's `blocks`."""
