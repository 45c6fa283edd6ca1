"""The named mixes of types, such as Q4_K_M: which of a model's matrices get which."""

import math
import re
from collections.abc import Collection, Sequence
from enum import Enum
from typing import NamedTuple

from pyllm.errors import ArgumentError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.tensor_types import RETIRED_TYPES, TENSOR_TYPES, TensorType, fork_types


class Mix(NamedTuple):
    name: str
    file_type: int
    """The value of "general.file_type"."""
    base: str
    output: str
    """For the matrix that gives the logits."""
    better: str = ""
    share: float = 0
    """Of the weights in the blocks, how many get the better type."""


MIXES = {
    mix.name: mix
    for mix in [
        Mix("IQ2_S", 28, "IQ2_S", "Q4_K", "IQ3_S", 0.03),
        Mix("IQ2_M", 29, "IQ2_S", "Q5_K", "IQ3_S", 0.12),
        Mix("Q2_K_S", 21, "Q2_K", "Q5_K", "Q4_K", 0.05),
        Mix("Q2_K", 10, "Q2_K", "Q6_K", "Q3_K", 1 / 3),
        Mix("IQ3_S", 26, "IQ3_S", "Q5_K", "Q4_K", 0.03),
        Mix("IQ3_M", 27, "IQ3_S", "Q6_K", "Q4_K", 0.1),
        Mix("Q3_K_S", 11, "Q3_K", "Q5_K", "Q4_K", 0.03),
        Mix("Q3_K_M", 12, "Q3_K", "Q6_K", "Q4_K", 1 / 3),
        Mix("Q3_K_L", 13, "Q3_K", "Q6_K", "Q5_K", 1 / 3),
        Mix("IQ4_XS", 30, "IQ4_XS", "Q5_K", "Q5_K", 0.03),
        Mix("IQ4_NL", 25, "IQ4_NL", "Q5_K", "Q5_K", 0.03),
        Mix("Q4_0", 2, "Q4_0", "Q6_K"),
        Mix("Q4_1", 3, "Q4_1", "Q6_K"),
        Mix("Q4_K_S", 14, "Q4_K", "Q6_K", "Q5_K", 0.04),
        Mix("Q4_K_M", 15, "Q4_K", "Q6_K", "Q6_K", 1 / 7),
        Mix("Q5_0", 8, "Q5_0", "Q6_K"),
        Mix("Q5_1", 9, "Q5_1", "Q6_K"),
        Mix("Q5_K_S", 16, "Q5_K", "Q6_K"),
        Mix("Q5_K_M", 17, "Q5_K", "Q6_K", "Q6_K", 1 / 7),
        Mix("Q6_K", 18, "Q6_K", "Q6_K"),
        Mix("Q8_0", 7, "Q8_0", "Q8_0"),
        Mix("F16", 1, "F16", "F16"),
        Mix("BF16", 32, "BF16", "BF16"),
        Mix("F32", 0, "F32", "F32"),
    ]
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# For rows that are not whole blocks of 256: the smallest type with blocks of 32 that is about as good.
_SUBSTITUTES = {"Q4_K": "Q4_1", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}

# These are tiny, and their errors reach far: routers, tables of positions and segments, heads, and low-rank controls.
_SENSITIVE = {
    *("ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "token_types", "cls"),
    *("time_mix_w1", "time_mix_w2", "time_mix_decay_w1", "time_mix_decay_w2"),
}


class Role(Enum):
    """What a matrix does."""

    VALUES = "values"
    KEYS = "keys"
    QUERIES = "queries"
    MIXED = "the output of attention or of a scan"
    UP = "up or gate"
    DOWN = "down"
    OUTPUT = "output"
    TABLE = "table"


_ROLES = {
    Role.VALUES: r"(cross_)?attn_(v|v_b|kv_b|kv_a_mqa)|time_mix_value|ssm_(x|dt|alpha|beta|beta_alpha)",
    Role.KEYS: r"(cross_)?attn_k(_b)?|time_mix_key",
    Role.QUERIES: r"(cross_)?attn_q(_a|_b)?|time_mix_receptance",
    Role.MIXED: r"(cross_)?attn_(o|output)|ssm_out|time_mix_output",
    Role.DOWN: r"ffn_down\w*|channel_mix_value",
    Role.TABLE: r"(per_layer_)?token_embd",
}
_FIRST_TO_UPGRADE = [Role.VALUES, Role.KEYS, Role.DOWN, Role.MIXED, Role.QUERIES, Role.UP]


def named_mix(argument: str, name: object) -> Mix:
    """The mix with this name, in any letter case."""
    spelled = name.upper() if isinstance(name, str) else ""
    if mix := MIXES.get(_ALIASES.get(spelled, spelled)):
        return mix
    raise ArgumentError(f"{argument} must be one of {', '.join(MIXES)}, not {name!r}{why_not_written(spelled)}")


def names_a_type(text: str) -> bool:
    return text.upper() in MIXES or bool(why_not_written(text.upper()))


def why_not_written(name: str) -> str:
    """The end of an error's sentence, if `name` is that of a real type."""
    if name in RETIRED_TYPES.values():
        return ", which GGUF has retired"
    if name in fork_types().values():
        return ", which only ik_llama.cpp has"
    return ", which pyllm reads but does not write" if any(name == kind.name for kind in TENSOR_TYPES.values()) else ""


def is_sensitive(name: str, names: Collection[str]) -> bool:
    """Whether a matrix is best left as it is. `names` are those of all the model's tensors."""
    # With norms after its blocks, a model's attention reads the raw residual stream. A few channels of that are
    # huge, and rounding them with their neighbours costs most in the values.
    reads_raw_stream = "blk.0.attn_output_norm.weight" in names and "blk.0.attn_norm.weight" not in names
    return any(part in _SENSITIVE or (reads_raw_stream and part == "attn_v") for part in name.split("."))


def role_of(name: str, names: Collection[str]) -> Role:
    if name == ("output.weight" if "output.weight" in names else "token_embd.weight"):
        return Role.OUTPUT
    stem = name.removesuffix(".weight").rpartition(".")[2]
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, stem)), Role.UP)


