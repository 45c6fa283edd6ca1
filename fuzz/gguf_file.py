"""GGUF's header, its tensors, and the vocabulary that its metadata describes."""

import numpy as np

from fuzz import scratch
from pyllm.formats import open_gguf
from pyllm.text import load_tokenizer, render_chat
from tests.support.models import write_file
from tests.support.vocabulary import CHATML, wordpiece_metadata


def seeds():
    tensors = {"a": np.ones((2, 3), np.float32), "b": (np.ones((1, 34), np.uint8), "Q8_0")}
    values = {"flag": True, "number": 0.5, "signed": -1, "nested": [[1, 2], [3]], "general.alignment": 32}
    words = {
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "<0x0A>"],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 6],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0, -4.0, 0.0],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
    }
    kinds = [words | {"tokenizer.ggml.model": kind} for kind in ("llama", "gpt2", "t5", "rwkv", "gemma4")]
    kinds += [kinds[0] | {"tokenizer.chat_template": CHATML}, wordpiece_metadata(["[UNK]", "[CLS]", "[SEP]", "a"])]
    return [write_file(scratch("seed.gguf"), "llama", keys, tensors).read_bytes() for keys in (values, *kinds)]


def run(data):
    checkpoint = open_gguf(path := scratch("input.gguf", data))
    for tensor in checkpoint.tensors.values():
        assert len(tensor.read().tobytes()) == tensor.nbytes <= len(data)
    for value in checkpoint.typed_values().values():
        repr(list(value) if hasattr(value, "__iter__") else value)
    if tokenizer := load_tokenizer(path, checkpoint.metadata):
        tokenizer.decode(tokenizer.encode("ab a\n</s>é", add_special=True))
        tokenizer.decode(range(tokenizer.vocab_size), show_special=True)
        if tokenizer.chat_template:
            render_chat(tokenizer, [{"role": "user", "content": "ab"}])
