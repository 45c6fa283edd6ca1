"""A sampler in Python, among the built-in ones: it forbids every token with the letter e."""

import sys

import numpy as np
from numpy.typing import NDArray

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
has_e = np.array([b"e" in model.tokenizer.token_bytes(token).lower() for token in range(model.tokenizer.vocab_size)])


def without_e(logits: NDArray[np.float32]) -> None:
    logits[: len(has_e)][has_e] = -np.inf


chain = pyllm.SamplerChain([without_e, pyllm.samplers.TopK(10), pyllm.samplers.Dist(seed=1)])
print(ascii(model.generate("A long day ago,", max_tokens=32, sampler=chain, ignore_eos=True).text))
