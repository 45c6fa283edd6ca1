"""JSON schemas: what finishes is valid by `jsonschema`, and what cannot be enforced is refused at its place."""

import datetime
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from pyllm.errors import ArgumentError, GrammarError
from pyllm.text import Tokenizer
from pyllm.text.grammar import Constraint, json_expression
from tests.support.schemas import BOOLEAN, NULL, SCHEMAS, array, integer, record, text
from tests.support.vocabulary import bpe_metadata, write_vocabulary_gguf
from tests.support.walks import accepts, walk

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tokenizer.load(write_vocabulary_gguf(tmp_path_factory.mktemp("tiny") / "bpe.gguf", bpe_metadata()))


@pytest.fixture(scope="module", params=["gpt-2", "llama-spm"])
def published(request, test_data):
    return Tokenizer.load(test_data / "vocab" / f"ggml-vocab-{request.param}.gguf")


def validator(schema):
    return jsonschema.validators.validator_for(schema)(schema, format_checker=jsonschema.FormatChecker())


def check_walks(schema, tokenizer, count, *, bounded=False):
    constraint, generator = Constraint.of(json_schema=schema, json_whitespace=2), random.Random(0)
    texts = [walk(constraint, tokenizer, generator) for _ in range(count)]
    assert all(texts) if bounded else any(texts)
    for output in filter(None, texts):
        validator(schema).validate(json.loads(output))


@pytest.mark.parametrize("case", SCHEMAS, ids=lambda case: case.name)
def test_walks_are_valid(case, tiny):
    check_walks(case.schema, tiny, 10, bounded=case.bounded)


def test_walks_are_valid_in_published_vocabularies(published):
    for case in SCHEMAS:
        check_walks(case.schema, published, 2, bounded=case.bounded)


def random_schema(generator, depth):
    def inner():
        return random_schema(generator, depth - 1) if depth else generator.choice([True, BOOLEAN, NULL, False])

    def some(values):
        return generator.sample(values, generator.randint(1, 3))

    makers = {
        "type": lambda: some(["object", "array", "string", "integer", "number", "boolean", "null"]),
        "enum": lambda: some([0, 1, 1.0, 2.5, -3, "a", "ab", "é\n", True, None, [], [1], {"a": 1}]),
        "properties": lambda: {name: inner() for name in some(["a", "b", "ab"])},
        "patternProperties": lambda: {pattern: inner() for pattern in some(["^a", "b$", r"\d"])},
        "propertyNames": lambda: generator.choice([{"maxLength": 1}, {"enum": ["a", "c"]}, {"pattern": "b"}]),
        "required": lambda: some(["a", "b", "c"]),
        "pattern": lambda: generator.choice(["a", r"^\W+$", r"^[^\s\d]b?$", "^$|é"]),
        "multipleOf": lambda: generator.choice([0.5, 2, 3]),
        **dict.fromkeys(["items", "additionalProperties"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()]),
    }
    for side in ("min", "max"):
        makers |= {side + of: lambda: generator.randint(0, 3) for of in ("Length", "Items", "Properties")}
    for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[bound] = lambda: generator.choice([0, 1, -3, 2.5, 0.1])
    return {keyword: makers[keyword]() for keyword in generator.sample(list(makers), generator.randint(1, 4))}


def test_random_schemas_are_enforced_or_refused(tiny):
    generator, finished = random.Random(1), 0
    for _ in range(300):
        schema = random_schema(generator, 2)
        try:
            constraint = Constraint.of(json_schema=schema, json_whitespace=0)
        except GrammarError as error:
            assert re.search("no finite value|oneOf cannot|minProperties cannot|multipleOf can only", str(error))
            continue
        for output in filter(None, (walk(constraint, tiny, generator, 100) for _ in range(3))):
            assert validator(schema).is_valid(json.loads(output)), (schema, output)
            finished += 1
    assert finished > 500


