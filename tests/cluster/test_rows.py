"""What a job does with each row. Every answer is checked against the model's own for that row alone."""

import json
from decimal import Decimal

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, GrammarError, ModelFileError, TemplateError, UnsupportedError
from tests.support.adapters import factors_for, write_adapter
from tests.support.encoders import write_bert
from tests.support.models import write_gguf
from tests.support.vocabulary import bpe_metadata

ASK = [{"role": "user", "content": "Hi"}]
SYSTEM = [{"role": "system", "content": "Be brief."}]


def test_prompts_ids_and_chats(job, model):
    rows = job([{"prompt": "Once"}, {"prompt": [5, 6, 7]}, {"messages": ASK}, {"prompt": ASK}], max_tokens=9)
    calls = [(model.generate, "Once"), (model.generate, [5, 6, 7]), (model.chat, ASK), (model.chat, ASK)]
    for row, (call, given) in zip(rows, calls, strict=True):
        alone = call(given, max_tokens=9, seed=row["sampling_seed"])
        assert (row["generated_text"], row["generated_tokens"]) == (alone.text, alone.tokens)
        assert (row["finish_reason"], row["error"]) == (alone.finish_reason, None)
        assert (row["prompt_tokens"], row["completion_tokens"]) == (alone.usage.prompt_tokens, len(alone.tokens))


@pytest.mark.parametrize(
    ("row", "options", "messages"),
    [
        ({"prompt": "Hi"}, {"chat": True}, ASK),
        ({"question": "Hi", "prompt": "no"}, {"chat": True, "column": "question"}, ASK),
        ({"prompt": "Hi"}, {"system": "Be brief."}, SYSTEM + ASK),
        ({"messages": json.dumps(ASK)}, {"system": "Be brief."}, SYSTEM + ASK),
        ({"messages": SYSTEM + ASK}, {"system": "The row has its own."}, SYSTEM + ASK),
        ({"prompt": "Hi", "system": "Be brief."}, {}, SYSTEM + ASK),
        ({"messages": ASK, "system": "Be brief."}, {"system": "The row has its own."}, SYSTEM + ASK),
        ({"messages": ASK, "system": "Linux"}, {"row_options": False}, ASK),
        ({"messages": ASK, "prompt": "", "system": ""}, {}, ASK),
        ({"messages": [], "prompt": "Hi"}, {"chat": True}, ASK),
    ],
)
def test_ways_to_chat(job, model, row, options, messages):
    [result] = job([row], max_tokens=9, temperature=0, **options)
    alone = model.chat(messages, max_tokens=9, temperature=0)
    assert (result["generated_tokens"], result["prompt_tokens"]) == (alone.tokens, alone.usage.prompt_tokens)


def test_a_rows_options_go_before_the_jobs(job, model):
    cases = [
        ({}, {}),
        ({"max_tokens": None, "top_k": float("nan"), "n": 1}, {}),
        ({"max_tokens": "", "stop": "", "regex": "", "tools": "", "messages": ""}, {}),
        ({"max_tokens": 3.0}, {"max_tokens": 3}),
        ({"temperature": 1.5, "seed": 2**64 - 1}, {"temperature": 1.5, "seed": 2**64 - 1}),
        ({"logit_bias": {"70": 50}}, {"logit_bias": {70: 50}}),
        ({"choices": ["yes", "no"]}, {"choices": ["yes", "no"]}),
        ({"json_schema": {"const": None}}, {"json_schema": {"const": None}}),
    ]
    usual = {"max_tokens": 8, "temperature": 0}
    rows = job([{"prompt": "Once", **given} for given, _ in cases], **usual)
    expected = [model.generate("Once", **usual | meant).tokens for _, meant in cases]
    assert [row["generated_tokens"] for row in rows] == expected
    ignored = job([{"prompt": "Once", **given} for given, _ in cases], row_options=False, **usual)
    assert [row["generated_tokens"] for row in ignored] == [expected[0]] * len(cases)


def test_seeds_depend_only_on_the_job_and_the_rows_place(job):
    def answers(**options):
        rows = job([{"prompt": "a"}] * 6, max_tokens=24, ignore_eos=True, temperature=2, **options)
        return [tuple(row["generated_tokens"]) for row in rows]

    first = answers(seed=1)
    assert len(set(first)) == 6
    assert answers(seed=1, batch_rows=1) == answers(seed=1, batch_rows=4) == first
    assert len({*first, *answers(seed=2), *answers(), *answers()}) == 24


