import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.adapters import factors_for, write_adapter
from tests.support.models import write_gguf

ROOT = Path(__file__).parents[1]

EXPECTED = {
    "batches": r"(The capital of \w+ is: .+\n){4}",
    "chat": r"(?s)> What is.*\(0 of \d+ prompt.*> Name a museum.*\([1-9]\d+ of \d+ prompt tokens were cached\)\s+",
    "custom_sampler": r"['\"].+\n",
    "embeddings": r"([+-][01]\.\d{3} .+\n){3}",
    "logits": r"(logit [\d.]+: .+\n){3}Same logits after rewinding: True\n",
    "logit_lens": r"after block 0: .+\nafter block 1: .+\n",
    "lora": r"0\.0: (.+)\n0\.5: .+\n1\.0: (?!\1\n).+\n",
    "save_and_restore": r"Restored [1-9]\d* tokens\. Same logits: True\n",
    "steering": r"-1\.5: (.+)\n\+0\.0: .+\n\+1\.5: (?!\1\n).+\n",
    "olmo2": r"['\"].*\n",
    "streaming": r"(?s).+\n\([1-9]\d* tokens, finish reason: \w+\)\n",
    "structured": r"\{'city': .+, 'is_capital': (True|False)\}\n-[\d.]+ Paris\n-[\d.]+ Rome\n",
    "watch_tensors": r"(blk\.[01]\.attn_out: shape \(\d+, 64\).+\n){2}Without .* up to [\d.]*[1-9][\d.]*\n",
}


def arguments_for(example, folder):
    path = write_gguf(folder / "model.gguf")
    if example == "lora":
        return [path, write_adapter(folder / "lora.gguf", factors_for(path), alpha=20.0)]
    if example == "olmo2":
        sizes = {"attn_q_norm": 64, "attn_k_norm": 32, "post_attention_norm": 64, "post_ffw_norm": 64}
        norms = {name: np.ones(size, np.float32) for name, size in sizes.items()} | {
            "attn_norm": None,
            "ffn_norm": None,
        }
        tensors = {f"blk.{layer}.{name}.weight": values for layer in range(2) for name, values in norms.items()}
        return [write_gguf(path, "olmo2", tensors=tensors)]
    return [path]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(example, tmp_path):
    command = [sys.executable, example.relative_to(ROOT), *arguments_for(example.stem, tmp_path)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment).decode()
    assert re.fullmatch(EXPECTED[example.stem], output), output
    assert example.stem != "custom_sampler" or "e" not in ast.literal_eval(output).lower()