def test_numbers_are_allowed_exactly_within_their_bounds(tiny):
    generator = random.Random(2)
    bounds = [0, 1, -1, 0.5, 0.55, -0.05, 9, 10, 99.9, 100, 1234.5678, -1234, 0.001]
    numbers = {
        f"{bound + offset:.{places}f}" for bound in bounds for offset in (0, 1e-4, -0.05, 1) for places in (0, 1, 4)
    }
    for _ in range(60):
        low, high = sorted(generator.sample(bounds, 2))
        schema = {"type": generator.choice(["number", "number", "integer"])}
        schema[generator.choice(["minimum", "exclusiveMinimum", "x-none"])] = low - (schema["type"] == "integer")
        schema[generator.choice(["maximum", "exclusiveMaximum", "x-none"])] = high + (schema["type"] == "integer")
        constraint, check = Constraint.of(json_schema=schema), validator(schema)
        for number in numbers - {"-0", "-0.0", "-0.0000"}:
            expected = check.is_valid(json.loads(number)) and not (schema["type"] == "integer" and "." in number)
            assert accepts(constraint, tiny, number) == expected, (schema, number)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number"}, ["-6.02e23", "0.1", "1E-7"], ["1e999", "1" * 30, "0." + "1" * 30, "01", "1."]),
        ({"type": "integer"}, [str(2**63 - 1)], [str(2**63), "1.0"]),
        ({"type": "integer", "minimum": 10**30}, [str(10**30)], [str(10**30 - 1)]),
        ({"type": "integer", "format": "int8"}, ["127", "-128"], ["128"]),
        ({"exclusiveMaximum": 1}, ["0.999"], ["1", "0.99999999999999999"]),
        ({"exclusiveMinimum": 0, "maximum": 1e-30}, ["0." + "0" * 30 + "5"], ["0", "0.0"]),
        ({"maxLength": 2, "minLength": 2}, ['"é😀"', r'"\n\""', r'"\u0001a"'], ['"é"', r'"\n"', '"abc"', '"\n\n"']),
        ({"pattern": "b+"}, ['"abbc"', r'"\nb"'], ['"a"', r'"\b"']),
        ({"pattern": r"^\W\D$"}, ['"--"'], ['"é-"', '"-٣"']),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"']),
        (
            {"properties": {"a": {"type": "integer"}}, "additionalProperties": True},
            ['{"a":1,"b":"x"}', '{"b":[]}', "{}"],
            ['{"a":1,"a":"x"}', r'{"a":1,"\u0061":"x"}'],
        ),
        ({"properties": {"a": True}}, ['{"a":[{"b":null}]}', "{}"], ['{"b":1}', "1"]),
        ({"properties": {}}, ["{}"], ['{"b":1}']),
        ({"propertyNames": {"enum": ["x", "y"]}}, ['{"y":1,"x":2}'], ['{"z":1}']),
        ({"items": {"$ref": "#n"}, "$defs": {"n": {"$anchor": "n", "type": "null"}}}, ["[null]"], ["[1]"]),
        ({"$ref": "#/$defs/a~1b%20c", "maximum": 3, "$defs": {"a/b c": integer(1, 9)}}, ["3"], ["4"]),
        ({"$id": "https://example.com/a", "$ref": "b", "$defs": {"b": {"$id": "b", "const": 1}}}, ["1"], ["2"]),
        (record(**{"not": NULL, "$ref": NULL}), ['{"not":null,"$ref":null}'], ["{}"]),
        ({"enum": [1, True, "1"], "type": "integer"}, ["1"], ["true", '"1"']),
        ('\ufeff{"type":\r\n"null"}', ["null"], ["0"]),
        ({"anyOf": [{"not": {}}, NULL]}, ["null"], ["1"]),
        ({"name": "n", "strict": True, "schema": NULL}, ["null"], ["1"]),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": NULL}}, ["null"], ["1"]),
        ({"type": "integer", "ge": 1, "lt": 3}, ["1", "2"], ["0", "3"]),
        ({"type": "integer", "gt": 1, "le": 3}, ["2", "3"], ["1", "4"]),
        ({"type": "integer", "format": "uint", "markdownDescription": "A *count*"}, ["0"], ["-1"]),
        ({"format": "cuid", "pattern": "^c[a-z]$"}, ['"ca"'], ['"a"']),
        ({"format": "base64"}, ['"aGk="', '"aA=="', '""'], ['"aGk"', '"aB=="']),
        ({"patternProperties": {"^a": NULL}}, ['{"ab":null}'], ['{"b":null}']),
        ({"patternProperties": {"^a": NULL}, "additionalProperties": True}, ['{"ab":null,"b":1}'], ['{"a":1}']),
        (
            array({"enum": ["a", 1, 1.0, 10, True]}, 2, 3) | {"uniqueItems": True},
            ['[10,"a",1]', "[true,1]"],
            ["[1]", "[1,10,1]", "[1,1.0]", '["a",1,10,true]'],
        ),
        ({"items": {"enum": [*range(10)]}, "uniqueItems": True}, ["[]", "[9,8,7,6,5,4,3,2,1,0]"], ["[9,0,9]"]),
        (True, ['{"a": [1, "b"]}', "2"], ["", " 2", "2 "]),
    ],
)
def test_texts(tiny, schema, good, bad):
    constraint = Constraint.of(json_schema=schema)
    assert [output for output in good + bad if accepts(constraint, tiny, output)] == good


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",  # Pydantic's for a Decimal.
        r"^(?!\.)(?!.*\.\.)[a1.]*$",
        r"^(?=.*a)(?=.*\d)(?!a|\n).{2,3}",
        r"^(?!.*\n)",
    ],
)
def test_a_pattern_may_look_ahead_from_its_start(tiny, pattern):
    constraint = Constraint.of(json_schema={"pattern": pattern})
    for string in ("".join(letters) for count in range(4) for letters in itertools.product("a1.-\n", repeat=count)):
        # Only Python's $ matches before a last line feed.
        expected = all(re.search(reading, string) for reading in (pattern, pattern.replace("$", r"\Z")))
        assert accepts(constraint, tiny, json.dumps(string)) == expected, string


