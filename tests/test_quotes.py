import pytest
from hypothesis import given
from hypothesis import strategies as st

from modeling_hhrrs.quotes import find_quotes


def list_texts(text, **arguments):
    return [quote.text for quote in find_quotes(text, **arguments)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Not my favourite mug. it leaks!!!", ["Not my favourite mug", "It leaks!"]),
        ("Great, if you like broken things.", ["Great, if you like broken things"]),
        ("It is great... NOT", ["It is great... NOT"]),
        ("Good value? Hardly.", ["Hardly"]),
        ("Best stay in St. Louis at $99.50 a night.", ["Best stay in St. Louis at $99.50 a night"]),
        ("Too oily.And it smells", ["Too oily", "And it smells"]),
        ("- warm. -10 degrees was fine", ["Warm", "-10 degrees was fine"]),
        ("iPad fits well.", ["iPad fits well"]),
        ("Pros: Quiet room Cons: No lift", ["Quiet room", "No lift"]),
        ('The ad says "Never leaks. Lasts for years" but no.', []),
        ("房间不干净。服务很好！", ["房间不干净", "服务很好！"]),
        ("Não gostei. É muito fraco", ["Não gostei", "É muito fraco"]),
        (":) !!!", []),
    ],
)
def test_a_short_sentence_is_not_split(text, expected):
    assert list_texts(text) == expected


def test_a_long_sentence_also_offers_its_clauses():
    first, second = "The hotel is not close to the beach", "but the rooms are very clean"
    assert find_quotes(f"{first}, {second}.") == [
        (f"{first}, {second}", True, True),
        (first, True, False),
        (second.capitalize(), False, True),
    ]


def test_the_last_sentence_of_a_truncated_review_is_no_quote():
    assert list_texts("It broke. I would buy it again if", is_truncated=True) == ["It broke"]


@given(st.text('ab A.,!?;:-()"…。', max_size=80))
def test_each_quote_is_in_the_review(text):
    assert all(quote.lower() in text.lower() for quote in list_texts(text))
