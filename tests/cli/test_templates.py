import pytest

from pyllm.cli.template import Template
from pyllm.text.template import compile_template


@pytest.mark.parametrize(("ending", "kept"), [("", ""), ("\n", ""), ("\n\n", "\n"), ("\r\n\r\n", "\n")])
def test_a_template_file_loses_one_final_newline_as_in_transformers(tmp_path, ending, kept):
    path = tmp_path / "template.jinja"
    path.write_bytes(("{{ role }}" + ending).encode())
    source = Template(chat_template=str(path)).read()["chat_template"]
    assert compile_template(source).render({"role": "assistant"}) == "assistant" + kept
