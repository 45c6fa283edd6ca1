"""Control vectors."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, ModelFileError, StateFileError
from tests.support.forward import random_ids
from tests.support.memories import VOCABULARY, assert_same_logits, load_fixture
from tests.support.models import write_file

IDS = random_ids(30, VOCABULARY)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
DIRECTIONS = {layer: np.random.default_rng(layer).standard_normal(64, np.float32) for layer in (0, 1)}


def write_vector(path, directions):
    tensors = {f"direction.{layer}": values for layer, values in directions.items()}
    return write_file(path, "controlvector", {"controlvector.model_hint": "llama"}, tensors)


@pytest.mark.parametrize("name", ["llama", "gemma4", "mamba2", "rwkv6", "qwen35", "bert", "t5"])
def test_a_vector_does_what_a_callback_that_adds_it_would(test_data, name):
    model, stack = load_fixture(test_data, name), "dec." * (name == "t5")
    last = 1 if name == "t5" else model._config.layers - 1
    directions = {layer: np.linspace(layer - 1, 1, model._config.width, dtype=np.float32) for layer in (0, last)}
    added = {f"{stack}blk.{layer}.out": np.float32(0.5) * values for layer, values in directions.items()}
    final, seen = f"blk.{last}.out" if name == "bert" else "logits", {}

    def add(activation):
        seen[activation.name] = activation.values + added.get(activation.name, 0)
        return seen[activation.name]

    model._observe(IDS, add, [*added, final])
    steered = model.trace(IDS, final, lora=model.load_control_vector(directions, 0.5))[final]
    assert_same_logits(steered, seen[final])
    assert (steered != model.trace(IDS, final)[final]).any()


def test_each_request_has_its_own_scale(path):
    model = pyllm.load(path, threads=1)
    vector, options = model.load_control_vector(DIRECTIONS), GREEDY | {"logprobs": 1}
    choices = [None, vector, {vector: -2}]
    streams = [model.generate(IDS, lora=each, stream=True, **options) for each in choices]
    together = [chunks[-1].completion for chunks in zip(*zip(*streams, strict=True), strict=True)]
    assert len({tuple(each.tokens) for each in together}) == 3
    for result, scale in zip(together, (0, 1, -2), strict=True):
        fresh = pyllm.load(path, threads=1)
        alone = fresh.generate(IDS, lora=fresh.load_control_vector(DIRECTIONS, scale), **options)
        assert result.logprobs == alone.logprobs


def test_a_file_its_layers_and_the_command_line(model, path, cli, tmp_path):
    file = write_vector(tmp_path / "vector.gguf", DIRECTIONS)
    expected = model.generate("Hi", lora=model.load_control_vector({1: DIRECTIONS[1]}, 3), **GREEDY).text
    assert model.generate("Hi", lora=model.load_control_vector(file, 3, layers=[1]), **GREEDY).text == expected
    flags = ["--control-vector-scaled", f"{file}:3", "--control-vector-layer-range", 1, 5]
    result = cli("run", path, "Hi", "--raw", "--temp", 0, "-n", 8, "--ignore-eos", *flags)
    assert result.out.rstrip("\n") == expected.rstrip("\n") != model.generate("Hi", **GREEDY).text
    assert "no effect" in cli("run", path, "Hi", *flags[2:]).error


def test_a_state_names_its_vector(model):
    context = model.context(lora=model.load_control_vector({0: DIRECTIONS[0]}))
    context.decode(IDS)
    model.context(lora=model.load_control_vector({0: DIRECTIONS[0]})).restore(context.save())
    for other in ({1: DIRECTIONS[0]}, {0: DIRECTIONS[1]}):
        with pytest.raises(StateFileError, match="adapter"):
            model.context(lora=model.load_control_vector(other)).restore(context.save())


@pytest.mark.parametrize(
    ("directions", "message"),
    [
        ({2: DIRECTIONS[0]}, "block 2, which the model does not have"),
        ({1: np.ones(32, np.float32)}, "64 finite numbers for block 1"),
        ({1: np.full(64, np.nan, np.float32)}, "64 finite numbers"),
        ({}, "no direction"),
    ],
)
def test_a_vector_that_does_not_fit(model, tmp_path, directions, message):
    with pytest.raises(ArgumentError, match=message):
        model.load_control_vector(directions)
    with pytest.raises(ModelFileError, match=message):
        model.load_control_vector(write_vector(tmp_path / "vector.gguf", directions))


def test_what_is_no_vector(model, path):
    with pytest.raises(ModelFileError, match="not a control vector"):
        model.load_control_vector(path)
    for source, options in ((np.ones(64), {}), ({"one": [1]}, {}), ({0: "text"}, {}), (DIRECTIONS, {"layers": 1})):
        with pytest.raises(ArgumentError):
            model.load_control_vector(source, **options)
