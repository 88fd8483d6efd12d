"""Which review a request names, and what a restart on a newer export makes of it."""

import random
import unicodedata
from datetime import datetime, timedelta

import pytest
from support.stores import create_review, list_values, open_store

from modeling_hhrrs.data.identity import AmbiguousReviewError
from modeling_hhrrs.data.review_table import clean_for_storage, clean_query

GUEST_REVIEW = create_review(None, "Good")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.sqlite"


def create_row(text, **columns):
    return {"product_id": "amp", "text": text} | columns


def list_after_restart(path, export, field="text"):
    with open_store(path, export) as store:
        return list_values(store, field)


@pytest.mark.parametrize(
    ("column", "written", "erased"),
    [
        ("email", "Ann@Example.com", "ann@example.com"),
        ("customer_id", unicodedata.normalize("NFD", "Zoë"), "Zoë"),
        ("customer_id", "Zoë", unicodedata.normalize("NFD", "Zoë")),
        ("reviewer_name", "John S.", "John S."),
    ],
)
def test_erasure_matches_the_id_as_the_shop_wrote_it(path, column, written, erased):
    export = [create_row("Erased", **{column: written}), create_row("Kept", **{column: "other"})]
    with open_store(path, export) as store:
        assert store.delete_customer(erased) == 1
        assert list_values(store, "text") == ["Kept"]
    assert list_after_restart(path, [*export, create_row("Found later", **{column: written})]) == ["Kept"]


def test_erasure_survives_an_export_that_tips_the_first_name_rule(path):
    export = [create_row(f"Text {index}", author=name) for index, name in enumerate(["Ann", "bob_1", "cy_2"])]
    with open_store(path, export) as store:
        assert store.delete_customer("Ann") == 1
    larger_export = export + [create_row(f"New {name}", author=name) for name in ("Ann", "Dan", "Eve", "Fay")]
    assert list_after_restart(path, larger_export) == ["Text 1", "Text 2", "New Dan", "New Eve", "New Fay"]


def test_erasure_survives_an_export_whose_customer_column_is_another(path):
    with open_store(path, [create_row("Erased", username="ann")]) as store:
        store.delete_customer("ann")
    export = [create_row("Erased", username="ann", user_id=1), create_row("Kept", username="bob", user_id=2)]
    assert list_after_restart(path, export) == ["Kept"]


def test_erasure_by_email_works_beside_a_customer_id_but_a_display_name_erases_no_one(path):
    export = [
        create_row("Erased", customer_id=1, email="a@x", reviewer_name="Al"),
        create_row("Kept", customer_id=2, email="b@x", reviewer_name="Bo"),
    ]
    with open_store(path, export) as store:
        assert [store.delete_customer(name) for name in ("a@x", "Bo")] == [1, 0]


def test_erasure_by_email_deletes_the_reviews_that_were_posted_under_the_customers_id(path):
    with open_store(path, [create_row("Exported", customer_id=1, email="a@x")]) as store:
        store.add_reviews([create_review("1", "Posted")])
        assert store.delete_customer("a@x") == 2


@pytest.mark.parametrize("changes", [{"text": "Loud [removed]"}, {"text": ""}, {"product_id": "mug"}])
def test_a_review_that_was_posted_without_an_id_follows_the_id_of_its_row(path, changes):
    row = create_row("Loud, call 555", customer_id="ann", review_id="r1")
    with open_store(path) as store:
        store.add_reviews([create_review("ann", row["text"])])
    assert list_after_restart(path, [row]) == [row["text"]]
    assert list_after_restart(path, [row | changes]) == ([changes["text"]] if changes.get("text") else [])


def test_an_erased_customers_later_review_is_history_but_an_undated_one_is_not(path):
    with open_store(path) as store:
        store.delete_customer("ann")
    times = {"Earlier": "2020-01-01", "Undated": None, "Later": datetime.now() + timedelta(days=1)}
    assert list_after_restart(path, [create_review("ann", text, time=time) for text, time in times.items()]) == [
        "Later"
    ]


def test_a_posted_review_is_erased_once_an_export_names_its_erased_author(path):
    with open_store(path) as store:
        store.add_reviews([create_review(None, "Loud", review_id="r1")])
        store.delete_customer("ann")
    assert list_after_restart(path, [create_review("ann", "Loud", review_id="r1")]) == []
    assert b"Loud" not in path.read_bytes()


