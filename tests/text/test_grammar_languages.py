"""Regexes against `re`, and GBNF against an enumeration of its language."""

import itertools
import random
import re

import pytest

from pyllm.errors import GrammarError
from pyllm.text import Tokenizer
from pyllm.text.grammar import Constraint, json_expression
from tests.support.vocabulary import bpe_metadata, write_vocabulary_gguf
from tests.support.walks import accepts, walk

LETTERS, LONGEST = "abéè", 4
TEXTS = ["".join(letters) for length in range(LONGEST + 1) for letters in itertools.product(LETTERS, repeat=length)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tokenizer.load(write_vocabulary_gguf(tmp_path_factory.mktemp("tiny") / "bpe.gguf", bpe_metadata()))


def joined(first, second):
    return {one + other for one in first for other in second if len(one + other) <= LONGEST}


def random_rule(generator, depth):
    """GBNF, and a function from the short texts of each rule to its own."""
    kind = generator.choice(["text", "class", "rule"] + ["series", "series", "choice", "repeat"] * 2 * bool(depth))
    if kind == "text":
        word = "".join(generator.choices(LETTERS, k=generator.randint(0, 3)))
        return f'"{word}"', lambda _: {word}
    if kind == "class":
        source, letters = generator.choice([("[a-b]", "ab"), ("[^a]", "béè"), (".", LETTERS), (r"[\xe9a]", "aé")])
        return source, lambda _: set(letters)
    if kind == "rule":
        name = generator.choice(["root", "x", "y"])
        return name, lambda texts: texts[name]
    (one, first), (other, second) = random_rule(generator, depth - 1), random_rule(generator, depth - 1)
    if kind == "series":
        return f"{one} {other}", lambda texts: joined(first(texts), second(texts))
    if kind == "choice":
        return f"({one} | {other})", lambda texts: first(texts) | second(texts)
    sign, least, most = generator.choice([("*", 0, 4), ("+", 1, 4), ("?", 0, 1), ("{2}", 2, 2), ("{1,2}", 1, 2)])

    def repeated(texts):
        return set().union(*list(itertools.accumulate([first(texts)] * most, joined, initial={""}))[least:])

    return f"({one}){sign}", repeated


def test_random_gbnf_has_its_language(tiny):
    generator, compared = random.Random(0), 0
    for _ in range(150):
        rules = {name: random_rule(generator, 3) for name in ("root", "x", "y")}
        source = "\n".join(f"{name} ::= {body}" for name, (body, _) in rules.items())
        texts = {name: set() for name in rules}
        while texts != (grown := {name: language(texts) for name, (_, language) in rules.items()}):
            texts = grown
        if texts["root"]:
            constraint = Constraint.of(grammar=source)
            assert {text for text in TEXTS if accepts(constraint, tiny, text)} == texts["root"], source
            compared += 1
    assert compared > 80


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('w ::= [a-z]+\nroot ::= w "a" | "(" root ")"', ["bba", "((aa))"], ["a", "bb", "(bba"]),
        ('root ::= "a" rest | "abc"\nrest ::= "bd" | "(" rest ")"', ["abd", "abc", "a(bd)"], ["ab"]),
        (r'root ::= "\x41\u00e9\U0001F600\t\r\n\\\"\[\]\-"', ['Aé😀\t\r\n\\"[]-'], ["A"]),
        (r"root ::= [-a\]^&&~/] [x-] [^\x00-y]", ["-xz", "]-é", "^x{", "&xz", "/xz"], ["bxz", "-xy"]),
        ("root ::= . .", ["\né", "😀\0"], ["é", "abc"]),
        ('root ::= "ab"{ 2 , 3 } "c"{2,} "d"{0} "e"+?', ["ababcc", "abababcccee"], ["abcc", "ababc", "ababccd"]),
        ('# one\nroot ::=\n  "#" ( # two\n "a"\n | "b"\n ) | # three\n "c" |\n\n"d"', ["#a", "#b", "c", "d"], [""]),
        ('root ::= | "a" | ""', ["", "a"], ["aa"]),
        ('root ::= "a"\nroot ::= start A-1\nstart ::= "s"\nA-1 ::= "1"', ["s1"], ["a"]),
        ('root ::= "a" stuck | "b"\nstuck ::= "c" stuck', ["b"], ["a", "ac"]),
        ('root ::= "(" root ")" | ws\nws ::= (" " ws)?', ["(" + " " * 5000 + ")"], ["( "]),
        ("root ::= " + '("a" ' * 45 + "root" + ")?" * 45 + '"b"', ["aab"], ["aa"]),
        ('\ufeff# saved on Windows\r\nroot ::= a |\r\n  "c"\r\n\r\na ::= "a"\r\n', ["a", "c"], ["a\r"]),
        ('\ufeff// saved on Windows\r\nstart: A\r\n  | "c"\r\n\r\nA: /a+/\r\n', ["aa", "c"], ["a\r"]),
        ('# root ::= "a"\nstart: "::=" /<b>/ // stop= <c>', ["::=<b>"], ["a"]),
        ('start: NUMBER ("+" NUMBER)*\n%import common.NUMBER\n%ignore " "', ["1 + 2.5"], ["1 +"]),
    ],
    ids=range(16),
)
def test_texts(tiny, grammar, good, bad):
    constraint = Constraint.of(grammar=grammar)
    assert [text for text in good + bad if accepts(constraint, tiny, text)] == good


def test_a_long_chain_of_rules_does_not_overflow_the_stack(tiny):
    chain = "".join(f'r{number}: "a" r{number + 1} | "b"\n' for number in range(10_000))
    assert accepts(Constraint.of(grammar=f'start: r0\n{chain}r10000: "c"'), tiny, "aab")


