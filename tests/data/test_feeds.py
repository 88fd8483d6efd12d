"""XML feeds, and JSON documents with their reviews at any depth."""

import json
import tracemalloc
from collections import deque
from datetime import datetime

import pytest
from support.review_files import load_file, write_file

from modeling_hhrrs import UserInputError
from modeling_hhrrs.data.reading import Reader
from modeling_hhrrs.review_cleaning import MAX_FIELD_LENGTH

MERCHANT_REVIEW = """<review>
  <review_id>{index}</review_id>
  <reviewer><name is_anonymous="{is_anonymous}">tam_k</name></reviewer>
  <review_timestamp>2024-02-03T10:00:00+01:00</review_timestamp>
  <title>Dry &amp; warm</title>
  <content><![CDATA[Night {index} was <b>dry</b>.]]></content>
  <pros><pro>light</pro><pro>roomy</pro></pros><cons/>
  <ratings><overall min="1" max="10">4</overall></ratings>
  <products><product>
    <product_ids><gtins><gtin>0123</gtin></gtins><skus><sku>T-2</sku><sku>T-3</sku></skus></product_ids>
    <product_name>Tent</product_name>
  </product></products>
</review>"""
ATOM_FEED = """<?xml version="1.0" encoding="utf-8"?>
<feed xmlns:im="http://itunes.apple.com/rss" xmlns="http://www.w3.org/2005/Atom">
  <title>Customer Reviews</title><author><name>The store</name></author>
  <entry><title>Notes</title><summary>The app</summary><im:name>Notes</im:name><content>Icon</content></entry>
  <entry>
    <updated>2024-02-03T02:00:00-07:00</updated><id>981</id><title>Loses drafts</title>
    <content type="text">It lost two drafts.</content><im:rating>2</im:rating>
    <author><name>tam_k</name><uri>https://example.com/id4</uri></author>
    <content type="html">&lt;table&gt;Loses drafts&lt;/table&gt;</content>
  </entry>
</feed>"""
FEED_ENTRY = {
    "author": {"name": {"label": "tam_k"}, "label": ""},
    "updated": {"label": "2024-02-03T02:00:00-07:00"},
    "im:rating": {"label": "2"},
    "id": {"label": "981"},
    "title": {"label": "Loses drafts"},
    "content": {"label": "It lost two drafts.", "attributes": {"type": "text"}},
}
TIME = datetime(2024, 2, 3, 9)


def create_merchant_feed(review_count):
    reviews = (
        MERCHANT_REVIEW.format(index=index, is_anonymous=str(index == 1).lower()) for index in range(review_count)
    )
    deleted = "<deleted_reviews><review_id>77</review_id></deleted_reviews>"
    return f"<feed><publisher><name>A shop</name></publisher><reviews>{''.join(reviews)}</reviews>{deleted}</feed>"


def test_a_merchant_feed_gives_every_field(tmp_path):
    first, second = load_file(tmp_path / "a.xml", create_merchant_feed(2))
    text = "Night 0 was dry. Pros: light, roomy"
    assert list(first.values()) == ["tam_k", "T-2", text, "Dry & warm", 4, TIME, "0"]
    assert second["customer_id"] is None
    reader = Reader(tmp_path / "a.xml")
    assert list(reader) and reader.get_rating_scale() == 10


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", ATOM_FEED),
        ("a.json", json.dumps({"feed": {"author": {"name": "The store"}, "entry": [{"im:artist": {}}, FEED_ENTRY]}})),
        ("one-entry.json", json.dumps({"feed": {"entry": FEED_ENTRY}}, indent=1)),
    ],
)
def test_both_app_store_feeds_give_the_same_review(tmp_path, name, content):
    (review,) = load_file(tmp_path / name, content)
    assert list(review.values()) == ["tam_k", None, "It lost two drafts.", "Loses drafts", 2, TIME, "981"]


def test_an_item_is_a_review_unless_it_contains_one(tmp_path):
    wrapper = "<item><description>A mug</description><review><text>Nested</text></review></item>"
    content = f"<shop>{wrapper}<item><text>Plain<br/>text</text></item></shop>"
    assert [review["text"] for review in load_file(tmp_path / "a.xml", content)] == ["Nested", "Plain text"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_merchant_feed(2)[:-200], "truncated.*line"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a><review><text>&b;</text></review></a>', "declares an entity"),
        ("<a>" * 40, "nested more than 32"),
        ("<a><review><text>" + "x" * 17 * MAX_FIELD_LENGTH, "over the limit"),
        ("<a><b>c</b></a>", "no reviews"),
    ],
    ids=lambda value: value[:20],
)
def test_the_error_for_invalid_xml_names_the_cause(tmp_path, content, message):
    with pytest.raises(UserInputError, match=message):
        load_file(tmp_path / "a.xml", content)


def test_xml_is_read_in_memory_that_does_not_grow_with_the_feed(tmp_path):
    def measure_peak(review_count):
        (part,) = Reader(write_file(tmp_path / "a.xml", create_merchant_feed(review_count))).source.parts
        tracemalloc.start()
        try:
            deque(part.read_rows(), maxlen=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak(2000) < 2 * measure_peak(200)


@pytest.mark.parametrize("text_length", [10, MAX_FIELD_LENGTH // 2], ids=["decoded at once", "streamed"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda reviews: {"response": {"links": [{"text": "Next"}], "product": {"sku": "p", "opinions": reviews}}},
        lambda reviews: {"data": [{"sku": "p", "description": "A mug", "reviews": [review]} for review in reviews]},
        lambda reviews: {"products": [{"id": "p", "title": "A mug", "reviews": reviews}]},
        lambda reviews: [{"sku": "p", "feedback": {"page": reviews}}],
        lambda reviews: {"sku": "p", "pages": {"1": reviews[:1], "2": reviews[1:]}},
    ],
)
def test_json_reviews_are_found_at_any_depth_with_their_product(tmp_path, wrap, text_length):
    reviews = [{"body": letter * text_length, "stars": 4, "replies": [{"body": "Thanks"}]} for letter in "abc"]
    loaded = load_file(tmp_path / "a.json", json.dumps(wrap(reviews), indent=1))
    assert [(review["text"][0], review["product_id"]) for review in loaded] == [("a", "p"), ("b", "p"), ("c", "p")]


def test_a_nested_comment_beside_the_text_is_the_shops_reply(tmp_path):
    reply = {"content": "Thank you", "created_at": "2024-03-01"}
    content = json.dumps([{"content": "It leaks.", "created_at": "2024-02-03T09:00:00", "comment": reply}])
    (review,) = load_file(tmp_path / "a.json", content)
    assert (review["text"], review["time"]) == ("It leaks.", TIME)


def test_xml_in_a_cjk_encoding_is_read_with_the_flag_that_its_error_names(tmp_path):
    content = '<?xml version="1.0" encoding="Shift_JIS"?><a><review><text>軽い</text></review></a>'.encode("shift_jis")
    with pytest.raises(UserInputError, match="--encoding"):
        load_file(tmp_path / "a.xml", content)
    assert load_file(tmp_path / "a.xml", content, encoding="shift_jis")[0]["text"] == "軽い"
