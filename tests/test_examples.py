import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import write_gguf

ROOT = Path(__file__).parents[1]

EXPECTED = {
    "batches": r"(The capital of \w+ is: .+\n){4}",
    "chat": r"(?s)> What is.*\(0 of \d+ prompt.*> Name a museum.*\([1-9]\d+ of \d+ prompt tokens were cached\)\s+",
    "embeddings": r"([+-][01]\.\d{3} .+\n){3}",
    "logits": r"(logit [\d.]+: .+\n){3}Same logits after rewinding: True\n",
    "streaming": r"(?s).+\n\([1-9]\d* tokens, finish reason: \w+\)\n",
    "structured": r"\{'city': .+, 'is_capital': (True|False)\}\n-[\d.]+ Paris\n-[\d.]+ Rome\n",
    "watch_tensors": r"(blk\.[01]\.attn_out: shape \(\d+, 64\).+\n){2}Without .* up to [\d.]*[1-9][\d.]*\n",
}


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(example, tmp_path):
    command = [sys.executable, example.relative_to(ROOT), write_gguf(tmp_path / "model.gguf")]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment).decode()
    assert re.fullmatch(EXPECTED[example.stem], output), output