REGEXES = [
    *(r"a*b?", r"(a|ab)(é|bé)", r"[^a]{2,3}", r"[a-é]{1,5}?b", r"^a$|^b{,2}\Z", r"(?i)AÉ?", r"(?P<x>a|)(?:b){2}", ""),
    *(r"\xe9\u00e8|\N{LATIN SMALL LETTER A}", r"(?x) a + # many", r"[]a]|.{3}", r"a{|(?i:B)b", r"[\s\S]\D", r"\W|a"),
]


@pytest.mark.parametrize("regex", REGEXES)
def test_regexes_match_as_in_python(tiny, regex):
    constraint = Constraint.of(regex=regex)
    assert [text for text in TEXTS if accepts(constraint, tiny, text)] == [t for t in TEXTS if re.fullmatch(regex, t)]


@pytest.mark.parametrize("regex", [*REGEXES, r"\d{3}/\w+\s\S\W[^\w\d]", r'(?s)"\\.', "(?i)[^k-s]{9}", r"[+\-.\]]\n\0"])
def test_regex_walks_match(tiny, regex):
    constraint, generator = Constraint.of(regex=regex), random.Random(0)
    for _ in range(20):
        assert re.fullmatch(regex, walk(constraint, tiny, generator))


def test_categories_and_compiled_patterns(tiny):
    constraint = Constraint.of(regex=r"\p{Lu}\pL\P{L}")
    assert [accepts(constraint, tiny, text) for text in ("É東1", "é東1", "É東a")] == [True, False, False]
    assert accepts(Constraint.of(regex=re.compile("a.", re.I | re.S)), tiny, "A\n")


def test_choices_are_taken_literally(tiny):
    choices = ["a", "ab", "", ".*", 'say "\\x41"\n', "\x7f\0", "<|im_end|>", " 東京"]
    constraint, generator = Constraint.of(choices=choices), random.Random(0)
    assert {walk(constraint, tiny, generator) for _ in range(200)} == set(choices)


def test_embedded_constraints_keep_to_themselves(tiny):
    parts = {
        "one": Constraint.of(grammar='start: A A\nA: "a"\n%ignore "_" // to the end'),
        "two": Constraint.of(grammar='root ::= "(" root ")" | [0-9]'),
        "three": Constraint.of(json_schema={"items": {"type": "integer", "multipleOf": 3}}, json_whitespace=0),
        "four": Constraint.of(regex="x+"),
    }
    source = f'start: A one A two three four {json_expression({"type": "null"}, where="here")}\nA: "|"\n'
    constraint = Constraint.from_lark(source + "".join(part.embedded(name) for name, part in parts.items()))
    texts = ["|a_a|(1)[3,9]xxnull", "|aa|(_1)[3]xnull", "_|aa|1[3]xnull", "|aa|1[ 3]xnull", "|aa|1[4]xnull"]
    assert [text for text in texts if accepts(constraint, tiny, text)] == texts[:1]


@pytest.mark.parametrize(
    ("option", "source", "message"),
    [
        ("grammar", 'root ::= "a"\r\nb ::= "é" c', ", line 2, column 11: the rule 'c' is not defined"),
        ("grammar", 'start ::= "a"', ", line 1, column 1: there is no rule named 'root'"),
        ("grammar", r'root ::= "\d"', r", line 1, column 11: bad escape \d"),
        ("grammar", 'root ::= "a\n', ', line 1, column 10: this " is never closed'),
        ("grammar", 'root ::= ("a"', ", line 1, column 14: expected )"),
        ("grammar", 'root ::= "a"\n | "b"', ", line 2, column 2: expected a rule's name"),
        ("grammar", 'my_rule ::= "a"', ", line 1, column 3: expected ::="),
        ("grammar", 'root ::= "a"{3,2}', ", line 1, column 13: {3,2} has its counts"),
        ("grammar", "root ::= *", ", line 1, column 10: there is nothing to repeat"),
        ("grammar", "root ::= <[3-1]>", ", line 1, column 10: this range"),
        ("grammar", 'root ::= "a" root', ": no text can finish"),
        ("grammar", 'start: a\na: "x" b', ', line 2, column 4: unknown name: "b"'),
        ("grammar", "start: /a(?=b)/", ", line 1, column 8: invalid regex"),
        ("grammar", 'start[stop="x"]: /.*/', ", line 1, column 7: stop="),
        ("grammar", "start[temperature=2]: /.*/", ", line 1, column 7: temperature="),
        ("grammar", '{"type": "object"}', ": this is JSON"),
        ("grammar", "", ": Empty grammar"),
        ("regex", "ab(c", ", position 2: this ( is never closed"),
        ("regex", "a)", ", position 1: this ) closes no group"),
        ("regex", "é[z-a]", ", position 2: this range runs backwards"),
        ("regex", r"(a)\1", ", position 3: a backreference"),
        ("regex", r"a(?<!b)", ", position 1: look-around"),
        ("regex", r"a\b", ", position 1: a word boundary"),
        ("regex", "a^b", ", position 1: an anchor"),
        ("regex", "a**", ", position 2: there is nothing to repeat"),
        ("regex", "a++", ", position 2: a possessive"),
        ("regex", r"a\q", r", position 1: bad escape \q"),
        ("regex", "a{99999999999}", ", position 1: a count"),
        ("regex", "(a{9999}){9999}", ", position 9: this asks for more"),
        ("grammar", 'root ::= "a"{9999}{9999}', ", line 1, column 19: this asks for more"),
        ("regex", "(" * 1000, ", position 50: groups are nested"),
        ("regex", r"[^\s\S]", ": no text can match"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_their_place(option, source, message):
    with pytest.raises(GrammarError, match="^" + re.escape(option + message)):
        Constraint.of(**{option: source})