def test_a_format_with_a_pattern_that_looks_ahead(tiny):
    pattern = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    check_walks({"type": "string", "format": "email", "pattern": pattern}, tiny, 5, bounded=True)


def test_whitespace_is_bounded(tiny):
    value = {"a": [{"b": [1, {}]}]}
    assert accepts(Constraint.of(json_schema={}), tiny, json.dumps(value, indent=4))
    assert not accepts(Constraint.of(json_schema={}), tiny, "[" + " " * 21 + "]")
    one, none = (Constraint.of(json_schema={}, json_whitespace=most) for most in (1, 0))
    spaced, compact = json.dumps(value), json.dumps(value, separators=(",", ":"))
    assert [accepts(one, tiny, output) for output in (spaced, compact, "[  ]")] == [True, True, False]
    assert [accepts(none, tiny, output) for output in (spaced, compact)] == [False, True]


def test_large_schemas(tiny):
    names = [f"p{number}" for number in range(3000)]
    constraint = Constraint.of(json_schema=record(names, **dict.fromkeys(names, NULL)))
    assert accepts(constraint, tiny, '{"p7":null,"p2999":null}')
    assert accepts(Constraint.of(json_schema=array({"enum": names}, 0, 10**9)), tiny, '["p12","p1"]')


class Colour(enum.StrEnum):
    RED = "röd"
    BLUE = "blå"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friend: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0, lt=90, description="In kilograms")


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    rooms: dict[Colour, tuple[bool, int]]
    built: datetime.date
    visited: datetime.datetime
    opens: datetime.time
    lease: datetime.timedelta
    key: pydantic.UUID4
    other_key: uuid.UUID = pydantic.Field(alias="otherKey")
    router: ipaddress.IPv6Address
    site: pydantic.AnyUrl
    colours: set[Colour]
    floors: Annotated[int, pydantic.BeforeValidator(int), pydantic.Field(gt=0, le=9)]


def test_pydantic_classes_give_instances(tiny):
    constraint, generator = Constraint.of(json_schema=Home, json_whitespace=0), random.Random(3)
    assert repr(constraint) == "Constraint(json_schema=Home)"
    for _ in range(8):
        assert isinstance(constraint.parse(walk(constraint, tiny, generator, 1500)), Home)


def test_a_pydantic_validator_may_still_object():
    class Even(pydantic.BaseModel):
        number: Annotated[int, pydantic.AfterValidator(lambda number: int("x") if number % 2 else number)]

    constraint = Constraint.of(json_schema=Even)
    assert constraint.parse('{"number": 2}') == Even(number=2)
    with pytest.raises(GrammarError, match=r"could not be parsed(.|\n)*number"):
        constraint.parse('{"number": 3}')


