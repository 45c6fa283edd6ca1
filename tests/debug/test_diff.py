"""`pyllm diff` names planted faults, and nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import pyllm
from tests.support.adapters import matrices
from tests.support.checkpoints import ROTARY, copy_folder, edit_folder, save_random
from tests.support.models import write_gguf

ROOT = Path(__file__).parents[2]
WRONG_ROPE = """
import pyllm
from pyllm.models.llama import Llama

@pyllm.register_architecture
class Wrong(Llama):
    def __init__(self, config, weights):
        super().__init__(config, weights)
        self.rope.interleaved = False
"""


def diverging(cli, *arguments):
    result = cli("diff", *arguments, "--json")
    assert result.status in (0, 3), result.err
    report = json.loads(result.out)
    assert result.status == (3 if report["diverges"] else 0)
    names = [each["name"] for each in report["tensors"] if each["diverges"]]
    assert names[:1] == [report["diverges"]] or not names
    return names


@pytest.fixture(scope="module")
def changed(path):
    weight = matrices(path)["blk.1.ffn_up"].copy()
    weight[7, 3] += 0.001
    return write_gguf(path.with_stem("changed"), tensors={"blk.1.ffn_up.weight": weight})


def test_a_changed_weight(cli, path, changed, tmp_path):
    assert diverging(cli, path, changed)[0] == "blk.1.ffn_up"
    assert diverging(cli, path, changed, "--same-inputs", "-b", 3) == ["blk.1.ffn_up"]
    assert diverging(cli, path, changed, "--tolerance", 0.01) == []
    assert diverging(cli, "-m", path, changed, "--names", "blk.*.out") == ["blk.1.out"]
    result = cli("diff", path, changed, "--plot", tmp_path / "errors.svg")
    assert "The first to diverge is blk.1.ffn_up = matmul(blk.1.ffn_up.weight, blk.1.ffn_norm)" in result.out
    rows = {line.split()[0]: line for line in result.out.splitlines() if line}
    assert "█" in rows["blk.1"] and "█" not in rows["blk.0"]
    bars = [each for each in ElementTree.parse(tmp_path / "errors.svg").iter() if each.get("height") == "12"]
    assert [float(bar.get("width")) > 0 for bar in bars] == [False, False, True, True]


def test_a_fault_deep_in_a_quantized_model(cli, tmp_path):
    """The rounding of the blocks before it would explain any error."""
    sound = write_gguf(tmp_path / "sound.gguf", layers=8)
    shuffled = {"blk.6.ffn_down.weight": matrices(sound)["blk.6.ffn_down"][::-1].copy()}
    pyllm.quantize(
        write_gguf(tmp_path / "bad.gguf", layers=8, tensors=shuffled),
        bad := tmp_path / "q.gguf",
        tensor_types={"*": "Q4_0"},
    )
    assert diverging(cli, sound, bad) == ["blk.6.ffn_down"]
    for name, model in {"first.npz": sound, "second.npz": bad}.items():
        cli("trace", model, "-o", tmp_path / name)
    assert "a fault there may not show" in cli("diff", tmp_path / "first.npz", tmp_path / "second.npz").out


def test_two_conversions_may_differ_in_the_last_bit(cli, test_data):
    assert diverging(cli, *(test_data / "fixtures" / f"mamba2.{end}" for end in ("gguf", "hf")), "--ids", "3,4,5") == []


@pytest.mark.parametrize(("name", "count"), [("gemma3", 2), ("gemma3", 4), ("qwen3", 4), ("phi3", 4)])
def test_few_tokens_against_transformers(cli, test_data, transformers, name, count):
    """As many as there are heads, and too few for LongRoPE's long factors."""
    folder, ids = test_data / "fixtures" / f"{name}.hf", ",".join(map(str, range(3, 3 + count)))
    assert diverging(cli, folder, "transformers", "--ids", ids) == []
    assert "outside the vocabulary" in cli("diff", folder, "transformers", "--ids", "99999").error


def test_other_engines_arrays(cli, path, model, tmp_path):
    tensors = {name: each.astype(np.float16) for name, each in model.trace([1, 2, 3], ["*.out", "*weights"]).items()}
    np.savez(arrays := tmp_path / "arrays.npz", **tensors, result_output=np.ones(3), empty=np.ones((0, 3)))
    report = json.loads(cli("diff", arrays, path, "--ids", "1,2,3", "--json").out)
    assert report["diverges"] is None and [each["name"] for each in report["tensors"]] == list(tensors)
    assert (
        "only one side has were not compared, such as result_output" in cli("diff", arrays, path, "--ids", "1,2,3").out
    )
    assert diverging(cli, arrays, arrays) == []


def test_a_trace_with_an_adapter(cli, test_data, tmp_path):
    base, lora = test_data / "fixtures/llama.gguf", ["--lora", test_data / "fixtures/llama-lora.gguf"]
    cli("trace", base, *lora, "-o", saved := tmp_path / "adapted.npz")
    assert diverging(cli, base, saved, *lora) == [] != diverging(cli, base, saved)


def test_a_changed_weight_against_transformers(cli, transformers, tmp_path):
    save_random(transformers, good := tmp_path / "good", "llama", **ROTARY)
    name = "model.layers.1.self_attn.k_proj.weight"
    bad = edit_folder(copy_folder(good, tmp_path / "bad"), tensors=lambda each: each | {name: each[name] * 1.05})
    assert diverging(cli, good, "transformers") == []
    assert diverging(cli, bad, f"transformers:{good}")[0] == "blk.1.attn_k"
    assert diverging(cli, bad, f"transformers:{good}", "--same-inputs") == ["blk.1.attn_k"]


