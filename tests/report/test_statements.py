import pytest
from hypothesis import given
from hypothesis import strategies as st

from modeling_hhrrs.report.statements import split_statements


def list_quotable(text):
    return [statement.text for statement in split_statements(text) if statement.is_quotable]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Love the colour, but the zip broke. Would I buy it again?", ["Love the colour", "the zip broke"]),
        ("It is warm. However, it leaks!!!", ["It is warm", "it leaks!"]),
        ("Works well, but only if you hold the cable.", ["Works well, but only if you hold the cable"]),
        ("I have had nothing but trouble.", ["I have had nothing but trouble"]),
        ("It is anything but soft.", ["It is anything but soft"]),
        ("Not soft, warm or comfortable.", ["Not soft, warm or comfortable"]),
        ("Pros: very light Cons: the lid leaks", ["very light", "the lid leaks"]),
    ],
)
def test_a_quotable_statement_keeps_its_negation_and_its_qualifier(text, expected):
    assert list_quotable(text) == expected


def test_the_clauses_of_a_long_sentence_are_not_quotable():
    text = "If you enjoy being woken up each night by a noise like a tractor in your bedroom, this is a great fan"
    assert [statement.text for statement in split_statements(text)][-1] == "this is a great fan"
    assert list_quotable(text) == []


@given(st.lists(st.sampled_from(["good", "not", " ", " but ", ", ", ". ", "!", "?", "(", ")", "- ", "好", "..."])))
def test_every_statement_is_verbatim(parts):
    text = "".join(parts)
    assert all(statement.text in text for statement in split_statements(text))