def test_a_datasets_seeds_depend_only_on_the_job_and_the_rows_values(cluster, without_ray, path):
    import pyarrow as pa

    task = cluster.generation.Generation(max_tokens=1)
    rows = [{"prompt": "a", "meta": {"id": 1}}, {"prompt": "a", "meta": {"id": 2, "note": "x"}}]

    def seeds(batch):
        worker = cluster.datasets.Worker(cluster.Workers(path), 1, task)
        return worker(pa.Table.from_pylist(batch))["sampling_seed"].to_pylist()

    first, second = seeds(rows)
    assert first != second
    assert (seeds(rows[:1]), seeds(rows[::-1])) == ([first], [second, first])


def test_a_datasets_tensors_and_decimals(cluster, without_ray, path, model):
    import pyarrow as pa
    from ray.data.extensions import ArrowTensorArray

    ids = ArrowTensorArray.from_numpy([np.array([5, 6]), np.array([7])])
    batch = pa.table({"prompt": ids, "temperature": [Decimal("0.0")] * 2})
    worker = cluster.datasets.Worker(cluster.Workers(path), 1, cluster.generation.Generation(max_tokens=9))
    expected = [model.generate(prompt, max_tokens=9, temperature=0).tokens for prompt in ([5, 6], [7])]
    assert worker(batch)["generated_tokens"].to_pylist() == expected


def test_logprobs_and_tool_calls(job, model):
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}}
    tool["parameters"]["additionalProperties"] = False
    call = {"tools": [tool], "tool_choice": "f", "tool_format": "hermes", "parallel_tool_calls": False}
    scored, called = job([{"prompt": "a", "logprobs": 2, "max_tokens": 3}, {"messages": ASK, **call}], temperature=0)
    assert [
        pyllm.Logprob(each["token"], each["logprob"], {top["token"]: top["logprob"] for top in each["top"]})
        for each in scored["generated_logprobs"]
    ] == model.generate("a", logprobs=2, max_tokens=3, temperature=0).logprobs
    assert (called["finish_reason"], called["tool_calls"]) == ("tool_calls", [{"name": "f", "arguments": '{"a": 1}'}])


BAD_ROWS = [
    ({"other": 1}, "ArgumentError: the row has no 'prompt' or 'messages'"),
    ({"prompt": "a", "messages": ASK}, "ArgumentError: the row has both"),
    ({"prompt": ""}, "ArgumentError: the prompt is empty"),
    ({"prompt": 5}, "ArgumentError: prompt must be"),
    ({"prompt": ["a", "b"]}, "ArgumentError: prompt must be"),
    ({"prompt": [10**30]}, "ArgumentError: token id"),
    ({"prompt": "\ud800"}, "ArgumentError"),
    ({"prompt": [5] * 600}, "ContextFullError"),
    ({"messages": [ASK]}, "ArgumentError: messages must be"),
    ({"messages": "Hi"}, "ArgumentError: messages is text"),
    ({"messages": [{"content": "Hi"}]}, "ArgumentError"),
    ({"prompt": "a", "temperature": "hot"}, "ArgumentError: temperature"),
    ({"prompt": "a", "system": 1}, "ArgumentError: system"),
    ({"prompt": "a", "seed": -1}, "ArgumentError: seed"),
    ({"prompt": "a", "regex": "("}, "GrammarError"),
    ({"prompt": "a", "lora": "adapter.gguf"}, "ArgumentError: lora is an option of the whole job"),
    ({"prompt": "a", "n": 2}, "UnsupportedError"),
]


def test_a_bad_row_gets_an_error_and_spoils_no_other(job, model):
    good = {"prompt": "Once"}
    given = [row for bad, _ in BAD_ROWS for row in (bad, good)]
    rows = job(given, max_tokens=4, temperature=0)
    expected = model.generate("Once", max_tokens=4, temperature=0).tokens
    assert [row["generated_tokens"] for row in rows] == [None, expected] * len(BAD_ROWS)
    for row, (bad, error) in zip(rows[::2], BAD_ROWS, strict=True):
        assert row["error"].startswith(error)
        assert row == bad | dict.fromkeys(rows[1].keys() - good.keys()) | {"error": row["error"]}


