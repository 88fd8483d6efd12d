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
    rows += [{"text": "year", "time": "2024"}]
    statuses = request_preview(page_client, "good amp", rows)["row_statuses"]["customer"]
    notes = {index: status["note"] for index, status in enumerate(statuses) if status["note"]}
    expected = {0: "latest 16", 16: "copy", 17: "copy", 18: "no text", 19: "from 1 to 5", 20: "ignored", 21: "future"}
    expected[22] = "year-month-day"
    assert notes.keys() == expected.keys()
    assert all(expected[index] in note for index, note in notes.items())
    assert [index for index, status in enumerate(statuses) if status["is_node"]] == [14, 15, 20]


def test_preview_reports_the_removal_of_html_tags(page_client):
    preview = request_preview(page_client, "<b>good</b> amp", [{"text": "a < b"}, {"summary": "<i>Loud</i>"}])
    notes = [preview["text_note"], *(status["note"] for status in preview["row_statuses"]["customer"])]
    assert ["HTML tags" in note for note in notes] == [True, False, True]


def test_preview_reports_text_beyond_the_token_limit(page_client):
    assert request_preview(page_client, "good amp é")["text_note"] == ""
    assert "only the first" in request_preview(page_client, "good amp " * 500)["text_note"]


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
    expect(page.locator("#text-note")).to_contain_text("only the first")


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
    expect(page.locator("#title-note")).to_contain_text(re.compile("^42% confident.* Without the customer's stars, it"))
    expect(page.locator("#predicted-rating")).to_have_text(re.compile("[1-5] of 5 stars"))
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


def type_new_row(page, title):
    page.locator("#customer-history").get_by_role("button", name="Add a review").click()
    page.keyboard.type(title)


def list_cell_values(page, name):
    cells = page.locator("#customer-history").get_by_label(name, exact=True)
    return cells.evaluate_all("cells => cells.map(cell => cell.value)")


@pytest.mark.browser
def test_typed_rows_stay_when_the_customer_changes(page):
    get_cell(page, "Text", index=1).fill("edited")
    type_new_row(page, "typed")
    for customer_id, texts in [
        ("annx", ["", "edited"]),
        ("bob", ["", "edited", SCRIPT]),
        ("ann", ["", "ann wrote 4", "edited", "ann wrote 2", "ann wrote 1", "ann wrote 0"]),
    ]:
        page.get_by_label("Customer", exact=True).fill(customer_id)
        wait_for_result(page)
        assert list_cell_values(page, "Text") == texts
        expect(get_cell(page, "Title")).to_have_value("typed")


@pytest.mark.browser
def test_a_double_click_removes_one_row_which_can_be_restored(page):
    nodes = page.locator("#customer-graph .node")
    page.get_by_role("button", name="Remove this review").first.dblclick()
    expect(nodes).to_contain_text(["ann wrote 1", "ann wrote 2", "ann wrote 3"])
    page.get_by_role("button", name="Restore this review").click()
    expect(nodes).to_contain_text(["ann wrote 2", "ann wrote 3", "ann wrote 4"])


@pytest.mark.browser
@pytest.mark.parametrize("navigation", ["reload", "back"])
def test_edits_survive_a_navigation(page, navigation):
    page.get_by_label("Review", exact=True).fill("my review")
    page.get_by_label("Customer's stars").select_option("2")
    page.get_by_label("Product", exact=True).fill("")
    page.get_by_role("button", name="Remove this review").first.click()
    type_new_row(page, "typed")
    if navigation == "back":
        page.goto("/health")
        page.go_back()
    else:
        page.reload()
    wait_for_result(page)
    for label, value in {"Review": "my review", "Customer's stars": "2", "Customer": "ann", "Product": ""}.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
    expect(page.locator("#customer-graph .node")).to_contain_text(["ann wrote 2", "ann wrote 3", "typed"])


@pytest.mark.browser
def test_an_error_is_in_plain_words_and_in_view_on_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 600})
    page.locator("#product-history").get_by_label("Text", exact=True).last.fill("long " * 250_000)
    expect(page.get_by_role("status")).to_contain_text("too long together")
    expect(page.get_by_role("status")).to_be_in_viewport()


@pytest.mark.browser
def test_a_slow_response_is_announced_and_then_shown(blank_page):
    blank_page.clock.install()
    routes = hold_requests(blank_page, "**/page/preview")
    blank_page.goto("/")
    wait_for_routes(blank_page, routes, 1)
    blank_page.clock.fast_forward(10_000)
    expect(blank_page.get_by_role("status")).to_contain_text("has not answered yet")
    routes[0].continue_()
    wait_for_result(blank_page)