@pytest.mark.parametrize("is_exported", [False, True])
def test_one_customers_equal_texts_on_two_products_are_two_reviews(path, is_exported):
    reviews = [create_review("ann", "Works great.", product_id="mug"), create_review("ann", "Works great!")]
    with open_store(path, reviews if is_exported else ()) as store:
        store.add_reviews([] if is_exported else reviews)
        with pytest.raises(AmbiguousReviewError):
            store.delete_reviews([clean_query({"customer_id": "ann", "text": "Works great"})])
        assert store.delete_reviews(reviews[:1]) == 1
        assert list_values(store, "text") == ["Works great!"]
    assert list_after_restart(path, reviews) == ["Works great!"]


@pytest.mark.parametrize(
    "differences",
    [
        [{"review_id": "r1"}, {"review_id": "r2"}],
        [{"rating": 4}, {"rating": 5}],
        [{"time": "2020-01-01"}, {"time": "2020-01-02"}],
    ],
)
def test_two_guests_reviews_stay_apart_under_repeated_requests(path, differences):
    first, second = (create_review(None, "Good", **fields) for fields in differences)
    with open_store(path) as store:
        assert store.add_reviews([first, second]) == store.add_reviews([first, second])
        assert [store.delete_reviews([first]) for _ in range(2)] == [1, 0]
    (field,) = differences[0]
    assert list_after_restart(path, [first, second], field) == [second[field]]


def test_a_review_that_an_export_repeats_under_each_variant_is_deleted_by_its_id(path):
    export = [create_review("ann", "Loud", product_id=name, review_id="r1") for name in ("mug", "amp")]
    with open_store(path, export) as store:
        store.delete_reviews([clean_query({"review_id": "r1"})])
        assert store.table.list_ids("product") == []
        store.add_reviews(export[1:])
    assert list_after_restart(path, export) == ["Loud"]


def test_a_repeated_deletion_by_title_spares_the_other_guest(path):
    export = [create_review(None, "Good", summary=summary) for summary in ("Hers", "His")]
    with open_store(path, export) as store:
        assert [store.delete_reviews(export[:1]) for _ in range(2)] == [1, 0]
    assert [list_after_restart(path, rows, "summary") for rows in (export, export[1:])] == [["His"]] * 2


def test_a_repeated_post_over_an_undated_row_adds_nothing(path):
    with open_store(path, [GUEST_REVIEW]) as store:
        assert len({store.add_reviews([GUEST_REVIEW | {"summary": "Fine"}])[0] for _ in range(3)}) == 1
    assert list_after_restart(path, [GUEST_REVIEW], "summary") == ["Fine"]


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("posted_time", [None, datetime(2020, 1, 1, 13, 5, 7)])
def test_a_guests_posted_review_is_its_row_in_a_later_export(path, is_deleted, posted_time):
    with open_store(path) as store:
        store.add_reviews([GUEST_REVIEW | {"time": posted_time}])
        store.delete_reviews([GUEST_REVIEW] * is_deleted)
    export = [create_review(None, "Good", time=time, review_id=time) for time in ("2019-06-01", "2020-01-01")]
    assert [time.year for time in list_after_restart(path, export, "time")] == ([2019] if is_deleted else [2019, 2020])


def test_a_guests_review_with_a_new_id_replaces_no_row_of_an_export_without_ids(path):
    export = [create_review(None, "Good", time="2020-01-01")]
    with open_store(path, export) as store:
        store.add_reviews([GUEST_REVIEW | {"review_id": "r1"}])
        assert store.delete_reviews([clean_query({"review_id": "r1"})]) == 1
    assert list_after_restart(path, export) == ["Good"]


@pytest.mark.parametrize("moderated_summary", ["Call the shop", None])
def test_a_later_export_moderates_a_stored_title(path, moderated_summary):
    with open_store(path) as store:
        store.add_reviews([create_review("ann", "Loud", summary="Call 555-0100")])
    export = [create_review("ann", "Loud", summary=moderated_summary)]
    assert list_after_restart(path, export, "summary") == [moderated_summary]
    assert b"555-0100" not in path.read_bytes()


def test_an_export_without_a_title_column_keeps_a_stored_title(path):
    with open_store(path) as store:
        store.add_reviews([create_review("ann", "Loud", summary="Hums")])
    assert list_after_restart(path, [create_row("Loud", customer_id="ann")], "summary") == ["Hums"]


def test_an_export_of_any_earlier_version_does_not_undo_an_edit(path):
    versions = [create_review("ann", "Loud", summary=summary) for summary in ("First", "Second", "Third")]
    with open_store(path, versions[:1]) as store:
        store.add_reviews(versions[1:])
    assert [list_after_restart(path, [version], "summary") for version in versions] == [["Third"]] * 3


