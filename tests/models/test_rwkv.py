import pytest

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import edit_folder, edited_gguf, fixture_error
from tests.support.layouts.rwkv import with_separate_blends, write_folder

NAMES = ["rwkv6", "rwkv6qwen2"]


@pytest.mark.parametrize("name", NAMES)
def test_fixtures(test_data, each_backend, name):
    assert fixture_error(test_data, name, test_data / "fixtures" / f"{name}.gguf") < 2e-5


@pytest.mark.parametrize("name", NAMES)
def test_folders(test_data, tmp_path, name):
    assert fixture_error(test_data, name, write_folder(test_data, name, tmp_path)) < 2e-5


@pytest.mark.parametrize("name", NAMES)
def test_older_files_with_separate_blends(test_data, tmp_path, name):
    path = edited_gguf(test_data / "fixtures" / f"{name}.gguf", tmp_path / "model.gguf", {}, with_separate_blends)
    assert fixture_error(test_data, name, path) < 2e-5


@pytest.mark.parametrize("kv_heads", [0, None, 4])
def test_heads_that_share_no_keys(test_data, tmp_path, kv_heads):
    def repeated(tensors):
        for name, data in tensors.items():
            if "time_mix_key" in name or "time_mix_value" in name:
                tensors[name] = data.reshape(2, -1).repeat(2, axis=0).reshape(-1, *data.shape[1:])
        return tensors

    keys = {"attention.head_count_kv": kv_heads}
    path = edited_gguf(test_data / "fixtures/rwkv6qwen2.gguf", tmp_path / "model.gguf", keys, repeated)
    assert fixture_error(test_data, "rwkv6qwen2", path) < 2e-5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("rwkv6", "wkv.head_size", 24),
        ("rwkv6", "time_mix_extra_dim", 0),
        ("rwkv6", "rescale_every_n_layers", -1),
        ("rwkv6qwen2", "attention.head_count_kv", 3),
    ],
)
def test_inconsistent_metadata(test_data, tmp_path, name, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures" / f"{name}.gguf", tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize(
    ("name", "key", "value"), [("rwkv6", "head_size_divisor", 4), ("rwkv6qwen2", "use_rope", True)]
)
def test_settings_that_are_not_implemented(test_data, tmp_path, name, key, value):
    with pytest.raises(UnsupportedError, match=key):
        pyllm.load(edit_folder(write_folder(test_data, name, tmp_path), {key: value}))
