"""Reads and writes saved states, and shares nothing with pyllm."""

import json
import struct
import zlib

import gguf
import numpy as np


def unpack_state(data):
    """The header and the body, as docs/states.md describes them."""
    magic, version, header_bytes, body_bytes, checksum, own = struct.unpack_from("<8sIIQII", data)
    assert (magic, version, len(data)) == (b"PYLLMSEQ", 1, 32 + header_bytes + body_bytes)
    assert (own, checksum) == (zlib.crc32(data[:28]), zlib.crc32(data[32:]))
    return json.loads(data[32 : 32 + header_bytes]), data[32 + header_bytes :]


def pack_state(header, body, version=1):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    fields = struct.pack("<8sIIQI", b"PYLLMSEQ", version, len(text), len(body), zlib.crc32(text + body))
    return fields + struct.pack("<I", zlib.crc32(fields)) + text + body


def cached_vectors(data, layers, heads, sizes):
    """[layers, heads, positions, size] of keys, and of values if `sizes` has two, for a model without windows."""
    header, body = unpack_state(data)
    length, kinds = header["length"], [gguf.GGMLQuantizationType[name] for name in header["kv_type"]]
    assert not any(body[4 * length : 4 * (length + layers)])
    offset, results = 4 * (length + layers), [np.zeros((layers, heads, length, size), np.float32) for size in sizes]
    for start in range(0, length, 64):
        for layer, head, part in np.ndindex(layers, heads, len(sizes)):
            (block, block_bytes), count = gguf.GGML_QUANT_SIZES[kinds[part]], min(64, length - start)
            rows = np.frombuffer(body, np.uint8, count * -(-sizes[part] // block) * block_bytes, offset)
            values = gguf.dequantize(rows.reshape(count, -1), kinds[part])
            results[part][layer, head, start : start + count], offset = values[:, : sizes[part]], offset + len(rows)
    assert offset == len(body)
    return results
