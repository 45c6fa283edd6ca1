"""Reading and writing the files of a job."""

import codecs
import datetime
import decimal
import gzip
import json

import pytest

from pyllm.errors import ArgumentError

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

PROMPTS = ["café", "one\u2028line\x85still", "😀"]
TEXT = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
GREEDY = {"max_tokens": 3, "temperature": 0}

SAVED = {
    "plain": TEXT.encode(),
    "bom and crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "blank lines and spaces": ("\n" + TEXT.replace("\n", " \n\n \t\n  ")).encode(),
    "joined": b"".join(codecs.BOM_UTF8 + line for line in TEXT.encode().splitlines(keepends=True)),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
}


@pytest.fixture
def convert(cluster, without_ray, path):
    return lambda inputs, output, **options: cluster.generate_file(inputs, output, path, **GREEDY, **options)


@pytest.mark.parametrize("name", SAVED)
def test_json_lines_as_people_save_them(job, model, name):
    rows = job(SAVED[name], **GREEDY)
    assert [(row["prompt"], row["generated_tokens"]) for row in rows] == [
        (prompt, model.generate(prompt, **GREEDY).tokens) for prompt in PROMPTS
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "cut sh', "is not valid JSON at column 12"),
        (b"{'prompt': 'a'}", "is not valid JSON at column 2"),
        (b'"a"', "is not a JSON object"),
        ('{"prompt": "café"}'.encode("cp1252"), "has bytes that are not Unicode text"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "is nested too deeply"),
        (b"[" * 100_000, "is nested too deeply"),
    ],
    ids=range(6),
)
def test_a_malformed_line_becomes_a_row_with_an_error(job, line, problem):
    before, bad, after = job(b'{"prompt": "a"}\n\n' + line + b'\n{"prompt": "a"}\n', **GREEDY)
    assert f"line 3 of 'in.jsonl' {problem}" in bad["error"]
    assert before["error"] is None
    assert before["generated_tokens"] == after["generated_tokens"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (json.dumps([{"prompt": "a"}]).encode(), "one JSON document"),
        (json.dumps([{"prompt": "a"}], indent=2).encode(), "one JSON document"),
        (b"id,prompt\n1,a\n", "neither JSON Lines nor Parquet"),
        (b"PAR1 and no more", "damaged or cut short"),
        (SAVED["gzip"][:-12], "damaged or cut short"),
        (SAVED["powershell"][:-1], "damaged or cut short"),
    ],
    ids=range(6),
)
def test_other_files_are_refused(job, data, message):
    with pytest.raises(ArgumentError, match=message):
        job(data)


def test_a_lines_own_text_is_kept(convert, tmp_path):
    line = '{"prompt":"a",  "price":1.10, "big":123456789012345678901234567890, "odd":"\\ud800"'
    (tmp_path / "in.jsonl").write_text(line + "}\n{ }\n")
    convert(tmp_path / "in.jsonl", tmp_path / "out.jsonl.gz")
    first, second = gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).decode().splitlines()
    assert first.startswith(line + ', "generated_text"')
    assert "the row has no" in json.loads(second)["error"]


def test_the_schema_is_the_same_with_good_rows_bad_rows_and_none(convert, tmp_path):
    schemas = []
    for prompts in (["a"], [None], []):
        pq.write_table(pa.table({"prompt": pa.array(prompts, pa.string())}), tmp_path / "in.parquet")
        assert convert(tmp_path / "in.parquet", tmp_path / "out.parquet").rows == len(prompts)
        schemas.append(pq.read_schema(tmp_path / "out.parquet"))
    assert schemas[0] == schemas[1] == schemas[2]
    assert schemas[0].field("error").type == schemas[0].field("generated_text").type == pa.string()


def test_an_empty_file_gives_an_empty_file(job):
    assert job(b"") == job(codecs.BOM_UTF8 + b"\r\n") == []


def test_parquet_keeps_its_columns(convert, model, tmp_path):
    ask = [{"role": "user", "content": "Hi"}]
    named = [{"role": "user", "content": "Ho", "name": "Ann"}]
    table = pa.table(
        {
            "messages": [ask, named],
            "logit_bias": pa.array([None, [(70, 50.0)]], pa.map_(pa.int32(), pa.float32())),
            "day": [datetime.date(2020, 1, 2), None],
            "price": [decimal.Decimal("1.10"), None],
            "data": [b"\xff", None],
            "score": [float("nan"), 0.5],
            "vector": pa.array([[0.1, float("inf")], None], pa.list_(pa.float32())),
            "kind": pa.array(["x", "y"]).dictionary_encode(),
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    convert(tmp_path / "in.parquet", tmp_path / "out.parquet")
    written, kept = pq.read_table(tmp_path / "out.parquet"), table.drop_columns("score")
    assert written.select(kept.column_names).equals(pq.read_table(tmp_path / "in.parquet", columns=kept.column_names))
    expected = [model.chat(ask, **GREEDY).tokens, model.chat(named, logit_bias={70: 50}, **GREEDY).tokens]
    assert written["generated_tokens"].to_pylist() == expected

    convert(tmp_path / "in.parquet", tmp_path / "out.jsonl")
    first = json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0], parse_constant=pytest.fail)
    names = ["day", "price", "data", "score", "vector", "kind"]
    assert [first[name] for name in names] == ["2020-01-02", "1.10", "/w==", None, [0.1, None], "x"]


