import json
import os
import shutil
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support.factories import create_model, write_jsonl
from support.serving import create_pipeline, serve_in_thread

from modeling_hhrrs import ReportOptions, ReviewTable, UserInputError, create_report, write_report
from modeling_hhrrs.data.read_options import ReadOptions
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.report.encoders import TextEncoders
from modeling_hhrrs.report.points import StatementTable, find_clusters
from modeling_hhrrs.serving import reports
from modeling_hhrrs.serving.store import ReviewStore

SCRIPT = "<script>window.ran=1</script> broke {{ 7 * 7 }}"


def create_reviews(product_id, *rows):
    """Each of `rows` is a text, a rating and an optional date."""
    return [
        {"customer_id": f"secret-{index}", "product_id": product_id, "text": text, "rating": rating, "time": None}
        | ({"time": date[0]} if date else {})
        for index, (text, rating, *date) in enumerate(rows)
    ]


COAT_REVIEWS = create_reviews(
    "coat",
    ("The coat is very warm, but the zip broke.", 5),
    ("", 4),
    ("The coat is very warm. The coat is very warm indeed. I have dry skin.", 5),
    ("The zip broke on Monday. The coat is very warm. I have dry skin.", 2),
    ("the zip broke", 3),
    ("Great buttons. Great buttons, really.", 4),
)


@pytest.fixture
def report_on(model, mock_encoders):
    return lambda reviews, *options: create_report(model, reviews, *options)["products"]


def test_points_count_distinct_reviews_by_their_rows(report_on):
    (coat,) = report_on([*COAT_REVIEWS, COAT_REVIEWS[0]])
    # The praise in the review with 2 stars is not counted, nor is one review's repeated praise or the background.
    assert [(point["quote"], point["review_ids"]) for point in coat["praise"]] == [("The coat is very warm", [1, 3])]
    (complaint,) = coat["complaints"]
    assert (complaint["review_count"], complaint["review_ids"]) == (3, [1, 4, 5])
    assert complaint["quote"] in COAT_REVIEWS[complaint["quote_review_id"] - 1]["text"]
    assert coat["digest"] == f"The coat is very warm. {complaint['quote']}."
    assert (coat["review_count"], coat["rating_counts"], coat["mean_rating"]) == (5, [0, 1, 1, 1, 2], 3.8)
    assert coat["latest_period"] is None and coat["rating_trend"] == []


def test_a_products_report_does_not_depend_on_the_other_products(report_on):
    others = create_reviews("mug", *[("Great mug. The zip broke.", 4)] * 600)
    reviews = [review | {"review_id": f"r{index}"} for index, review in enumerate(COAT_REVIEWS)]
    assert report_on(reviews)[0] in report_on([*others, *reviews])


def test_ratings_that_contradict_their_text_are_listed_most_improbable_first(report_on):
    rows = [("I love it", 2), ("I love it", 3), ("It broke", 5), ("I love it", 5), ("It broke", None), ("A mug", 1)]
    (mug,) = report_on(create_reviews("mug", *rows))
    mismatches = [(item["review_id"], item["rating"], item["predicted_rating"]) for item in mug["rating_mismatches"]]
    assert mismatches == [(3, 5, 1), (1, 2, 5)]


def test_a_complaint_is_rising_only_if_it_was_rarer_before_and_ranks_its_product_first(report_on):
    earlier = [("Great mug. My handle broke.", 4, "2024-01-15")] * 30
    latest = [("The lid leaks. My handle broke.", 4, "2024-06-30")] * 4
    undated_and_future = [("The lid leaks.", 4), ("The lid leaks.", 4, "2999-01-01")]
    reviews = create_reviews("jug", *[("It broke at once", 1)] * 300)
    mug, jug = report_on([*reviews, *create_reviews("mug", *earlier, *latest, *undated_and_future)])
    (rising,) = mug["rising_complaints"]
    assert (rising["quote"], rising["review_count"], rising["earlier_review_count"]) == ("The lid leaks", 4, 0)
    assert (mug["latest_period"]["start"], mug["latest_period"]["end"]) == ("2024-04-02", "2024-06-30")
    assert [(row["quarter"], row["review_count"]) for row in mug["rating_trend"][:2]] == [
        ("2024-Q1", 30),
        ("2024-Q2", 4),
    ]
    assert jug["rising_complaints"] == []


def test_a_new_wording_of_an_old_complaint_is_not_rising(report_on):
    earlier = [("The lid leaks water everywhere now", 2, "2024-01-15")] * 30
    (mug,) = report_on(create_reviews("mug", *earlier, *[("The lid leaks", 2, "2024-06-30")] * 4))
    assert mug["rising_complaints"] == []


def test_texts_alone_give_one_products_report(report_on, tmp_path):
    (product,) = report_on([{"text": "The zip broke today"}, {"text": "The zip broke"}, {"text": "?"}])
    assert product["product_id"] is None and product["mean_rating"] is None and len(product["complaints"]) == 1
    write_report({"products": [product]}, tmp_path / "report.html")
    assert "None" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("other_count", "expected"), [(0, [[0, 1]]), (8, [[0, 1]]), (200, [])])
