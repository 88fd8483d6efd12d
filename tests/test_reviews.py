from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modeling_hhrrs.review_cleaning import clean_id, clean_rating, clean_review, clean_text, clean_time
from modeling_hhrrs.reviews import UserInputError, compute_digest


@pytest.mark.parametrize(
    "value",
    [
        4,
        4.0,
        "4,0",
        "4.00E+00",
        "4 stars",
        "4/5",
        "4.0 out of 5 stars",
        "Rated 4 out of 5",
        "4,0 von 5 Sternen",
        "★★★★☆",
        "FOUR",
    ],
)
def test_rating_formats(value):
    assert clean_rating(value, 5) == 4


@pytest.mark.parametrize("value", [None, 0, "", "N/A", "Unknown", "0/5", float("nan")])
def test_placeholders_are_unrated(value):
    assert clean_rating(value, 5) is None


@pytest.mark.parametrize("value", [4.5, 6, "6/5", "4/10", "4/5/2024", "good", True])
def test_an_invalid_rating_is_refused(value):
    with pytest.raises(UserInputError, match="rating"):
        clean_rating(value, 5)


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        *((title, None) for title in ["5 stars", "1-Star", "5.0 out of 5 stars", "N/A", ".", "Untitled"]),
        *((title, title) for title in ["5 stars for the price", "10/10", "-", "👏"]),
        ("5.0 out of 5 stars\nSturdy", "Sturdy"),
    ],
)
def test_filler_titles_are_removed(title, expected):
    assert clean_review({"text": "Fine", "summary": title})["summary"] == expected


@pytest.mark.parametrize("value", [0, "0", "0.0", -1, "Flipkart Customer"])
def test_a_guest_has_no_customer_id(value):
    assert clean_id(value, "customer") is None


def test_zero_is_a_product_id():
    assert clean_id(0, "product") == "0"


@pytest.mark.parametrize("word", ["short", "long" * 50])
def test_every_kind_of_whitespace_is_collapsed(word):
    for space in ["  ", *filter(str.isspace, map(chr, range(0x3001)))]:
        assert clean_text(f"{space}{word}{space}{word}{space}") == f"{word} {word}"


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("one<br />two<BR>three", "one two three"),
        ("&quot;salt &amp;amp; pepper&#34;", '"salt & pepper"'),
        ('see <a href="http://x.test/?a=1">this</a> <b>now</b>', "see this now"),
        ("a&lt;br /&gt;b", "a b"),
        ("I <3 it, R&D &copy <grin> a <b and c> d", "I <3 it, R&D &copy <grin> a <b and c> d"),
        (" tabs\tand\r\nlines\xa0 ", "tabs and lines"),
        ("cut \ud83d", "cut ?"),
        ("cafe\u0301\0", "caf\xe9"),
    ],
)
def test_html_becomes_plain_text(raw, expected):
    assert clean_text(raw) == expected


@given(
    st.lists(st.sampled_from(["&", "amp;", "lt;", "gt;", "<", ">", "br", "b", " ", "/", "x", "&nbsp;"]), max_size=14)
)
def test_cleaning_is_idempotent(pieces):
    assert clean_text(clean_text("".join(pieces))) == clean_text("".join(pieces))


@pytest.mark.parametrize(
    ("summary", "is_kept"),
    [
        ("Five Stars", False),
        ("one star", False),
        ("Not bad at all for ...", False),
        ("... for the price, and ... very light", False),
        ("Five stars from me", True),
        ("Not bad at all for the pri...", False),
        ("Not bad...", True),
        ("Not bad at all...", True),
        ("Not bad at all ...", True),
        ("Not bad at all for the price…", True),
        ("What more could you want...", True),
        ("Not bad at all", True),
    ],
)
def test_a_title_that_the_shop_generated_is_not_a_summary(summary, is_kept):
    review = clean_review({"text": "Not bad at all for the price, and it is very light.", "summary": summary})
    assert review["summary"] == (summary if is_kept else None)


@pytest.mark.parametrize("value", [1383523200, "1383523200000", 1383523200.0, "20131104", "2013-11-04T01:00:00+01:00"])
def test_time_formats_give_the_same_datetime(value):
    assert clean_review({"text": "x", "time": value})["time"] == datetime(2013, 11, 4)


def test_digests_never_change():
    # Checkpoints hold them, and splits follow from them.
    assert compute_digest("123") == -2351645884624325591


def test_a_time_outside_the_calendar_in_utc_is_refused():
    with pytest.raises(UserInputError, match="0001-01-01T00:00"):
        clean_time("0001-01-01T00:00+05:00")
