"""The element types of GGUF, whether or not the core can run them."""

import re
from dataclasses import dataclass
from pathlib import Path

from pyllm.errors import ArgumentError


@dataclass(frozen=True)
class TensorType:
    """A way to store a row of numbers: in blocks of `block_size` elements that take `block_bytes` each."""

    name: str
    code: int
    block_size: int
    block_bytes: int

    @staticmethod
    def named(name: str) -> "TensorType":
        """The type with this name, in any letter case."""
        for candidate in TENSOR_TYPES.values():
            if candidate.name == str(name).upper():
                return candidate
        raise ArgumentError(f"there is no tensor type named {name!r}")

    @property
    def bits(self) -> float:
        """For each element."""
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, columns: int) -> int:
        """The size of a row of `columns` elements, which must be a whole number of blocks."""
        if columns % self.block_size:
            raise ArgumentError(f"a row of {columns} does not divide into {self.name} blocks of {self.block_size}")
        return columns // self.block_size * self.block_bytes

    def __str__(self) -> str:
        return self.name


TENSOR_TYPES = {
    code: TensorType(name, code, block_size, block_bytes)
    for code, name, block_size, block_bytes in [
        (0, "F32", 1, 4),
        (1, "F16", 1, 2),
        (2, "Q4_0", 32, 18),
        (3, "Q4_1", 32, 20),
        (6, "Q5_0", 32, 22),
        (7, "Q5_1", 32, 24),
        (8, "Q8_0", 32, 34),
        (9, "Q8_1", 32, 36),
        (10, "Q2_K", 256, 84),
        (11, "Q3_K", 256, 110),
        (12, "Q4_K", 256, 144),
        (13, "Q5_K", 256, 176),
        (14, "Q6_K", 256, 210),
        (15, "Q8_K", 256, 292),
        (16, "IQ2_XXS", 256, 66),
        (17, "IQ2_XS", 256, 74),
        (18, "IQ3_XXS", 256, 98),
        (19, "IQ1_S", 256, 50),
        (20, "IQ4_NL", 32, 18),
        (21, "IQ3_S", 256, 110),
        (22, "IQ2_S", 256, 82),
        (23, "IQ4_XS", 256, 136),
        (24, "I8", 1, 1),
        (25, "I16", 1, 2),
        (26, "I32", 1, 4),
        (27, "I64", 1, 8),
        (28, "F64", 1, 8),
        (29, "IQ1_M", 256, 56),
        (30, "BF16", 1, 2),
        (34, "TQ1_0", 256, 54),
        (35, "TQ2_0", 256, 66),
        (39, "MXFP4", 32, 17),
        (40, "NVFP4", 64, 36),
        (41, "Q1_0", 128, 18),
        (42, "Q2_0", 64, 18),
        (43, "F8_E4M3", 1, 1),
    ]
}
"""Every current type, by its id in GGUF."""

RETIRED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}
"""The names of the ids that GGUF has withdrawn."""


def fork_types() -> dict[int, str]:
    """The names of the ids that only ik_llama.cpp has."""
    text = Path(__file__).with_name("fork_types.txt").read_text(encoding="utf-8")
    return {int(code): name for code, name in re.findall(r"(\d+)=(\w+)", text)}


def foreign_type(code: int) -> str:
    """What an id is that current GGUF lacks."""
    if code in RETIRED_TYPES:
        return f"retired type {RETIRED_TYPES[code]}"
    return f"type {name}, which only ik_llama.cpp has" if (name := fork_types().get(code)) else "unknown type"


F32 = TensorType.named("F32")
F16 = TensorType.named("F16")
BF16 = TensorType.named("BF16")
