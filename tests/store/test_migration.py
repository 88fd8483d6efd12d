"""A store that ad14d9a wrote opens with every change."""

import json
import shutil
import subprocess
import sys
from datetime import datetime

import pytest
from support.factories import run_python, write_jsonl
from support.releases import extract_release, require_commits
from support.stores import list_values, open_store

from modeling_hhrrs import UserInputError, load_reviews

RELEASE = "ad14d9a"
EXPORT = [
    {"author": name, "product_id": "amp", "text": text, "summary": "Exported", "time": f"2020-01-0{day}"}
    for day, (name, text) in enumerate(
        [
            ("Ann", "Erased"),
            ("bob_1", "Deleted"),
            ("bob_1", "Edited"),
            (None, "Good"),
            (None, "Good"),
            ("cy_2", "Kept"),
        ],
        1,
    )
]
OPEN_SCRIPT = """
import json, sys
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.data.review_table import clean_for_storage
from modeling_hhrrs.serving.store import ReviewStore
store = ReviewStore(sys.argv[1])
store.load_table(read_table(sys.argv[2]), 5)
"""
CHANGE_SCRIPT = """
def create(customer_id, text, **fields):
    return clean_for_storage({"customer_id": customer_id, "product_id": "amp", "text": text} | fields)
store.delete_customer("Ann")
store.delete_reviews([create("dee", "Withdrawn")])
store.delete_reviews([create("bob_1", "Deleted"), create(None, "Good", time="2020-01-04")])
store.add_reviews([create("bob_1", "Edited", summary="Posted"), create("Ann", "Afterwards"), create(None, "Guest")])
print(json.dumps(store.table.reviews_of("product", "amp"), default=str))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's directory, which holds its store, and the product's history that the release served."""
    require_commits(RELEASE)
    directory = tmp_path_factory.mktemp(RELEASE)
    extract_release(RELEASE, directory)
    write_jsonl(directory / "export.jsonl", EXPORT)
    output = run_python("-c", OPEN_SCRIPT + CHANGE_SCRIPT, "store.sqlite", "export.jsonl", cwd=directory)
    return directory, [review | {"time": datetime.fromisoformat(review["time"])} for review in json.loads(output)]


@pytest.fixture
def path(release, tmp_path):
    return shutil.copy(release[0] / "store.sqlite", tmp_path / "store.sqlite")


def test_migrated_store_serves_the_same_history_at_each_start(release, path):
    _, expected = release
    for _ in range(2):
        with open_store(path, EXPORT) as store:
            for field in "text", "summary", "customer_id", "time":
                assert sorted(list_values(store, field), key=str) == sorted((row[field] for row in expected), key=str)


def test_migrated_changes_apply_to_a_larger_export(path):
    rows = [{"author": name, "product_id": "amp", "text": f"By {name}"} for name in ("Ann", "Dan", "Eve", "Fay")]
    rows.append({"author": None, "product_id": "amp", "text": "Guest", "time": "2020-02-01"})
    with open_store(path, EXPORT + rows) as store:
        texts = list_values(store, "text")
    assert sorted(texts) == ["Afterwards", "By Dan", "By Eve", "By Fay", "Edited", "Good", "Guest", "Kept"]


def test_a_migrated_deletion_applies_although_its_customers_name_is_now_no_id(path):
    with open_store(path, [{"reviewer_name": "dee", "product_id": "amp", "text": "Withdrawn"}]) as store:
        assert "Withdrawn" not in list_values(store, "text")


def test_a_migrated_deletion_follows_the_id_of_its_row(path):
    row = {"review_id": "r1", "author": "bob_1", "product_id": "amp"}
    for text in "Deleted", "Moderated":
        with open_store(path, [row | {"text": text}]) as store:
            assert "r1" not in list_values(store, "review_id")


def test_a_command_reads_the_store_without_migrating_it(release, path):
    content = path.read_bytes()
    assert sorted(load_reviews(EXPORT, store=str(path))["text"]) == sorted(review["text"] for review in release[1])
    assert path.read_bytes() == content


def test_a_bad_byte_is_refused_before_the_migration(path):
    path.write_bytes(path.read_bytes().replace(b"Afterwards", b"After\xffards"))
    with pytest.raises(UserInputError, match="is damaged: a record is corrupt"), open_store(path):
        pass


def test_the_release_does_not_start_on_a_migrated_store(release, path):
    with open_store(path):
        pass
    command = [sys.executable, "-c", OPEN_SCRIPT, path, "export.jsonl"]
    assert "StoreError" in subprocess.run(command, cwd=release[0], capture_output=True, text=True).stderr