def test_loosely_similar_statements_make_a_point_only_among_few(other_count, expected):
    count = 2 + other_count
    vectors = np.eye(count)
    vectors[1, :2] = 0.6, 0.8
    table = StatementTable(np.full(count, "a b", object), np.arange(count), np.ones(count, bool), vectors)
    assert [cluster.review_indices for cluster in find_clusters(table)] == expected


def test_the_memory_for_one_product_is_linear():
    count = 30_000  # a matrix of all pairs would have 3.6 GB
    vectors = np.eye(8, dtype=np.float32)[np.arange(count) % 8]
    tracemalloc.start()
    clusters = find_clusters(
        StatementTable(np.full(count, "a b", object), np.arange(count), np.ones(count, bool), vectors)
    )
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [len(cluster.review_indices) for cluster in clusters] == [count // 8] * 8 and peak_bytes < 2e8


def test_the_encoders_give_each_text_its_own_result_in_any_batch(model, sentence_encoder):
    encoders, texts = TextEncoders(model, sentence_encoder), ["good", "good amp " * 200, "</s> bad", "good"]
    for function in encoders.embed_sentences, lambda texts: np.hstack(encoders.encode_texts(texts)):
        np.testing.assert_allclose(function(texts), np.vstack([function([text]) for text in texts]), atol=1e-4)


def test_the_command_writes_the_librarys_report(cli, trained, data, sentence_encoder, tmp_path):
    cli("report", trained, data, "--output", tmp_path / "report.json", "--sentence_encoder", sentence_encoder)
    expected = create_report(trained, data, options=ReportOptions(sentence_encoder=sentence_encoder))
    assert json.loads((tmp_path / "report.json").read_text()) == expected
    assert sum(product["review_count"] for product in expected["products"]) == 120


@pytest.mark.parametrize(
    ("output", "flags", "expected"),
    [
        ("out.csv", [], ".html or .json"),
        ("in.json", [], "is an input"),
        ("out.json", ["--period_days", 0], "period_days"),
    ],
)
def test_bad_arguments_are_refused(cli, trained, tmp_path, output, flags, expected):
    data = write_jsonl(tmp_path / "in.json", COAT_REVIEWS)
    assert expected in cli("report", trained, data, "--output", tmp_path / output, *flags, fails=True).err


def test_a_model_without_ratings_and_another_scale_are_refused(bart, model):
    with pytest.raises(UserInputError, match="rating_task=True"):
        create_report(create_model(bart, rating_task=False), COAT_REVIEWS)
    with pytest.raises(UserInputError, match="scale 1-10"):
        create_report(model, create_reviews("mug", ("Good", 9), ("Bad", 2)))


def test_the_server_and_the_command_follow_the_live_history(trained, report_on, tmp_path, monkeypatch):
    path = "/products/coat/report"
    with closing(ReviewStore(tmp_path / "store.sqlite")) as store:
        pipeline = create_pipeline(trained, store.load_table(read_table(COAT_REVIEWS), 5))
        with serve_in_thread(pipeline, store=store) as client:
            assert [client.request("GET", path).body] == report_on(COAT_REVIEWS)
            client.request("DELETE", "/customers/secret-0")
            client.request("POST", "/reviews", {"review_id": "new", "product_id": "coat", "text": "The zip broke!"})
            live_report = client.request("GET", path).body
            assert client.request("GET", "/products/hat/report").status == 404
            monkeypatch.setattr(reports, "MAX_REPORTED_REVIEWS", 2)
            assert "hhrrs report" in client.request("GET", path).body["error"]
    assert live_report["complaints"][0]["review_ids"] == [4, 5, "new"]
    (stored_report,) = report_on(COAT_REVIEWS, ReadOptions(store=str(tmp_path / "store.sqlite")))
    assert stored_report["complaints"] == live_report["complaints"]


def test_the_server_reports_with_real_encoders_and_survives_a_missing_one(trained, sentence_encoder, tmp_path):
    pipeline = create_pipeline(trained, ReviewTable(create_reviews("a/b", ("good amp", 5))))
    for name, expected_status in (sentence_encoder, 200), (str(tmp_path / "missing"), 503):
        with serve_in_thread(pipeline, report_options=ReportOptions(sentence_encoder=name)) as client:
            assert client.request("GET", "/products/a/b/report").status == expected_status
            assert client.summarize("good amp").status == 200


@pytest.mark.browser
def test_the_page_is_self_contained_fits_a_phone_and_shows_text_as_text(report_on, tmp_path):
    reviews = [*COAT_REVIEWS, *create_reviews(f"<img src=x>{'w' * 200}", (SCRIPT, 5), (SCRIPT, 1))]
    write_report({"products": report_on(reviews)}, path := tmp_path / "report.html")
    assert "secret" not in path.read_text()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        page, urls = browser.new_page(viewport={"width": 360, "height": 700}, color_scheme="dark"), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(path.as_uri())
        expect(page.locator("article", has_text="<img src=x>").locator(".complaints q")).to_have_text(SCRIPT)
        page.get_by_role("link", name="coat").click()
        coat = page.locator("article:target")
        coat.locator(".complaints summary").click()
        expect(coat.get_by_text("row 1, row 4, row 5.")).to_be_visible()
        expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")
        assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 360]
        assert urls == [path.as_uri()]
