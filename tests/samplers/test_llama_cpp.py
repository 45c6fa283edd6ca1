"""Parameters mean what they mean in llama.cpp: its own filters leave the same tokens."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np

from pyllm.samplers import XTC, DynamicTemperature, MinP, Temperature, TopK, TopNSigma, TopP, Typical
from tests.samplers.cases import FILTERS, logits_of, survivors

NAMES = {TopK: "top_k", TopP: "top_p", MinP: "min_p", Typical: "typical", TopNSigma: "top_n_sigma", XTC: "xtc"}
NAMES |= {Temperature: "temp_ext", DynamicTemperature: "temp_ext"}

# The library comes first, because it may need a newer C++ runtime than the one that NumPy loads.
PROGRAM = """
import ast, ctypes, sys
library, folder, chains = sys.argv[1:]
ctypes.CDLL(library)
import numpy as np
from benchmarks.llama_samplers import LlamaChain
results = []
for samplers in ast.literal_eval(chains):
    for logits in np.load(f"{folder}/logits.npy"):
        chain = LlamaChain(library, samplers)
        chain.load(logits)
        chain.run()
        results.append(chain.survivors())
np.save(f"{folder}/results.npy", results)
"""


def arguments_of(sampler):
    values = tuple(value or 0 for value in dataclasses.astuple(sampler))
    return (*values, 0, 1) if isinstance(sampler, Temperature) else values


def test_filters_agree(llama_tool, tmp_path):
    library = next((Path(llama_tool("llama-perplexity")).resolve().parents[1]).glob("*/libllama.so"))
    # llama.cpp divides by the tiniest temperature too, where we keep the best token.
    chains = [[sampler] for sampler in FILTERS if type(sampler) in NAMES and sampler != Temperature(1e-30)]
    chains.append([TopK(40), Typical(0.9), TopP(0.95), MinP(0.05), XTC(1, 0.1), DynamicTemperature(0.8, 0.3)])
    rows = [logits_of("random", 1500, seed) for seed in range(3)]
    np.save(tmp_path / "logits.npy", rows)
    described = [{NAMES[type(sampler)]: arguments_of(sampler) for sampler in chain} for chain in chains]
    command = [sys.executable, "-c", PROGRAM, library, tmp_path, repr(described)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    for chain, results in zip(
        chains, np.load(tmp_path / "results.npy").reshape(len(chains), len(rows), -1), strict=True
    ):
        for logits, expected in zip(rows, results, strict=True):
            np.testing.assert_allclose(survivors(chain, logits), expected, rtol=1e-4, err_msg=str(chain))
