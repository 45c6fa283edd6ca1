"""Model names, properties, the tokenizer's routes and metrics."""

import openai
import pytest

from tests.support.servers import serving
from tests.support.vocabulary import CHATML, IM_END

ASK = [{"role": "user", "content": "Hello"}]


def test_the_context_size_is_where_clients_look(server):
    (card,), properties = server.openai().models.list(), server.call("/props").json
    assert card.max_model_len == card.meta["n_ctx"] == properties["default_generation_settings"]["n_ctx"] == 512
    assert server.openai().models.retrieve("tiny") == card
    assert (properties["chat_template"], properties["eos_token"]) == (CHATML, "<|im_end|>")
    assert server.call("/health").json == {"status": "ok"}


def test_tokenizing(server, model):
    text = "Hello é<|im_end|>"
    tokens = server.call("/tokenize", {"content": text}).json["tokens"]
    assert (tokens, tokens[-1]) == (model.tokenizer.encode(text, parse_special=True), IM_END)
    assert server.call("/detokenize", {"tokens": tokens}).json == {"content": text}
    assert IM_END not in server.call("/tokenize", {"content": text, "parse_special": False}).json["tokens"]
    pieces = server.call("/tokenize", {"content": text, "with_pieces": True}).json["tokens"]
    assert [each["piece"] for each in pieces] == ["Hello", " ", [0xC3], [0xA9], "<|im_end|>"]
    assert "outside the vocabulary" in server.call("/detokenize", {"tokens": [-1]}).error()


def test_metrics_count_what_was_done(server):
    before = server.metrics()
    for _ in range(2):
        server.call("/v1/completions", {"prompt": [7, 1, 7, 2, 7], "max_tokens": 9, "ignore_eos": True})
    server.call("/v1/completions", {})
    after = server.metrics()
    changes = {"prompt_tokens_total": 6, "cached_tokens_total": 4, "decode_tokens_total": 16}
    changes |= {"time_to_first_token_seconds_count": 2, "requests_running": 0, "requests_waiting": 0}
    changes |= {"requests_total /v1/completions 200": 2, "requests_total /v1/completions 400": 1}
    assert {name: after[name] - before.get(name, 0) for name in changes} == changes
    assert after["decode_tokens_per_second"] == after["decode_tokens_total"] / after["decode_seconds_total"]
    assert 0 < after["cache_used_bytes"] < after["cache_limit_bytes"]


def test_adapters_are_model_names_and_flags_are_defaults(folder, model):
    adapters = ["--lora", folder / "pirate.gguf", "--lora-scaled", f"my/bard={folder / 'poet.gguf'}:0.5"]
    loras = {"base": None, "pirate": model.load_lora(folder / "pirate.gguf")}
    loras["my/bard"] = model.load_lora(folder / "poet.gguf", 0.5)
    flags = ["--alias", "base", "-c", 99, "--temp", 0, "-n", 12, "--repeat-penalty", 3, "--draft-ngram"]
    with serving(folder / "tiny.gguf", *adapters, *flags) as server:
        client, texts = server.openai(), set()
        assert [(each.id, each.max_model_len) for each in client.models.list()] == [(name, 99) for name in loras]
        assert client.models.retrieve("my/bard").parent == "base"
        for name, lora in loras.items():
            reply = client.chat.completions.create(model=name, messages=ASK)
            expected = model.chat(ASK, lora=lora, temperature=0, max_tokens=12, repeat_penalty=3)
            assert (reply.model, reply.choices[0].message.content) == (name, expected.text)
            texts.add(expected.text)
        assert len(texts) == 3
        own = {"temperature": 2, "seed": 1, "max_tokens": 20, "repetition_penalty": 1.1}
        assert (
            server.call("/v1/completions", {"prompt": "a", **own}).json["choices"][0]["text"]
            == model.generate("a", **own).text
        )
        with pytest.raises(openai.NotFoundError, match="base, pirate, my/bard"):
            client.chat.completions.create(model=str(folder / "poet.gguf"), messages=ASK)