def test_a_wrong_rope_pairing(cli, transformers, tmp_path, registry):
    save_random(transformers, folder := tmp_path / "model", "llama", **ROTARY)
    cli("trace", folder, "--all", "-o", sound := tmp_path / "sound.npz")
    (plugin := tmp_path / "wrong.py").write_text(WRONG_ROPE)
    rotated = [f"blk.{layer}.attn_{part}" for layer in range(3) for part in ("queries", "keys")]
    for other in ("transformers", sound):
        assert diverging(cli, folder, other, "--plugin", plugin)[0] == "blk.0.attn_queries"
        assert diverging(cli, folder, other, "--plugin", plugin, "--same-inputs") == rotated


def test_a_kernel_that_ignores_strides(tmp_path):
    emulator, library = Path(pyllm.get_library_dir(), "libpyllm_cuda_emulated.so"), tmp_path / "faulty.so"
    flags = ["-shared", "-fPIC", f"-I{ROOT}/csrc", f"-I{ROOT}/csrc/include", f'-DEMULATOR="{emulator}"']
    subprocess.run(["cc", *flags, ROOT / "tests/native/ignores_strides.c", "-o", library, "-ldl"], check=True)
    model = write_gguf(tmp_path / "model.gguf", experts=4, merged_experts=True, width=32, hidden=32)

    def first(library, *flags):
        command = [sys.executable, "-m", "pyllm", "diff", model, "cuda", "--ids", "1,2,3", "--json", *flags]
        environment = os.environ | {"PYLLM_CUDA_LIBRARY": str(library)}
        del environment["PYLLM_DEVICE"]
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return [each["name"] for each in json.loads(done.stdout)["tensors"] if each["diverges"]]

    assert first(emulator) == []
    assert first(library)[0] == "blk.0.ffn_down_exps/silu"
    assert first(library, "--same-inputs") == [f"blk.{layer}.ffn_down_exps/silu" for layer in range(2)]


@pytest.mark.parametrize("types", ["F32", "F16", ["Q8_0", "Q4_0", "Q5_1"]])
def test_rounding_alone_does_not_diverge(cli, tmp_path, types):
    model = write_gguf(tmp_path / "model.gguf", types=types, layers=4)
    for other in ["reference", "portable", *["q8_0", "q4_0"] * (types == "F16")]:
        assert diverging(cli, model, other) == diverging(cli, model, other, "--same-inputs") == []
    assert "are equal" in cli("diff", model, model).out and "within their limits" in cli("diff", model).out


@pytest.mark.filterwarnings("ignore::pyllm.errors.ModelWarning")
@pytest.mark.parametrize(
    "name", ["bert", "deepseek2-v3", "gemma3", "gemma4", "gpt-oss", "granitemoe", "mamba2", "phi3", "qwen35", "t5"]
)
def test_families_agree_with_transformers(cli, test_data, transformers, name):
    ids = ",".join(map(str, range(3, 40)))
    result = cli("diff", test_data / "fixtures" / f"{name}.hf", "transformers", "--ids", ids, "--json")
    names = [each["name"] for each in json.loads(result.out)["tensors"]]
    assert result.status == 0 and len(names) > 15 and any(name.endswith("blk.1.out") for name in names)


def test_saved_traces(cli, path, changed, model, tmp_path):
    first, second, plain = (tmp_path / f"{name}.npz" for name in ("first", "second", "plain"))
    cli("trace", path, "-p", "Hello", "-o", first)
    cli("trace", changed, "-p", "Hello", "-o", second)
    assert diverging(cli, first, path) == []
    assert diverging(cli, first, second)[0] == diverging(cli, changed, first)[0] == "blk.1.ffn_up"
    assert "different tokens" in cli("diff", first, path, "-p", "Bye").error
    assert "needs a model" in cli("diff", first, second, "--same-inputs").error

    tensors = model.trace([1, 2, 3], "blk.*.out")
    np.savez(plain, **tensors | {"blk.1.out": tensors["blk.1.out"][:2]})
    assert diverging(cli, plain, path, "--ids", "1 2 3") == ["blk.1.out"]


def test_bad_input(cli, path, tmp_path):
    cli("trace", path, "-o", good := tmp_path / "good.npz")
    (cut := tmp_path / "cut.npz").write_bytes(good.read_bytes()[:-100])
    np.savez(pickled := tmp_path / "pickled.npz", logits=np.array([{}]))
    np.savez(foreign := tmp_path / "foreign.npz", other=np.ones(3))
    cases = {
        (path, cut): "not a trace",
        (path, pickled): "not a trace",
        (path, foreign): "no tensor's name in common",
        (path, tmp_path / "none.npz"): "none.npz",
        (path, "transformers"): "needs a Hugging Face folder",
        (path, "cpu"): "both sides would be the same",
        (good, good, "--lora", path): "adapters need a model",
        (good, "avx2"): "is a trace",
        (path, "--names", "blk.0.atn_q"): "nearest are blk.0.attn_q",
        (path, "--ids", "1,x"): "--ids takes numbers",
        (path, "--ids", "99999"): "vocabulary",
        (path, "--ids", "1", "-p", "a"): "only one",
        (path, "--plot", "errors.png"): ".svg",
        (path, "--plugin", "none.py"): "--plugin takes a Python file",
    }
    for arguments, message in cases.items():
        assert message in cli("diff", *arguments).error
