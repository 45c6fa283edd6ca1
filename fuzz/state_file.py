"""A saved sequence. An input is a header and a body with a NUL between, and gets a valid preamble unless it has one."""

import functools
import struct
import zlib

import pyllm
from fuzz import scratch
from fuzz.model_file import SIZES
from tests.support.models import write_gguf

MAGIC, PREAMBLE_BYTES = b"PYLLMSEQ", 32


@functools.cache
def _context():
    model = pyllm.load(write_gguf(scratch("state.gguf"), vocabulary=False, **SIZES), threads=1, device="cpu")
    return model, model.context()


def seeds():
    context = _context()[1]
    context.rewind(0, 0)
    context.decode([1, 2, 3])
    context.save(path := scratch("seed.state"))
    whole = path.read_bytes()
    end = PREAMBLE_BYTES + struct.unpack_from("<I", whole, 12)[0]
    return [whole, *[whole[PREAMBLE_BYTES:end] + b"\0" + whole[end:]] * 3]


def run(data):
    if not data.startswith(MAGIC[:4]):
        header, _, body = data.partition(b"\0")
        fields = struct.pack("<8sIIQI", MAGIC, 1, len(header), len(body), zlib.crc32(header + body))
        data = fields + struct.pack("<I", zlib.crc32(fields)) + header + body
    context = _context()[1]
    length = context.length(0)
    try:
        context.restore(data)
    except pyllm.Error:
        assert context.length(0) == length
        raise
    context.decode([1])
