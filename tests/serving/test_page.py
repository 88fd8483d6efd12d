import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.factories import create_randomized_model
from support.serving import create_pipeline, serve_in_thread

from modeling_hhrrs import HHRRSPipeline, ReviewTable

SCRIPT = "<script>window.ran=1</script> *b* ${1+1}"
HISTORY = [
    *({"customer_id": "ann", "product_id": "amp", "text": f"ann wrote {n}", "rating": 5, "time": n} for n in range(5)),
    {"customer_id": "bob", "product_id": "case", "text": SCRIPT, "summary": "<svg onload=window.ran=1>", "rating": 1},
]


@pytest.fixture(scope="module")
def page_pipeline(trained):
    return create_pipeline(trained, ReviewTable(HISTORY))


@pytest.fixture(scope="module")
def page_client(page_pipeline):
    with serve_in_thread(page_pipeline, include_page=True) as client:
        yield client


def request_preview(client, text, rows=()):
    body = {"review": {"text": text}, "histories": {"customer": list(rows), "product": [{"text": "other"}]}}
    return client.request("POST", "/page/preview", body).body


def test_preview_gives_the_reason_for_each_row_that_is_left_out(page_client):
    rows = [{"text": f"row {index}"} for index in range(16)]
    rows += [{"text": "GOOD amp!"}, {"text": "row 15"}, {"text": ""}, {"text": "x", "rating": "9"}]
    rows += [{"text": "filler", "summary": "Five Stars"}, {"text": "later", "time": "2999-01-01"}]
    statuses = request_preview(page_client, "good amp", rows)["row_statuses"]["customer"]
    notes = {index: status["note"] for index, status in enumerate(statuses) if status["note"]}
    expected = {0: "latest 16", 16: "copy", 17: "copy", 18: "no text", 19: "rating 9", 20: "ignored", 21: "future"}
    assert notes.keys() == expected.keys()
    assert all(expected[index] in note for index, note in notes.items())
    assert [index for index, status in enumerate(statuses) if status["is_node"]] == [14, 15, 20]


def test_preview_reports_text_beyond_the_token_limit(page_client):
    assert request_preview(page_client, "good amp é")["truncation_note"] == ""
    assert "only the first" in request_preview(page_client, "good amp " * 500)["truncation_note"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"mixed_graph": True}, {"mixed": (3, 2)}), ({"rgcn_layers": 0}, {"customer": (2, 0), "product": (1, 0)})],
)
def test_preview_has_the_graphs_of_the_models_config(bart, settings, expected):
    pipeline = HHRRSPipeline(create_randomized_model(bart, **settings), device="cpu", max_length=8)
    with serve_in_thread(pipeline, include_page=True) as client:
        graphs = request_preview(client, "good amp", [{"text": "one"}, {"summary": "two"}])["graphs"]
    assert {graph["name"]: (len(graph["nodes"]), len(graph["edges"])) for graph in graphs} == expected


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))


@pytest.fixture
def blank_page(browser, page_client):
    """A tab that fails its test on a script error, or on a request to any other origin."""
    origin, failures = f"http://127.0.0.1:{page_client.port}", []
    page = browser.new_page(base_url=origin)
    page.route(lambda url: not url.startswith(origin), lambda route: (failures.append(route.request), route.abort()))
    page.on("pageerror", lambda error: failures.append(error))
    yield page
    page.close()
    assert failures == []


@pytest.fixture
def page(blank_page):
    blank_page.goto("/")
    wait_for_result(blank_page)
    return blank_page


def wait_for_result(page):
    expect(page.get_by_role("status")).to_have_text("Up to date.")