@pytest.mark.filterwarnings("ignore:template_args has")
def test_no_value_of_any_field_fails_a_job(job):
    from pyllm.engine.generate_options import ChatOptions

    values = [True, -1, 1e300, "\ud800", "x", [], [[]], [None], [{}], {"x": []}, {"type": 1}]
    rows = [{"messages": ASK, name: value} for name in [*ChatOptions.__annotations__, "messages"] for value in values]
    rows += [{"messages": [{**ASK[0], key: value}]} for key in ("role", "content", "tool_calls") for value in values]
    results = job(rows, max_tokens=1)
    assert len(results) == len(rows)
    assert all((row["error"] is None) != (row["generated_text"] is None) for row in results)
    assert len(job([{"text": value} for value in values], embed=True)) == len(values)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"temprature": 1}, ArgumentError, "the nearest is temperature"),
        ({"temperature": -1}, ArgumentError, "temperature"),
        ({"regex": "("}, GrammarError, "regex"),
        ({"tools": [3]}, ArgumentError, r"tools\[0\]"),
        ({"chat_template": "{% if"}, TemplateError, "broken"),
        ({"chat": True, "reasoning_format": "x"}, ArgumentError, "reasoning_format"),
        ({"n": 2}, UnsupportedError, "repeat the row"),
        ({"column": "question"}, ArgumentError, r"no column 'question', only \['prompt', 'text'\]"),
        ({"lora": "missing.gguf"}, ModelFileError, "missing.gguf"),
        ({"source": "missing.gguf"}, ModelFileError, "missing.gguf"),
        ({"embed": True, "pooling": "none"}, ArgumentError, "pooling"),
        ({"embed": True, "max_tokens": 1}, ArgumentError, "max_tokens"),
    ],
)
def test_what_is_wrong_with_every_row_fails_the_job(job, tmp_path, options, kind, message):
    (tmp_path / "out.jsonl").write_text("earlier results")
    with pytest.raises(kind, match=message):
        job([{"prompt": "a", "text": "a"}], **options)
    assert (tmp_path / "out.jsonl").read_text() == "earlier results"
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_options_that_only_the_rows_make_right(job):
    template = "{{ messages[1].content if messages[1] is defined else raise_exception('two, please') }}"
    [row] = job([{"messages": SYSTEM + ASK}], chat_template=template, max_tokens=1)
    assert (row["prompt_tokens"], row["error"]) == (2, None)
    tool = {"name": "f", "parameters": {"type": "object", "additionalProperties": False}}
    [row] = job([{"messages": ASK, "tools": [tool]}], tool_choice="f", tool_format="hermes", parallel_tool_calls=False)
    assert row["tool_calls"] == [{"name": "f", "arguments": "{}"}]


def test_ctrl_c_leaves_the_earlier_output_and_nothing_else(job, tmp_path, monkeypatch):
    def interrupt(*_):
        assert len(list(tmp_path.iterdir())) == 4  # With the unfinished output, and the copy of the input.
        raise KeyboardInterrupt

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("pyllm.cluster.tasks.Task.run", interrupt)
    (tmp_path / "out.jsonl").write_text("earlier results")
    with pytest.raises(KeyboardInterrupt):
        job([{"prompt": "a"}])
    assert (tmp_path / "out.jsonl").read_text() == "earlier results"
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_a_model_of_the_wrong_kind_fails_the_job(job, tmp_path):
    with pytest.raises(UnsupportedError, match="cannot generate"):
        job([{"prompt": "a"}], source=write_bert(tmp_path / "bert.gguf"))
    base = write_gguf(tmp_path / "base.gguf", vocabulary=False, metadata=bpe_metadata(chat_template=None))
    with pytest.raises(TemplateError):
        job([{"prompt": "a"}], source=base, chat=True)


def test_a_column_is_never_overwritten(job):
    with pytest.raises(ArgumentError, match=r"already has a column 'reasoning'.*prefix"):
        job([{"prompt": "a", "reasoning": "mine"}])
    [row] = job([{"prompt": "a", "reasoning": "mine"}], prefix="new_", max_tokens=1, ignore_eos=True)
    assert (row["reasoning"], row["new_reasoning"], row["new_completion_tokens"]) == ("mine", None, 1)


def test_adapters(job, model, path, tmp_path):
    adapter = write_adapter(tmp_path / "lora.gguf", factors_for(path), alpha=20.0)
    greedy, lora = {"max_tokens": 9, "temperature": 0}, model.load_lora(adapter, 0.5)
    [row] = job([{"prompt": "a"}], lora={adapter: 0.5}, **greedy)
    assert row["generated_tokens"] == model.generate("a", lora=lora, **greedy).tokens
    assert row["generated_tokens"] != model.generate("a", **greedy).tokens
    [row] = job([{"text": "a"}], embed=True, lora={adapter: 0.5})
    assert np.array_equal(np.float32(row["embedding"]), model.embed("a", lora=lora))


@pytest.mark.parametrize("options", [{}, {"normalize": False, "pooling": "mean", "truncate": True}])
def test_embeddings(job, model, options):
    texts = ["one", None, "two words", [5, 6], 7, "a b " * 600, "last"]
    rows = job([{"text": text} for text in texts], embed=True, **options)
    errors = {1: "the row has no 'text'", 4: "text must be text or token ids"}
    errors |= {} if options else {5: "ContextFullError: the text has"}
    for index, (row, text) in enumerate(zip(rows, texts, strict=True)):
        if index in errors:
            assert row["embedding"] is None
            assert errors[index] in row["error"]
        else:
            assert np.array_equal(np.float32(row["embedding"]), model.embed(text, **options))
