from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.factories import PLANTED_CUSTOMER, PLANTED_SENTENCE, generate_reviews
from support.serving import create_pipeline, serve_in_thread, wait_until

from modeling_hhrrs.data.tables import create_table
from modeling_hhrrs.reviews import COLUMN_FIELDS, HISTORY_FIELDS
from modeling_hhrrs.serving.schemas import InputReview, PredictionResponse
from modeling_hhrrs.serving.store import ReviewStore

REVIEW = {"customer_id": "shop/ann", "product_id": "amp", "text": "superb amp", "summary": "superb", "rating": 5}


def approximate_prediction(prediction):
    names = prediction.keys() & {"rating_scores", "confidence", "summary_score", "alternative_scores"}
    return prediction | {name: pytest.approx(prediction[name], abs=1e-4) for name in names}


@pytest.fixture
def store(tmp_path):
    with closing(ReviewStore(tmp_path / "store.sqlite")) as store:
        store.load_table(create_table([]), rating_scale=5)
        yield store


@pytest.fixture
def store_client(trained, store):
    with serve_in_thread(create_pipeline(trained, store.table), store=store) as client:
        yield client


def test_summarize_answers_one_review_or_a_list_with_histories_looked_up(client, pipeline):
    reviews = [{"text": "good amp", "customer_id": PLANTED_CUSTOMER}, "good amp"]
    expected = list(map(approximate_prediction, pipeline(reviews)))
    assert client.summarize(reviews).body == expected
    assert [client.summarize(review).body for review in reviews] == expected
    assert client.summarize(reviews[0]).body != expected[1]
    assert client.summarize([]).body == []


def test_summarize_accepts_the_spellings_that_the_pipeline_accepts(client, pipeline):
    earlier = {"text": "poor \ud83d", "summary": "poor", "rating": "2 stars", "time": 1_600_000_000_000}
    reviews = [{"text": "good", "customer_id": 7.0, "customer_history": [earlier, "fine"]}, {"text": None}, 5 * "<br>"]
    reviews.append({"text": 10, "summary": float("nan"), "rating": float("nan")})  # as from pandas
    assert client.summarize(reviews).body == list(map(approximate_prediction, pipeline(reviews)))


def test_summarize_parses_the_content_type_of_curl_as_json(client):
    assert client.summarize("amp", headers={"Content-Type": "application/x-www-form-urlencoded"}).status == 200


def test_query_parameters_reach_the_pipeline(client, pipeline):
    review = {"text": "good amp", "rating": 1}
    (expected,) = pipeline(review, num_return_sequences=3, use_rating=False)
    assert client.summarize(review, "?num_return_sequences=3&use_rating=false").body == approximate_prediction(expected)


def test_a_request_overrides_the_servers_style_and_threshold(trained):
    with serve_in_thread(create_pipeline(trained, min_confidence=1, summary_style="quote")) as client:
        queries = "", "?min_confidence=0", "?summary_style=generate"
        strict, lenient, generated = (client.summarize("superb amp pick.", query).body for query in queries)
        assert [client.summarize("amp", query).status for query in ("?min_confidence=2", "?summary_style=x")] == [
            422
        ] * 2
    assert (strict["needs_review"], lenient["needs_review"]) == (True, False)
    assert strict["summary"] == "Superb amp pick" != generated["summary"]


@pytest.mark.parametrize("server_default", [None, False])
def test_use_rating_overrides_the_servers_default(trained, server_default):
    with serve_in_thread(create_pipeline(trained, use_rating=server_default)) as client:
        responses = [client.summarize(REVIEW, query) for query in ("", "?use_rating=true", "?use_rating=false")]
    assert [response.body["rating_used"] for response in responses] == [server_default is None, True, False]


def test_schemas_have_the_fields_of_the_pipeline(pipeline):
    assert set(InputReview.model_fields) == {*COLUMN_FIELDS, *HISTORY_FIELDS}
    assert set(PredictionResponse.model_fields) == set(pipeline("good amp", num_return_sequences=2)[0])


