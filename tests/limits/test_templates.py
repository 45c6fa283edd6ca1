"""A template cannot take much time or memory, and the limits change nothing that an ordinary one writes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pyllm.errors import TemplateError
from pyllm.text import Tokenizer, meter, render_chat
from pyllm.text.template import Template, compiling
from tests.support.vocabulary import write_bpe_files

BIG = "{% set big = 'a' * 4000000 %}"
FOREVER = "{% for i in range(100000) %}{% for j in range(100000) %}BODY{% endfor %}{% endfor %}"
COLLIDING = "range(0, 99999 * (2 ** 61 - 1), 2 ** 61 - 1)"


def forever(body=""):
    return FOREVER.replace("BODY", body)


def repeated(start, step, end=""):
    return f"{{% set n = namespace(x={start}) %}}" + forever(f"{{% set n.x = {step} %}}") + end


SLOW = {
    "loops": forever(),
    "loop conditions": "{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
    "branching macros": "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    "recursive loops": "{% for i in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
    "comparisons": "{% set a = [1] * 900000 %}" + "{% if 2 in a %}{% endif %}" * 300,
    "tests": "{% set a = [1] * 900000 %}{{ range(2, 99999) | select('in', a) | list }}",
    "sums of lists": "{{ ([[1] * 9] * 99999) | sum(start=[]) }}",
    "equal hashes": f"{{{{ {COLLIDING} | unique | list }}}}",
    "equal hashes as keys": f"{{{{ {{}}.fromkeys({COLLIDING}) }}}}",
    "equal hashes in a set": f"{{{{ {COLLIDING} - {{}}.keys() }}}}",
    "chains of generators": repeated("[1]", "n.x | select"),
}
LARGE = {
    "*": "{{ 'a' * 10 ** 10 }}",
    "* of a list": "{{ 10 ** 9 * [0] }}",
    "**": "{{ 9 ** (9 ** 9) }}",
    "squares": repeated(3, "n.x * n.x"),
    "+": repeated("'a'", "n.x + n.x"),
    "+ of lists": repeated("[1]", "n.x + n.x"),
    "~": repeated("'a'", "n.x ~ n.x"),
    "a long ~": BIG + "{{ big" + " ~ big" * 999 + " }}",
    "%": "{{ '%9999999999s' % 'a' }}",
    "% with a star": "{{ '%*s' % (9999999999, 'a') }}",
    "% with names": BIG + "{{ ('%(a)s' * 999) % {'a': big} }}",
    "% in a test": "{{ '%9999999999d' is odd }}",
    "the format filter": "{{ '%.2000000000f' | format(1) }}",
    "format": "{{ '{:9999999999}'.format(1) }}",
    "format with a nested width": "{{ '{:{}{}}'.format(1, '99999', 99999) }}",
    "format with many fields": BIG + "{{ ('{a}' * 999).format_map({'a': big}) }}",
    "center": "{{ 'a' | center(10 ** 10) }}",
    "a mapped filter": "{{ ['a'] | map('center', 10 ** 10) | list }}",
    "a method by attr": "{{ ('a' | attr('zfill'))(10 ** 10) }}",
    "a method of markup": "{{ ('a' | safe).ljust(10 ** 10) }}",
    "a method of bytes": "{{ 'a'.encode().rjust(10 ** 10) }}",
    "to_bytes": "{{ (1).to_bytes(10 ** 10, 'big') }}",
    "expandtabs": "{{ ('\t' * 99999).expandtabs(99999) }}",
    "translate": BIG + "{{ big.translate({97: big}) }}",
    "replace": BIG + "{{ big.replace('', big) }}",
    "the replace filter": BIG + "{{ big | replace('a', big) }}",
    "join": BIG + "{{ big.join(range(999) | map('string')) }}",
    "the join filter": BIG + "{{ range(999) | select | join(big) }}",
    "indent": "{{ ('a\n' * 99999) | indent(99999) }}",
    "tojson's indent": "{{ [1] | tojson(indent=10 ** 10) }}",
    "tojson's separators": BIG + "{{ ([1] * 999) | tojson(separators=(big, big)) }}",
    "batch": "{{ [1] | batch(10 ** 10, 0) | list }}",
    "slice": "{{ [1] | slice(10 ** 10) | list }}",
    "round": "{{ 5 | round(-(10 ** 9)) }}",
    "list": "{{ ('語' * 8000000) | list }}",
    "split": "{{ ('語 ' * 4000000).split() }}",
    "spread arguments": "{{ cycler(*('語' * 8000000)) }}",
    "sort keys": BIG + "{{ [[big]] | sort(attribute='0,' * 999 ~ '0') }}",
    "groupby's default": BIG + "{{ range(999) | groupby('a', default=big) }}",
    "paths": "{{ [1] | map(attribute='語.' * 4000000) | list }}",
    "strip": BIG + "{{ big.strip('b' * 4000000 ~ 'a') }}",
    "rfind": BIG + "{{ big.rfind('ab' ~ 'a' * 999999) }}",
    "wordwrap": BIG + "{{ big | wordwrap(1) }}",
    "dates": "{{ strftime_now('%999999999Y' * 700000) }}",
    "output": BIG + forever("{{ big }}"),
    "captured output": BIG + "{% set x %}" + forever("{{ big ~ j }}") + "{% endset %}",
    "slices in frames": BIG + "{% macro f(x) %}{{ f(x[1:]) }}{% endmacro %}{{ f(big) }}",
    "a chain of namespaces": BIG + repeated("none", "namespace(next=n.x, text=big ~ j)"),
    "a namespace in a list": BIG + "{% set n = namespace() %}{% set a = [n] * 999 %}{% set n.x = big %}{{ a }}",
    "shared lists": repeated("[]", "[n.x, n.x]"),
    "shared dicts": repeated("[]", "dict(a=n.x, b=n.x)"),
    "shared arguments": "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
    "nested tuples": repeated("()", "(n.x,)"),
    "a constant in a tag": "{% if false %}{{ 'a' * 10 ** 10 }}{% endif %}{% set x = 'a' | center(10 ** 10) %}",
    "a long source": "a" * (2 << 20),
    "a long number": "{{ 0x" + "f" * 99999 + " }}",
    "a long name": "{% macro " + "f" * 999 + "() %}{% endmacro %}",
    "many names": "".join(f"{{{{ a{index} }}}}" for index in range(2001)),
    "many branches": "{% if a %}{% endif %}" * 4001,
}
OTHERWISE = {
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "broken.*recursion",
    "{% if a %}" * 200 + "{% endif %}" * 200: "broken",
    "{{ ('語' * 99999).encode('punycode') }}": "the encoding 'punycode'",
    "{{ lipsum(10 ** 9) }}": "'lipsum' is undefined",
    "{% autoescape 'a' * 10 ** 10 %}{% endautoescape %}": "autoescape",
    "{{ raise_exception('a' * 999999) }}": "messages: a{1000}$",
}
RENDER = "pyllm.text.meter.SECONDS = seconds; pyllm.text.template.Template(source).render({'messages': []})"


@pytest.mark.parametrize("name", SLOW)
def test_a_template_runs_out_of_time(capped, name):
    with pytest.raises(TemplateError, match=r"limit of 0\.1\d* seconds"):
        capped(RENDER, source=SLOW[name], seconds=0.1)


@pytest.mark.parametrize("name", LARGE)
def test_a_template_is_refused_what_is_too_large(capped, name):
    with pytest.raises(TemplateError, match=r"limit of (?!.* seconds)"):
        capped(RENDER, source=LARGE[name], seconds=60)


@pytest.mark.parametrize("limit", ["TOKENS", "NODES", "SECONDS"])
def test_compiling_has_limits(monkeypatch, limit):
    monkeypatch.setattr(compiling, limit, 0 if limit == "SECONDS" else 100)
    with pytest.raises(TemplateError, match=r"limit of 10+ (tokens|parts)|limit of 0 seconds"):
        Template("{{ a }}" * 200)


@pytest.mark.parametrize("source", OTHERWISE, ids=range(len(OTHERWISE)))
def test_other_refusals(capped, source):
    with pytest.raises(TemplateError, match=OTHERWISE[source]):
        capped(RENDER, source=source, seconds=60)


MESSAGES = [{"role": "user", "content": " a,b <c>\né "}, {"role": "assistant", "content": "B", "calls": [{"n": 1.5}]}]


@pytest.mark.parametrize(
    "source",
    [
        "{{ m[0].content.split(',', 1) }}{{ m[0].content.rsplit() }}{{ '-'.join(m | map(attribute='role')) }}",
        "{{ m | selectattr('role', 'eq', 'user') | list }}{{ m | rejectattr('calls') | first }}"
        "{{ none | select | list }}",
        "{{ m | sort(attribute='role,content') }}{{ m | groupby('role') }}{{ m[1] | dictsort }}"
        "{{ m | reverse | list }}",
        "{{ m | map(attribute='role') | unique | join(', ') }}{{ [1, 2] | sum }}{{ [] | max }}{{ 'abc' | min }}",
        "{{ '%s %5.2f%%' % ('a', 1) }}{{ '%(a)s' | format(a=m) }}{{ '{0[role]:>{1}}{x!r}'.format(m[0], 9, x='é') }}",
        "{{ m[0].content | safe + '<' }}{{ (m[0].content | safe) ~ '<' ~ none ~ missing }}"
        "{{ ('{}' | safe).format('<') }}",
        "{{ m[0].content | indent(2, true) | replace('a', 1) | center(30) | title | trim | wordwrap(3) }}",
        "{{ 7 // 2 }}{{ 7 / 2 }}{{ 2 ** -1 }}{{ 1 ** 999999 }}{{ -7 % 3 }}{{ '=' * 3 }}"
        "{{ 2.567 | round(2) }}{{ m + m }}",
        "{% set n = namespace({'a': 1}, b=[]) %}{% set n.b = n.b + [n.a] %}{{ n }}{{ n.c }}{{ dict([(1, 2)], a=3) }}",
        "{% for k, v in m[1].items() if v %}{{ loop.revindex }}{{ loop.cycle('a', 'b') }}{{ k }}"
        "{% else %}-{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}{{ m[::-1][:1] }}",
        "{% macro f(a=[1]) %}{{ a }}{{ varargs }}{{ kwargs }}{{ caller() }}{% endmacro %}"
        "{% call f(*[1, 2], **{'b': 3}) %}c{% endcall %}",
        "{% filter upper | replace('A', 'b') %}a{{ 1 < 2 < 3 }}{% endfilter %}{% set x | trim %} a {% endset %}{{ x }}",
        "{% autoescape false %}{{ '<' }}{% endautoescape %}{{ 4 is divisibleby 2 }}"
        "{{ 'a' is in 'abc' }}{{ 1 is eq 1 }}",
        "{{ m[1].keys() - ['role', 'calls'] }}{{ 'é'.encode().decode() }}{{ range(5) | batch(2, 0) | list }}",
    ],
)
def test_the_limits_change_no_output(source):
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    assert Template(source).render({"m": MESSAGES}) == plain.from_string(source).render(m=MESSAGES)


def test_building_the_output_by_sums_counts_only_what_is_kept():
    """It allocates over a gigabyte in all."""
    messages = [{"role": "user", "content": f"{index:1000}"} for index in range(1500)]
    source = (
        "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}{% set n.text = n.text + m.content %}"
        "{% set n.seen = n.seen + [m] %}{% endfor %}{{ n.text }}{{ n.seen | tojson(indent=1) }}"
    )
    expected = "".join(message["content"] for message in messages) + json.dumps(messages, indent=1)
    assert Template(source).render({"messages": messages}) == expected


def test_the_limits_grow_with_the_input():
    content = "a " * meter.VALUE_LENGTH
    source = "{{ messages[0].content.replace('a', 'bb') | trim }}"
    assert Template(source).render({"messages": [{"content": content}]}) == content.replace("a", "bb").strip()


def test_threads_have_limits_of_their_own(monkeypatch):
    monkeypatch.setattr(meter, "SECONDS", 0.1)
    template = Template("{% if endless %}" + forever() + "{% endif %}{{ ('a' * 4000000 ~ number)[-2:] }}")
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(template.render, {"endless": number < 3, "number": number}) for number in range(40)]
    assert all("seconds" in str(run.exception()) for run in runs[:3])
    assert [run.result() for run in runs[3:]] == [f"a{number}"[-2:] for number in range(3, 40)]


def test_a_template_past_a_limit_is_not_tried_again(tmp_path, monkeypatch):
    runs, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *arguments: runs.append(1) or render(*arguments))
    tokenizer = Tokenizer.load(write_bpe_files(tmp_path, chat_template="{{ messages * 10 ** 10 }}"))
    with pytest.raises(TemplateError, match=r"limit of .*chat_template="):
        render_chat(tokenizer, [{"role": "assistant", "tool_calls": [{"name": "f"}]}])
    assert len(runs) == 1
