import numpy as np
import pytest

from pyllm.errors import ArgumentError, ModelFileError
from pyllm.formats import Metadata

METADATA = Metadata(
    {
        "name": "tiny",
        "tokens": ["a", "b"],
        "llama.layers": 3,
        "llama.base": 1e4,
        "llama.causal": True,
        "llama.even": np.array([4, 4, 4], np.uint8),
        "llama.uneven": np.array([4, 0, 2], np.int64),
        "llama.slides": np.array([True, False, True]),
        "llama.nan": float("nan"),
    }
)
LLAMA = METADATA.scoped("llama.")


def test_getters_and_defaults():
    assert (LLAMA.integer("layers"), LLAMA.number("layers"), LLAMA.flag("causal")) == (3, 3.0, True)
    assert (METADATA.string("name"), METADATA.strings("tokens")) == ("tiny", ["a", "b"])
    assert (LLAMA.integer("absent", 7), LLAMA.integer("absent", None), LLAMA.integer("layers", 7)) == (7, None, 3)
    assert list(METADATA.scoped("llama.").scoped("la")) == ["yers"]
    assert len(LLAMA) == 7 and "name" not in LLAMA


def test_counts_may_be_scalars_or_per_layer():
    assert LLAMA.integer("even") == 4 and type(LLAMA.integer("even")) is int
    assert LLAMA.per_layer("layers", 2) == [3, 3]
    assert LLAMA.per_layer("uneven", 3) == [4, 0, 2]
    assert LLAMA.per_layer("slides", 3) == [1, 0, 1]
    assert [LLAMA.per_layer("absent", 2, default) for default in (5, [1, 2], None)] == [[5, 5], [1, 2], None]
    with pytest.raises(ModelFileError, match=r"'llama\.even' must be .* each of 2 layers, not \[4, 4, 4\]"):
        LLAMA.per_layer("even", 2)
    with pytest.raises(ModelFileError, match="claims 1,000,000 layers"):
        LLAMA.per_layer("layers", 10**6)


@pytest.mark.parametrize(
    ("getter", "key"),
    [
        ("integer", "absent"),
        ("integer", "uneven"),
        ("integer", "causal"),
        ("number", "nan"),
        ("flag", "layers"),
        ("string", "layers"),
        ("strings", "even"),
        ("array", "base"),
    ],
)
def test_errors_name_the_full_key(getter, key):
    with pytest.raises(ModelFileError, match=f"'llama.{key}'"):
        getattr(LLAMA, getter)(key)


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("llama.layers", "5", 5),
        ("llama.layers", np.int16(5), 5),
        ("llama.base", "5e5", 5e5),
        ("llama.base", 2, 2.0),
        ("llama.causal", "False", False),
        ("llama.uneven", "8", 8),
        ("name", "123", "123"),
        ("tokens", '["X"]', ["X"]),
    ],
)
def test_overrides_take_the_existing_type(key, given, expected):
    value = METADATA.overridden({key: given})[key]
    assert value == expected and type(value) is type(expected)
    assert METADATA[key] is not value


@pytest.mark.parametrize(
    ("key", "given"),
    [("llama.layers", "many"), ("llama.layers", 2.5), ("llama.base", None), ("name", 1), ("llama.even", "[[1]]")],
)
def test_overrides_of_the_wrong_type(key, given):
    with pytest.raises(ArgumentError, match=f"override '{key}' must be"):
        METADATA.overridden({key: given})


def test_text_for_a_new_key_suits_any_getter():
    metadata = METADATA.overridden({"new": "1", "list": "[1, 2]", "word": "yarn"})
    assert (metadata.integer("new"), metadata.flag("new"), metadata.string("new")) == (1, True, "1")
    assert (metadata.per_layer("new", 2), metadata.per_layer("list", 2)) == ([1, 1], [1, 2])
    with pytest.raises(ArgumentError, match="'word' must be a finite number, not 'yarn'"):
        metadata.number("word")
    with pytest.raises(ModelFileError):
        Metadata({"stored": "1"}).integer("stored")


def test_unused_overrides_are_known_across_views():
    LLAMA.number("base")
    metadata = METADATA.overridden({"llama.layers": 1, "llama.base": 2, "llama.typo": 3})
    assert dict(metadata.items())["llama.typo"] == 3
    metadata.scoped("llama.").integer("layers")
    assert metadata.unused_overrides() == ["llama.base", "llama.typo"]
