"""The header of a whole model, through loading and one step. The weights are zeros, as many as the seeds have."""

import gguf

import pyllm
from fuzz import scratch
from tests.support.models import write_gguf

SIZES = {"layers": 1, "width": 32, "hidden": 32, "heads": 2, "kv_heads": 1, "vocab_size": 8, "context_length": 64}
WEIGHTS = bytes(1 << 17)


def seeds():
    for architecture, types in ("llama", "F32"), ("granitemoe", "Q8_0"):
        path = write_gguf(scratch("seed.gguf"), architecture, vocabulary=False, types=types, **SIZES)
        yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def run(data):
    with pyllm.load(scratch("input.gguf", data + WEIGHTS), threads=1, device="cpu") as model:
        model.generate([1, 2], max_tokens=2, temperature=0)
