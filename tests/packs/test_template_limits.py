"""A template that builds huge strings is refused before it has built them."""

import tracemalloc

import pytest

from pymlxc.packs.jinja_sandbox import render

GROWING = "{% set n = namespace(s=START) %}{% for i in range(60) %}STEP{% endfor %}{{ n.s }}"
BIG = "{% set big = 'x' * 100000 %}"


def growing(step, start="'ab'"):
    return GROWING.replace("START", start).replace("STEP", "{% set n.s = " + step + " %}")


@pytest.mark.parametrize(
    "source",
    [
        growing("n.s + n.s"),
        growing("n.s ~ n.s"),
        growing("[n.s, n.s] | join"),
        growing("'%s%s' % (n.s, n.s)"),
        growing("'{0}{0}'.format(n.s)"),
        growing("n.s.replace('a', 'aa')"),
        growing("n.s | tojson", "'\"'"),
        growing("[n.s, n.s]"),
        growing("dict(a=n.s, b=n.s)"),
        growing("n.s + n.s", "[1]"),
        growing("n.s * n.s", "3"),
        GROWING.replace("START", "'a'").replace(
            "STEP", "{% set both %}{{ n.s }}{{ n.s }}{% endset %}{% set n.s = both %}"
        ),
        "{{ 'a' | center(10 ** 10) }}",
        "{{ 'a'.ljust(10 ** 10) }}",
        "{{ 'a\nb' | indent(10 ** 10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '%*s' | format(10 ** 10, 'a') }}",
        "{{ '{:>9999999999}'.format('a') }}",
        "{{ '{:{w}}'.format('a', w=10 ** 10) }}",
        "{{ [1] | tojson(indent=10 ** 10) }}",
        BIG + "{{ big | replace('x', big) }}",
        BIG + "{{ big.replace('', big) }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ range(999) | map('string') | join(big) }}",
        BIG + "{{ [big] * 99999 }}",
        BIG + growing("n.s + n.s", "[big]").replace("60", "12").replace("s }}", "s | string }}"),
        BIG + "{% for i in range(99999) %}{{ big }}{% endfor %}",
        "{% for i in range(99999) %}" + "x" * 5000 + "{% endfor %}",
    ],
    ids=lambda source: source[-70:],
)
def test_a_growing_string_is_stopped(source, monkeypatch):
    monkeypatch.setattr("pymlxc.packs.template_budget.MAX_CHARACTERS", 1 << 20)
    monkeypatch.setattr("pymlxc.packs.template_budget.MAX_STEPS", 20_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"too large|steps"):
            render(source, {})
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_list_of_the_longest_chat_can_be_built_a_message_at_a_time():
    source = (
        growing("n.s + [i]", "[]").replace("range(60)", "chat").replace("s }}", "s | length }}")
    )
    assert render(source, {"chat": [{"role": "user", "content": "a" * 1000}] * 1000}) == "1000"


def test_the_limit_grows_with_what_the_template_is_given(monkeypatch):
    monkeypatch.setattr("pymlxc.packs.template_budget.MAX_CHARACTERS", 1000)
    text = "line\n" * 10_000
    source = "{{ ('<' + text | trim + '>').replace('\n', ' ') | tojson(indent=2) }}"
    assert render(source, {"text": text}) == '"<' + text.strip().replace("\n", " ") + '>"'