def test_all_lines_decide_the_types_in_parquet(convert, tmp_path, monkeypatch):
    monkeypatch.setattr("pyllm.cluster.reading._CHUNK_ROWS", 1)
    rows = [
        {"prompt": "a", "id": 1, "size": 1, "tags": [], "meta": {"a": 1}, "huge": 2**60 + 1, "bare": {}, "odd": True},
        {"prompt": "b", "id": "x", "size": 1.5, "tags": ["t"], "meta": {"b": "c"}, "huge": 0.5, "odd": 1.5, "late": 3},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join([*map(json.dumps, rows), "{"]))
    with pytest.warns(UserWarning, match="'bare', 'huge', 'id', 'odd', so they are written as text"):
        convert(tmp_path / "in.jsonl", tmp_path / "out.parquet")
    columns = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert {name: columns[name] for name in rows[0] | rows[1]} == {
        "prompt": ["a", "b", None],
        "id": ["1", "x", None],
        "size": [1.0, 1.5, None],
        "tags": [[], ["t"], None],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": "c"}, None],
        "huge": [str(2**60 + 1), "0.5", None],
        "bare": ["{}", None, None],
        "odd": ["true", "1.5", None],
        "late": [None, 3, None],
    }


@pytest.mark.parametrize(
    "values", [[{"a": 1.5}, {"a": True}], [[1.5], [True]], [[{"content": ["a"]}], [{"content": "bc"}]]]
)
@pytest.mark.parametrize("chunk_rows", [1, 2])
def test_mixed_types_within_a_field_are_not_made_alike(convert, tmp_path, monkeypatch, values, chunk_rows):
    monkeypatch.setattr("pyllm.cluster.reading._CHUNK_ROWS", chunk_rows)
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"prompt": "a", "meta": value}) for value in values))
    with pytest.warns(UserWarning, match="'meta', so they are written as text"):
        convert(tmp_path / "in.jsonl", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["meta"].to_pylist() == list(map(json.dumps, values))


def test_times_beyond_python_s_years(convert, tmp_path):
    days = pa.array([0, 2_932_897], pa.date32())
    spans = pa.ListArray.from_arrays([0, 0, 2], pa.StructArray.from_arrays([days], ["end"]))
    pq.write_table(pa.table({"prompt": ["a", "b"], "day": days, "spans": spans}), tmp_path / "in.parquet")
    convert(tmp_path / "in.parquet", tmp_path / "out.jsonl")
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    assert [row["day"] for row in rows] == [span["end"] for span in rows[1]["spans"]] == ["1970-01-01", "10000-01-01"]


def test_a_folder_from_spark_or_ray(convert, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / "part-0.json").write_bytes(SAVED["plain"])
    (folder / "part-1.json.gz").write_bytes(SAVED["gzip"])
    (folder / "part-2.json").touch()
    convert(folder, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["prompt"].to_pylist() == PROMPTS * 2


def test_folders_and_lists_are_read_in_order(convert, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    pq.write_table(pa.table({"prompt": ["c"], "late": [1]}), folder / "2.parquet")
    pq.write_table(pa.table({"prompt": ["a", "b"]}), folder / "1.parquet")
    for name in ("_SUCCESS", "._1.parquet", "notes.txt", "dataset_info.json"):
        (folder / name).write_text("not data")
    convert([f"{folder}/", folder / "1.parquet"], tmp_path / "out.parquet", batch_rows=1)
    assert pq.read_table(tmp_path / "out.parquet", columns=["prompt", "late"]).to_pydict() == {
        "prompt": ["a", "b", "c", "a", "b"],
        "late": [None, None, 1, None, None],
    }


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        ("missing.jsonl", "out.jsonl", "file not found"),
        ("empty", "out.jsonl", "has no .jsonl or .parquet files"),
        (["in.jsonl", "in.parquet"], "out.jsonl", "all JSON Lines or all Parquet"),
        (["in.parquet", "other.parquet"], "out.jsonl", "'other.parquet' do not go with"),
        (["huge.parquet", "other.parquet"], "out.jsonl", "types that do not go together"),
        ("latin.parquet", "out.jsonl", "'latin.parquet' is damaged.*UTF8"),
        ("in.jsonl", "folder.parquet", "cannot write 'folder.parquet': it is not a regular file"),
        ("in.jsonl", "./in.jsonl", "is an input"),
        ("in.jsonl", "out.csv", "must end in"),
        ("in.jsonl", "missing/out.jsonl", "cannot write"),
    ],
)
def test_bad_paths(convert, tmp_path, monkeypatch, inputs, output, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "in.jsonl").write_bytes(SAVED["plain"])
    pq.write_table(pa.table({"prompt": ["a"]}), "in.parquet")
    (tmp_path / "folder.parquet").mkdir()
    pq.write_table(pa.table({"prompt": [1.5]}), "other.parquet")
    pq.write_table(pa.table({"prompt": [2**60 + 1]}), "huge.parquet")
    pq.write_table(pa.table({"prompt": pa.array([b"caf\xe9"]).view(pa.string())}), "latin.parquet")
    with pytest.raises(ArgumentError, match=message):
        convert(inputs, output)