def test_concurrent_requests_each_get_their_own_answer(client, pipeline):
    reviews = generate_reviews(100)
    expected = [(200, approximate_prediction(prediction)) for prediction in pipeline(reviews)]
    for index in range(0, 100, 20):
        reviews[index] = {"text": "x", "customer_history": [{"text": "y", "rating": 9}]}
        expected[index] = (422, {"error": "Review 1: rating 9 is outside the scale 1-5."})
    with ThreadPoolExecutor(16) as executor:
        assert [response[:2] for response in executor.map(client.summarize, reviews)] == expected


@pytest.mark.parametrize(
    ("body", "query", "expected"),
    [
        ({"text": PLANTED_SENTENCE, "customer": PLANTED_CUSTOMER}, "", "Review 1: customer: unknown field."),
        (["fine", {"body": PLANTED_SENTENCE}], "", "Review 2: text: Field required."),
        ({"text": [PLANTED_SENTENCE]}, "", "Review 1: text: "),
        ({"text": "x", "customer_id": [PLANTED_CUSTOMER]}, "", "Review 1: customer_id: "),
        ({"text": "x", "product_history": [{"text": "y", "time": "soon"}]}, "", "product_history[0].time: "),
        ({"text": "x", "\ud83d": 1}, "", "Review 1: "),
        ([["x"]], "", "Review 1: "),
        (7, "", "Review 1: "),
        ("x", "?num_beams=9", "Query parameter num_beams: unknown field."),
        ("x", "?num_return_sequences=8", "num_return_sequences must be <= num_beams"),
        ("x", "?num_return_sequences=0", "Query parameter num_return_sequences: "),
    ],
)
def test_422_names_the_field_and_quotes_no_text_or_id(client, body, query, expected):
    status, content, _ = client.summarize(body, query)
    assert status == 422
    assert expected in content["error"]
    assert PLANTED_SENTENCE not in content["error"] and PLANTED_CUSTOMER not in content["error"]


@pytest.mark.parametrize(
    "content", [b"{not json", b"", b"\xff", b"[" * 100_000], ids=["syntax", "empty", "utf", "depth"]
)
def test_body_that_is_not_json_gets_400(client, content):
    assert client.summarize(content).status == 400


def test_more_than_256_reviews_get_413(client):
    assert client.summarize(["x"] * 257).status == 413


def test_openapi_describes_the_routes_and_the_page_is_absent(client):
    paths = client.request("GET", "/openapi.json").body["paths"]
    assert set(paths) == {"/summarize", "/reviews", "/customers/{id}", "/products/{id}/report", "/health", "/metrics"}
    assert client.request("GET", "/")[:2] == (404, {"error": "Not Found"})


def test_full_queue_answers_503_and_then_recovers(blocking_pipeline):
    with serve_in_thread(blocking_pipeline, max_queue_size=2) as client:
        with closing(client.open_request(b'["a", "b", "c"]')) as accepted:
            wait_until(lambda: blocking_pipeline.batches)
            rejected = client.summarize("d")
            assert (rejected.status, rejected.headers["Retry-After"]) == (503, "1")
            assert client.request("GET", "/health").body == {"status": "ok"}
            blocking_pipeline.released.set()
            assert accepted.getresponse().status == 200
        assert client.summarize("d").status == 200


def test_disconnected_clients_reviews_are_not_decoded(blocking_pipeline):
    with serve_in_thread(blocking_pipeline) as client, closing(client.open_request(b'"first"')):
        wait_until(lambda: blocking_pipeline.batches)
        with closing(client.open_request(b'"abandoned"')):
            wait_until(lambda: client.get_metric("hhrrs_pending_reviews") == 2)
        wait_until(lambda: client.get_metric("hhrrs_pending_reviews") == 1)
        blocking_pipeline.released.set()
        client.summarize("last")
    assert blocking_pipeline.batches == [["first"], ["last"]]


