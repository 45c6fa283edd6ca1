"""Architectures from outside the package."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import pyllm
from pyllm import nn
from pyllm.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllm.formats import DECODER
from tests.support.adapters import factors_for, merged, write_adapter
from tests.support.checkpoints import (
    IDS,
    ROTARY,
    ROTARY_KEYS,
    check_chunks_rewinds_and_quantizing,
    converted,
    edited_gguf,
    error,
    save_random,
)
from tests.support.forward import relative_error
from tests.support.models import write_gguf

ROOT = Path(__file__).parents[2]
OLMO2 = ROOT / "examples/olmo2.py"
MINE = """
from pyllm import formats, nn

class Mine(nn.Decoder):
    table = formats.DECODER.extend("mine", model_types={})

    def make_mixer(self, weights, layer):
        return nn.Attention(self.config, weights, layer, None)
"""

pytestmark = pytest.mark.usefixtures("registry")


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("own") / "mine.gguf", "mine")


def install(folder, source):
    (folder / "my_family.py").write_text(source)
    (info := folder / "my_family-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-family\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[pyllm.architectures]\nmine = my_family:Mine\n")


def run_command(*arguments, paths, cwd=ROOT):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *paths]))}
    command = [sys.executable, "-m", "pyllm", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_guide_takes_olmo2_from_nothing_to_matching_transformers(transformers, tmp_path, cli):
    expected = save_random(transformers, folder := tmp_path / "olmo2", "olmo2", eos_token_id=1, **ROTARY)
    with pytest.raises(UnsupportedError, match="'olmo2' is not supported"):
        pyllm.load(folder)
    assert len(OLMO2.read_text().splitlines()) < 80
    for code in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())[:2]:
        assert code in OLMO2.read_text()

    assert cli("diff", folder, "transformers", "--plugin", OLMO2).status == 0
    assert error(folder, expected) < 2e-5
    check_chunks_rewinds_and_quantizing(folder, expected)
    model = pyllm.load(folder, threads=1)
    results = model.generate([IDS[:9], IDS[:20]], max_tokens=1, temperature=0, ignore_eos=True)
    assert [each.tokens for each in results] == [[expected[8].argmax()], [expected[19].argmax()]]
    assert model.trace(IDS, "blk.2.attn_weights")["blk.2.attn_weights"].shape == (48, 4, 48)


def test_olmo2_from_gguf_with_an_adapter(transformers, tmp_path):
    expected = save_random(transformers, tmp_path, "olmo2", eos_token_id=1, **ROTARY)
    runpy.run_path(OLMO2)
    keys = ROTARY_KEYS | {"attention.layer_norm_rms_epsilon": 1e-5}
    path = converted(
        tmp_path,
        "olmo2",
        keys,
        lambda tensors: {
            name.replace("post_attention_layernorm", "post_self_attn_layernorm"): each for name, each in tensors.items()
        },
    )
    assert error(path, expected) < 2e-5
    model, factors = pyllm.load(path, threads=1, kv_type="f32"), factors_for(path)
    adapter = model.load_lora(write_adapter(tmp_path / "lora.gguf", factors, "olmo2"))
    whole = edited_gguf(path, tmp_path / "merged.gguf", tensors=lambda each: each | merged(path, (factors, 1)))
    logits = model.context(lora=adapter).decode(IDS, logits="all")
    assert error(whole, logits) < 2e-5 < relative_error(logits, expected)


def test_an_entry_point(mine, tmp_path):
    install(tmp_path, MINE)
    result = run_command("trace", mine, "--names", "blk.1.attn_out", "--json", paths=[tmp_path])
    assert json.loads(result.stdout)["tensors"][0]["op"] == "matmul", result.stderr


def test_a_broken_entry_point_spoils_only_its_own_models(mine, path, tmp_path):
    install(tmp_path, "import nothing_of_the_kind")
    assert "my_family:Mine' failed with ModuleNotFoundError" in run_command("trace", mine, paths=[tmp_path]).stderr
    assert run_command("trace", path, paths=[tmp_path]).returncode == 0


def test_code_in_a_models_folder_is_never_run(tmp_path):
    install(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')\n{MINE}")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "my_family.Mine", "AutoModel": "my_family.Mine"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").write_bytes(b"")
    for arguments in (["trace", "."], ["diff", ".", "transformers"]):
        assert "'mine' is not supported" in run_command(*arguments, paths=[], cwd=tmp_path).stderr
    assert not (tmp_path / "ran").exists()


def test_a_mixer_of_the_users_own_gets_the_usual_names(mine):
    @pyllm.register_architecture
    class Mine(nn.Decoder):
        table = DECODER.extend("mine", model_types={})

        def make_mixer(self, weights, layer):
            for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
                (weights / name).ignore()
            return lambda x: nn.ops.neighbours(x, 1)[:, 0]

    tensors = pyllm.load(mine).trace([1, 2, 3], ["blk.0.attn_norm", "blk.0.attn_out"])
    assert (tensors["blk.0.attn_out"][1:] == tensors["blk.0.attn_norm"][:-1]).all()


@pytest.mark.parametrize(
    ("body", "kind", "line", "message"),
    [
        ("return lambda x: x + x[:, :5]", ArgumentError, 7, "add: .* do not broadcast"),
        ("return lambda x: x.reshape(nn.TOKENS, 7, -1)", ArgumentError, 7, "reshape: "),
        ("return nn.Linear(weights / 'attn_q', 64, 65)", ModelFileError, 7, "tensor 'blk.0.attn_q.weight' is"),
        ("return lambda x: x if x.shape[0] else x", ArgumentError, 7, "the number of tokens is not known"),
        ("return nn.Linear(weights / 'attn_k', 64, 32)", ArgumentError, 3, "add: "),
    ],
)
def test_a_shape_error_points_at_the_users_line(cli, mine, tmp_path, body, kind, line, message):
    source = MINE.replace("\nclass", "@pyllm.register_architecture\nclass").replace("\nfrom", "import pyllm\nfrom")
    (plugin := tmp_path / "plugin.py").write_text(re.sub("return .*", body, source).replace("\n\n", "\n"))
    expected = f"{re.escape(str(plugin))}:{line}: {message}"
    assert re.match(f"error: {expected}", cli("trace", mine, "--plugin", plugin).error)
    with pytest.raises(kind, match=expected):
        pyllm.load(mine)


def test_what_cannot_be_registered():
    class NoTable(nn.Decoder):
        pass

    class NoForward(nn.Architecture):
        table = DECODER.extend("mine", model_types={})

    for family, message in ((dict, "subclass"), (NoTable, "needs a `table`"), (NoForward, "does not define .*forward")):
        with pytest.raises(ArgumentError, match=message):
            pyllm.register_architecture(family)