def hold_requests(page, pattern):
    """Suspends the matching requests, and returns the list that collects their routes."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))
    return routes


def wait_for_routes(page, routes, count):
    for _ in range(3000):
        if len(routes) >= count:
            return
        page.wait_for_timeout(10)
    raise AssertionError(f"Expected {count} requests, got {len(routes)}.")


def respond_with_title(route, title, **prediction):
    preview = route.fetch().json()
    preview["prediction"] |= {"summary": title, **prediction}
    route.fulfill(json=preview)


def get_cell(page, name, index=0):
    return page.locator("#customer-history").get_by_label(name, exact=True).nth(index)


@pytest.mark.browser
def test_page_follows_the_customer_and_shows_text_as_text(page):
    graph = page.locator("#customer-graph")
    assert [graph.locator(selector).count() for selector in (".node", "path.time", "path.rating")] == [3, 2, 3]
    page.get_by_label("Customer", exact=True).fill("bob")
    expect(graph).to_contain_text(SCRIPT)
    expect(graph).to_contain_text("<svg onload=window.ran=1>")
    expect(get_cell(page, "Text")).to_have_value(SCRIPT)
    assert page.evaluate("window.ran") is None


@pytest.mark.browser
def test_click_during_a_pending_request_shows_the_new_texts_result(page):
    routes = hold_requests(page, "**/page/preview")
    for count, text in enumerate(["old text", "new text"], 1):
        page.get_by_label("Review", exact=True).fill(text)
        page.get_by_role("button", name="Summarise").click()
        wait_for_routes(page, routes, count)
    page.wait_for_timeout(500)
    for route in reversed(routes):  # the old response arrives last
        respond_with_title(route, route.request.post_data_json["review"]["text"])
    wait_for_result(page)
    page.wait_for_timeout(200)
    expect(page.locator("#title")).to_have_text("new text")


@pytest.mark.browser
@pytest.mark.parametrize("pattern", ["**/page.js", "**/page/settings"])
def test_click_during_page_load_summarises_the_typed_text(blank_page, pattern):
    routes, previews = hold_requests(blank_page, pattern), hold_requests(blank_page, "**/page/preview")
    blank_page.goto("/", wait_until="commit")
    wait_for_routes(blank_page, routes, 1)
    blank_page.get_by_label("Review", exact=True).fill("typed early")
    blank_page.get_by_role("button", name="Summarise").click()
    blank_page.route(pattern, lambda route: route.continue_())
    for route in routes:
        route.continue_()
    wait_for_routes(blank_page, previews, 1)
    respond_with_title(previews[0], previews[0].request.post_data_json["review"]["text"])
    expect(blank_page.locator("#title")).to_have_text("typed early")


@pytest.mark.browser
def test_typing_into_a_selected_cell_keeps_its_first_character(page):
    get_cell(page, "Date").click()
    for text in "2", "new title":
        page.keyboard.press("Tab")
        page.keyboard.type(text)
    newest_node = page.locator("#customer-graph .node").last
    expect(newest_node).to_contain_text("new title")
    expect(newest_node).to_contain_text("2★")


@pytest.mark.browser
def test_rows_can_be_added_and_removed_and_columns_cannot(page):
    history = page.locator("#customer-history")
    history.get_by_role("button", name="Remove this review").first.click()
    history.get_by_role("button", name="Add a review").click()
    page.keyboard.type("only a title")
    expect(page.locator("#customer-graph .node")).to_contain_text(["ann wrote 2", "ann wrote 3", "only a title"])
    expect(page.get_by_text(re.compile("column", re.I))).to_have_count(0)


@pytest.mark.browser
def test_table_edit_marks_the_result_stale_until_it_is_refreshed(page):
    routes = hold_requests(page, "**/page/preview")
    get_cell(page, "Text").fill("edited")
    expect(page.get_by_role("status")).to_have_text("Updating…")
    expect(page.locator("#result")).not_to_have_css("opacity", "1")
    wait_for_routes(page, routes, 1)
    routes[0].continue_()
    expect(page.locator("#customer-graph")).to_contain_text("edited")
    expect(page.locator("#result")).to_have_css("opacity", "1")


@pytest.mark.browser
def test_rows_and_text_that_are_left_out_get_a_note_and_nodes_come_first(page):
    get_cell(page, "Date", index=4).fill("2999-01-01")
    page.get_by_label("Review", exact=True).fill("good amp " * 500)
    rows = page.locator("#customer-history li")
    expect(rows.nth(4)).to_contain_text("Left out: its date is in the future.")
    expect(rows).to_have_class(["is-node"] * 3 + ["", "is-unused"])
    expect(page.locator("#truncation-note")).to_contain_text("only the first")


@pytest.mark.browser
def test_network_failure_keeps_the_review_and_the_edits(page):
    page.route("**/page/preview", lambda route: route.abort())
    page.get_by_label("Review", exact=True).fill("my review")
    get_cell(page, "Text").fill("my edit")
    expect(page.get_by_role("status")).to_contain_text("did not answer")
    page.unroute("**/page/preview")
    page.get_by_role("button", name="Summarise").click()
    expect(page.locator("#customer-graph")).to_contain_text("my edit")
    expect(page.get_by_label("Review", exact=True)).to_have_value("my review")


@pytest.mark.browser
def test_stars_are_sent_and_confidence_and_suggestions_are_shown(page):
    routes = hold_requests(page, "**/page/preview")
    page.get_by_label("Customer's stars").select_option("2")
    wait_for_routes(page, routes, 1)
    assert routes[0].request.post_data_json["review"]["rating"] == "2"
    respond_with_title(
        routes[0], "Poor", confidence=0.42, needs_review=False, rating_used=True, alternatives=["Weak", "<b>Bad</b>"]
    )
    expect(page.locator("#title-note")).to_have_text("Confidence 42%. Chosen to agree with the customer's stars.")
    expect(page.locator("#alternatives li")).to_have_text(["Weak", "<b>Bad</b>"])


@pytest.mark.browser
def test_a_title_that_needs_review_is_marked(page):
    routes = hold_requests(page, "**/page/preview")
    page.get_by_label("Customer's stars").select_option("2")
    wait_for_routes(page, routes, 1)
    respond_with_title(routes[0], "Poor", confidence=0.42, needs_review=True)
    expect(page.locator("#title-note")).to_contain_text("Needs review")


@pytest.mark.browser
def test_empty_review_shows_one_message(page):
    page.get_by_label("Review", exact=True).fill("")
    expect(page.get_by_role("status")).to_have_text("Type a review first.")
    expect(page.locator("#result")).to_be_hidden()
