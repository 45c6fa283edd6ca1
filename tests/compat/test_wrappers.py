"""Other libraries' wrappers of llama-cpp-python, unchanged, after `install()`."""

import importlib.util
import re
import subprocess
import sys
import types
from typing import Literal

import pytest

import pyllm
from pyllm.compat import Llama
from pyllm.errors import StateError
from tests.support.models import write_gguf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """With the RoPE base that LangChain puts in place of the model's."""
    keys = {"rope.freq_base": 10000.0, "context_length": 4096}
    return str(write_gguf(tmp_path_factory.mktemp("wrappers") / "model.gguf", keys=keys))


def test_a_bare_import_is_enough_and_stays_light():
    program = """
import sys, pyllm
assert "pyllm.compat" not in sys.modules and not hasattr(pyllm, "nothing")
pyllm.compat.install()
pyllm.compat.install()
from llama_cpp import *
from llama_cpp import CreateChatCompletionResponse, llama_chat_format
from llama_cpp.llama import LlamaState, StoppingCriteriaList
from llama_cpp.llama_grammar import JSON_GBNF, LlamaGrammar
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llama_cpp.llama_types import ChatCompletionRequestMessage
assert Llama is pyllm.compat.Llama and LLAMA_POOLING_TYPE_MEAN == 1
assert not {"tokenizers", "jinja2", "huggingface_hub", "llguidance"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_c_interface_is_absent(installed):
    assert importlib.util.find_spec("llama_cpp")
    with pytest.raises(AttributeError, match=r"not llama\.cpp's C interface"):
        _ = importlib.import_module("llama_cpp").llama_decode


def test_the_real_package_is_not_replaced_under_its_users(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", types.ModuleType("llama_cpp"))
    with pytest.raises(StateError, match="imported already"):
        pyllm.compat.install()


@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_s_llm(installed, path, model, streaming):
    wrapper = pytest.importorskip("langchain_community.llms.llamacpp").LlamaCpp
    options = {"model_path": path, "n_threads": 1, "streaming": streaming, "max_tokens": 12}
    llm = wrapper(temperature=0, **options)
    expected = model.generate("Hello", temperature=0, max_tokens=12, repeat_penalty=1.1, penalize_prompt=False).text
    assert llm.invoke("Hello") == "".join(llm.stream("Hello")) == expected
    assert llm.get_num_tokens("Hello the") == 2
    assert re.fullmatch(r"\d{4}", wrapper(grammar="root ::= [0-9]{4}", **options).invoke("Hello"))


def test_langchain_s_chat_model(installed, path, saying):
    wrapper = pytest.importorskip("langchain_community.chat_models.llamacpp").ChatLlamaCpp
    from pydantic import BaseModel

    class Weather(BaseModel):
        """The sky today."""

        city: Literal["Oslo", "Rome"]

    chat = wrapper(model_path=path, n_threads=1, n_ctx=1024)
    assert chat.invoke("Hi", logits_processor=saying("é!")).content == "é!"
    assert isinstance(chat.with_structured_output(Weather).invoke("Hi"), Weather)

    call = '<tool_call>{"name": "Weather", "arguments": {"city": "Oslo"}}</tool_call>'
    reply = (with_tools := chat.bind_tools([Weather])).invoke("Hi", logits_processor=saying(call))
    assert [(each["name"], each["args"]) for each in reply.tool_calls] == [("Weather", {"city": "Oslo"})]
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "foggy"}
    assert with_tools.invoke(["Hi", reply, result], logits_processor=saying("Fog.")).content == "Fog."
    assert b"foggy" in chat.client.detokenize(chat.client.input_ids)


def test_langchain_s_embeddings(installed, write):
    wrapper = pytest.importorskip("langchain_community.embeddings.llamacpp").LlamaCppEmbeddings
    path, texts = write(keys={"pooling_type": 1}), ["Hello", "Hello the"]
    embeddings, expected = wrapper(model_path=str(path)), pyllm.load(path).embed(texts, normalize=False).tolist()
    assert embeddings.embed_documents(texts) == list(map(embeddings.embed_query, texts)) == expected


def test_llama_index(installed, path, model):
    wrapper = pytest.importorskip("llama_index.llms.llama_cpp").LlamaCPP
    from llama_index.core.llms import ChatMessage

    llm = wrapper(model_path=path, temperature=0, max_new_tokens=12, context_window=300, model_kwargs={"n_threads": 1})
    assert isinstance(llm._model, Llama) and llm.metadata.context_window == 300
    expected = model.generate("Hello", temperature=0, max_tokens=12).text
    assert llm.complete("Hello").text == list(llm.stream_complete("Hello"))[-1].text == expected
    expected = model.generate("user: Hi\nassistant: ", temperature=0, max_tokens=12).text
    assert llm.chat([ChatMessage(content="Hi")]).message.content == expected
