"""On one instruction set, logits depend on nothing but the model and the tokens."""

import numpy as np
import pytest

import pyllm
from pyllm._runtime import Plan
from pyllm.engine import program
from tests.support.forward import random_ids
from tests.support.models import write_gguf

SMALL = {"width": 32, "hidden": 64, "heads": 2, "kv_heads": 1, "vocab_size": 37}
# K-quants need rows of 256, so one layer has to do.
WIDE = {"width": 256, "hidden": 256, "heads": 2, "kv_heads": 1, "head_size": 128, "vocab_size": 37, "layers": 1}
MODELS = {
    "float dense": SMALL | {"types": ["F32", "F16", "BF16"], "biases": True},
    "float experts": SMALL | {"types": ["F32", "F16", "BF16"], "experts": 4, "keys": {"attention.sliding_window": 99}},
    "quantized dense": SMALL | {"architecture": "granite", "types": ["Q8_0", "Q4_0", "Q5_1"], "tied": True},
    "quantized experts": SMALL | {"architecture": "granitemoe", "types": ["Q4_1", "Q5_0"], "shared_hidden": 32},
    "K-quant dense": WIDE | {"types": ["Q4_K", "Q5_K", "Q6_K"]},
    "K-quant experts": WIDE | {"types": ["Q4_K", "Q6_K", "Q5_K"], "experts": 3, "merged_experts": True},
}
IDS = random_ids(270, 37)


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("name", MODELS)
def test_logits_have_the_same_bits_however_they_are_computed(tmp_path, monkeypatch, name):
    path = write_gguf(tmp_path / "model.gguf", vocabulary=False, **MODELS[name])
    model = pyllm.load(path, threads=1)
    expected = model.context().decode(IDS, logits="all").view(np.uint32)

    def check(way, logits, rows=slice(None)):
        np.testing.assert_array_equal(logits.view(np.uint32), expected[rows], err_msg=way)

    check("batch size and threads", model.context(batch_size=37, threads=3).decode(IDS, logits="all"))
    check("only the last row", model.context(batch_size=100).decode(IDS), slice(-1, None))
    check("observed", model.context(on_eval=lambda _: None).decode(IDS, logits="all"))

    context = model.context(threads=2)
    chunks = np.split(IDS, [1, 2, 5, 63, 64, 65, 130, 254, 255, 256, 257, 258, 269])
    check("chunks", np.concatenate([context.decode(chunk, logits="all") for chunk in chunks]))
    context.rewind(0, 250)
    together = context.decode_batch({1: IDS[5:16], 0: IDS[250:], 2: IDS[:9]}, logits="all")
    check("between neighbours", together[0], slice(250, None))
    check("after neighbours", together[2], slice(9))

    for options in [{"repack": False}, {"repack": False, "mmap": False}]:
        context = pyllm.load(path, threads=1, **options).context()
        length = 269 if len(options) == 1 else 20
        check(f"{options}", context.decode(IDS[:length], logits="all"), slice(length))
        check(f"one token with {options}", context.decode([IDS[length]]), slice(length, length + 1))

    fused = model.context()
    monkeypatch.setattr(program, "Plan", lambda *arguments, **options: Plan(*arguments, **options | {"fuse": False}))
    unfused = model.context()
    assert unfused._runner._plain.plan.stage_count > fused._runner._plain.plan.stage_count
    check("unfused", unfused.decode(IDS, logits="all"))