@pytest.mark.parametrize("route", ["POST /reviews", "DELETE /reviews", "DELETE /customers/ann"])
def test_writes_without_a_store_get_409(client, route):
    status, content, _ = client.request(*route.split(), REVIEW)
    assert status == 409 and "--store" in content["error"]


@pytest.mark.parametrize("path", ["/reviews", "/customers/shop%2Fann"])
def test_added_review_is_history_until_it_is_deleted(store_client, path):
    query = {"text": "good amp", "customer_id": REVIEW["customer_id"]}
    without_history = store_client.summarize(query).body
    with_history = store_client.summarize(query | {"customer_history": [REVIEW]}).body
    assert with_history != without_history
    assert store_client.request("POST", "/reviews", REVIEW).body["stored"] == 1
    assert store_client.summarize(query).body == with_history
    assert [store_client.request("DELETE", path, [REVIEW]).body["deleted"] for _ in range(2)] == [1, 0]
    assert store_client.summarize(query).body == without_history


def test_post_answers_with_ids_by_which_reviews_are_deleted(store_client):
    reviews = [REVIEW | {"review_id": 17}, REVIEW | {"text": "other"}]
    review_ids = store_client.request("POST", "/reviews", reviews).body["review_ids"]
    assert review_ids[0] == "17" and store_client.request("POST", "/reviews", reviews).body["review_ids"] == review_ids
    deletions = [{"review_id": review_id} for review_id in review_ids]
    assert [store_client.request("DELETE", "/reviews", deletions).body["deleted"] for _ in range(2)] == [2, 0]
    assert store_client.request("DELETE", "/reviews", {"product_id": "amp"}).status == 422


def test_a_deletion_that_matches_several_reviews_gets_409_and_changes_nothing(store_client, store):
    guest_review = {"product_id": "amp", "text": "Good"}
    store_client.request("POST", "/reviews", [REVIEW, *(guest_review | {"time": day * 86400} for day in (1, 2))])
    status, content, _ = store_client.request("DELETE", "/reviews", [REVIEW, guest_review])
    assert status == 409 and content["error"].startswith("Review 2: it matches 2 reviews")
    assert len(store.table.reviews_of("product", "amp")) == 3
    assert store_client.request("DELETE", "/reviews", REVIEW).body == {"deleted": 1}


def test_a_posted_title_that_is_marked_as_generated_is_not_the_customers(store_client, store):
    store_client.request("POST", "/reviews", REVIEW | {"summary_generated": True})
    assert store.table.reviews_of("product", "amp")[0]["summary"] is None


def test_invalid_writes_change_nothing(store_client, store):
    for invalid_review in {"text": "no id"}, REVIEW | {"rating": 6}, REVIEW | {"customer_history": []}:
        status, content, _ = store_client.request("POST", "/reviews", [REVIEW, invalid_review])
        assert status == 422 and content["error"].startswith("Review 2: ")
    assert store_client.request("POST", "/reviews?dry_run=1", REVIEW).status == 422
    assert store_client.request("DELETE", "/customers/anonymous").status == 422
    assert store.table.list_ids("customer") == []


def test_write_that_sqlite_rejects_gets_503_and_is_not_applied(store_client, store):
    store._file._connection.execute("PRAGMA max_page_count = 1")  # as if the disk were full
    assert store_client.request("POST", "/reviews", REVIEW | {"text": "long " * 5000}).status == 503
    assert store.table.list_ids("customer") == []


def test_metrics_count_requests_by_route_and_hold_no_id(store_client):
    store_client.request("DELETE", f"/customers/{PLANTED_CUSTOMER}")
    store_client.request("GET", f"/{PLANTED_CUSTOMER}")
    store_client.summarize([PLANTED_SENTENCE, "good amp"])
    assert store_client.get_metric('hhrrs_requests_total{method="DELETE",route="/customers/{id}",status="200"}') == 1
    assert store_client.get_metric("hhrrs_batch_size_sum") == 2
    metrics = store_client.request("GET", "/metrics").body
    assert PLANTED_CUSTOMER not in metrics and PLANTED_SENTENCE not in metrics