def test_parse():
    assert Constraint.of(json_schema={}).parse('{"é": [1]}') == {"é": [1]}
    assert Constraint.of(regex="1").parse("1") is None
    with pytest.raises(GrammarError):
        Constraint.of(json_schema={}).parse('{"cut')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a=array(NULL, 0, 3) | {"uniqueItems": True}), " at /properties/a/uniqueItems: uniqueItems cannot"),
        ({"anyOf": [NULL, {"not": NULL}]}, " at /anyOf/1/not: not cannot"),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"if": {}}}}, " at /$defs/a~1b/if: if cannot"),
        ({"x-guidance": {"lenient": True}}, " at /x-guidance: "),
        ({"maxlength": 3}, " at /maxlength: 'maxlength' is not a keyword of JSON Schema; did you mean maxLength?"),
        ({"items": {"format": "phone"}}, " at /items/format: the format 'phone'"),
        ({"pattern": "^(?!a)b|c"}, " at /pattern, position 1: look-around"),
        ({"pattern": "^(?!(?=a))b"}, " at /pattern, position 4: look-around"),
        ({"format": "regex", "pattern": "a"}, " at /format: the format 'regex'"),
        ({"items": {"enum": [*range(11)]}, "uniqueItems": True}, " at /uniqueItems: uniqueItems cannot"),
        ({"type": "object", "schema": {}}, " at /schema: 'schema' is not a keyword"),
        ({"pattern": "a(?=b)"}, " at /pattern, position 1: look-around"),
        ({"oneOf": [integer(0, 5), integer(5, 9)]}, " at /oneOf/0: oneOf cannot be enforced"),
        (
            DRAFT_7
            | {"oneOf": [{"$ref": "#/$defs/n", "maximum": 0}, {"$ref": "#/$defs/n", "minimum": 1}], "$defs": {"n": {}}},
            " at /oneOf/0: oneOf cannot be enforced",
        ),
        ({"multipleOf": 1_000_003}, ": this multipleOf can only be enforced between"),
        ({"minProperties": 2}, ": minProperties cannot"),
        (record(price={"multipleOf": 0.01}), " at /properties/price: multipleOf 0.01 cannot"),
        (record(a=record(b=text(2, 3))), " at /properties/a/properties/b: no finite value"),
        (record(a=text(2) | {"pattern": "abc"}), " at /properties/a: no finite value"),
        (record(next={"$ref": "#"}), " at /properties/next: no finite value"),
        (False, ": no finite value"),
        ({"$ref": "#"}, ": this refers to itself"),
        ({"$ref": "#/$defs/gone"}, " at /$ref: '#/$defs/gone' points to nothing"),
        ({"$ref": "other.json"}, " at /$ref: 'other.json' is in another document"),
        ({"type": "str"}, " at /type: this must be among"),
        ({"required": "a"}, " at /required: this must be a list"),
        ({"properties": {"a": "string"}}, " at /properties/a: this must be a schema"),
        ({"properties": {1: {}}}, " at /properties: 1 must be a string"),
        ({"minimum": float("nan")}, " at /minimum: this must be a finite number"),
        ({"minItems": -1}, " at /minItems: this must be an integer"),
        ({"enum": []}, " at /enum: this must be a list with entries"),
        ({"enum": [1, {2}]}, " at /enum/1: this must be a JSON value"),
        ({"const": "\ud800"}, " at /const: "),
        (DRAFT_7 | {"prefixItems": []}, " at /prefixItems: the draft"),
        ({"$schema": "mine"}, " at /$schema: "),
        ('{"type": }', " is not valid JSON: Expecting value: line 1 column 10"),
        ("[" * 100_000, " is nested too deeply"),
        (int, " must be a dict"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals_name_their_place(schema, message):
    with pytest.raises(GrammarError, match="^json_schema" + re.escape(message)):
        Constraint.of(json_schema=schema)
    with pytest.raises(GrammarError, match=r"^tools\[0\]\.parameters" + re.escape(message)):
        json_expression(schema, where="tools[0].parameters")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {}, "regex": "a"}, "json_schema and regex cannot be combined"),
        ({"json_whitespace": 0}, "no effect without json_schema"),
        ({"json_schema": {}, "json_whitespace": -1}, "json_whitespace must be an integer"),
        ({"choices": "ab"}, "choices must be a list"),
        ({"choices": []}, "choices is empty"),
        ({"choices": ["a", 1]}, r"choices\[1\] must be a string"),
        ({"regex": b"a"}, "regex must be a string"),
    ],
)
def test_bad_options(options, message):
    assert Constraint.of() is None
    with pytest.raises(ArgumentError, match=message):
        Constraint.of(**options)