def block_of(name: str) -> int | None:
    match = re.search(r"\bblk\.(\d{1,9})\.", name, re.ASCII)
    return int(match[1]) if match else None


def is_expert(name: str) -> bool:
    return "_exps." in name


def wanted_types(mix: Mix, matrices: Sequence[StoredTensor]) -> dict[str, TensorType]:
    """Each matrix's type, whether or not its rows divide into the blocks of that."""
    names = {matrix.name for matrix in matrices}
    roles = {name: role_of(name, names) for name in names}
    chosen = {name: mix.output if role is Role.OUTPUT else mix.base for name, role in roles.items()}
    body = [matrix for matrix in matrices if roles[matrix.name] in _FIRST_TO_UPGRADE]
    last_block = max((block_of(matrix.name) or 0 for matrix in body), default=0)

    def urgency(matrix: StoredTensor) -> tuple[bool, int, int, str]:
        """What every token uses comes before experts, and the blocks at either end before those in the middle."""
        block = block_of(matrix.name) or 0
        place = min(block, last_block - block)
        return is_expert(matrix.name), _FIRST_TO_UPGRADE.index(roles[matrix.name]), place, matrix.name

    room = mix.share * sum(math.prod(matrix.shape) for matrix in body)
    for matrix in sorted(body, key=urgency) if mix.better else []:
        if (size := math.prod(matrix.shape)) <= room:
            chosen[matrix.name], room = mix.better, room - size
    return {matrix.name: TensorType.named(chosen[matrix.name]) for matrix in matrices}


def fitting_type(wanted: TensorType, tensor: StoredTensor) -> TensorType:
    """`wanted` if the rows are whole blocks of it, or else a substitute, or else the stored type."""
    substitute = TensorType.named(_SUBSTITUTES.get(wanted.name, "IQ4_NL"))
    return next((kind for kind in (wanted, substitute) if tensor.shape[-1] % kind.block_size == 0), tensor.type)
