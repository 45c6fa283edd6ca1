import pytest

from tests.support.adapters import factors_for, write_adapter

GREEDY = ["--raw", "Hello", "--temp", 0, "-n", 12, "-t", 1]


@pytest.mark.parametrize(
    ("line", "scales"),
    [
        ("--lora {0}", {0: 1}),
        ("--lora {0},{1}", {0: 1, 1: 1}),
        ("--lora {2} --lora-scaled {1}:-0.5", {2: 1, 1: -0.5}),
        ("--lora-scaled {0}:2,{1}:0.25 --lora-scaled {2}:3", {0: 2, 1: 0.25, 2: 3}),
    ],
)
def test_the_reply_is_that_of_the_adapters(cli, path, model, tmp_path, line, scales):
    names = ["a.gguf", "b.gguf", "c,d:e.gguf"]
    files = [write_adapter(tmp_path / name, factors_for(path, seed)) for seed, name in enumerate(names)]
    lora = [model.load_lora(files[index], scale) for index, scale in scales.items()]
    adapted, plain = (model.generate("Hello", lora=each, temperature=0, max_tokens=12).text for each in (lora, None))
    result = cli("run", path, *GREEDY, *(word.format(*files) for word in line.split()))
    assert result.out.removesuffix("\n") == adapted.removesuffix("\n") != plain.removesuffix("\n")


@pytest.mark.parametrize("value", ["a.gguf", "a.gguf:half", "a.gguf:nan", ":1"])
def test_a_bad_scale_is_refused_before_the_model_loads(cli, value):
    assert "takes ADAPTER:SCALE" in cli("run", "missing.gguf", "Hello", "--lora-scaled", value).error


def test_a_model_is_not_an_adapter(cli, path):
    assert "is not an adapter" in cli("run", path, "Hello", "--lora", path).error