def test_an_assigned_id_outlives_an_edit_and_the_shops_own_id(path):
    with open_store(path, [create_review("ann", "Loud")]) as store:
        (review_id,) = store.add_reviews([create_review("ann", "Loud")])
        store.add_reviews([create_review("ann", "Quiet after all", review_id=review_id)])
    assert list_after_restart(path, [create_review("ann", "Loud")]) == ["Quiet after all"]
    with open_store(path, [create_review("ann", "Quiet after all", review_id="r1")]) as store:
        deletions = [clean_query({"review_id": name}) for name in (review_id, "r1")]
        assert [store.delete_reviews([deletion]) for deletion in deletions] == [1, 0]


class Shop:
    """A plain dict of the reviews that the history must hold, and a database that keeps the deleted ones too."""

    def __init__(self, seed, exports_ids, sends_ids):
        self.rng, self.exports_ids, self.sends_ids = random.Random(seed), exports_ids, sends_ids
        self.expected, self.database, self.export = {}, {}, []
        self.title_count = 0

    def create_title(self):
        self.title_count += 1
        return f"title {self.title_count}"

    def create_review(self):
        """Without ids, a customer writes each text once for a product, and guests differ in their time."""
        number = len(self.database)
        review = {
            "review_id": f"r{number}",
            "customer_id": self.rng.choice(["ann", "bob", "cy", None, None]),
            "product_id": self.rng.choice(["amp", "mug"]),
            "text": self.rng.choice(["Good", "Works great", "It has hummed at any volume since the day it arrived"]),
            "summary": self.create_title(),
            "rating": self.rng.randint(4, 5),
            "time": datetime(2020, 1, 1) + timedelta(days=number),
        }
        is_repeated = any(
            all(other[name] == review[name] for name in ("customer_id", "product_id", "text"))
            for other in self.database.values()
        )
        if is_repeated and review["customer_id"] and not (self.exports_ids and self.sends_ids):
            review["text"] += f" {number}"
        self.database[review["review_id"]] = review
        return review

    def create_request(self, review):
        return clean_for_storage(review if self.sends_ids else review | {"review_id": None})

    def send_change(self, store):
        draw, existing = self.rng.random(), self.rng.choice([*self.expected.values(), None])
        repeat_count = self.rng.randint(1, 2)
        if draw < 0.1:
            erased = [key for key, review in self.expected.items() if review["customer_id"] == "ann"]
            assert store.delete_customer("Ann") == len(erased)
            self.expected = {key: review for key, review in self.expected.items() if key not in erased}
        elif draw < 0.35 and existing:
            query = clean_query({"review_id": existing["review_id"]})
            if not (self.sends_ids and self.exports_ids):
                query = self.create_request(existing)
            assert [store.delete_reviews([query]) for _ in range(repeat_count)] == [1, 0][:repeat_count]
            del self.expected[existing["review_id"]]
        else:
            review = existing | {"summary": self.create_title()} if draw < 0.6 and existing else self.create_review()
            self.expected[review["review_id"]] = self.database[review["review_id"]] = review
            assert len({store.add_reviews([self.create_request(review)])[0] for _ in range(repeat_count)}) == 1

    def write_export(self):
        """Moderates a title, and adds a review by someone who was never erased, before the export is written."""
        for key in self.rng.sample(sorted(self.expected), min(len(self.expected), 1)):
            self.expected[key] = self.database[key] = self.expected[key] | {"summary": self.create_title()}
        for _ in range(2):
            if (review := self.create_review())["customer_id"] == "ann":
                review |= {"customer_id": "dan", "text": f"Text of {review['review_id']}"}
            self.expected[review["review_id"]] = review
        self.export = [review | ({} if self.exports_ids else {"review_id": None}) for review in self.database.values()]
        self.rng.shuffle(self.export)

    def assert_history_is_expected(self, store):
        reviews = [review for name in ("amp", "mug") for review in store.table.reviews_of("product", name)]
        assert sorted(review["summary"] for review in reviews) == sorted(
            review["summary"] for review in self.expected.values()
        )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("exports_ids", [False, True])
@pytest.mark.parametrize("sends_ids", [False, True])
def test_store_agrees_with_a_dict_over_restarts_on_newer_exports(path, seed, exports_ids, sends_ids):
    shop = Shop(seed, exports_ids, sends_ids)
    for _ in range(6):
        if shop.rng.random() < 0.7:
            shop.write_export()
        with open_store(path, shop.export) as store:
            shop.assert_history_is_expected(store)
            for _ in range(8):
                shop.send_change(store)
                shop.assert_history_is_expected(store)
