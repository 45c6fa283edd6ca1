import pytest

from pyllm.errors import ModelFileError
from pyllm.formats import read_json, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_bytes('{\r\n"name": "café"\r\n}'.encode(encoding))
    assert read_text(path) == '{\n"name": "café"\n}'
    assert read_json(path) == {"name": "café"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"a": 1\n"b": 2}', "not valid JSON at line 3"),
        (b'{\n"a": "caf\xe9"}', "not valid UTF-8 text at line 2"),
        (b"[]", "JSON object, not a list"),
        (b"[" * 200_000, "nested too deeply"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "config.json"
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match=rf"config\.json.*{cause}"):
        read_json(path)
