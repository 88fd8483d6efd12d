"""Hub data sets, against a mock Hub on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants
from support.mock_hub import run_server
from support.review_files import REVIEWS, ROWS, format_csv, read_report, write_file

from modeling_hhrrs import UserInputError, load_reviews

CARD = """---
configs:
- config_name: de
  data_files: de/*.csv
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/a.csv}
  - {split: test, path: en/b.csv}
---
"""
FILES = {
    "README.md": CARD,
    "de/a.csv": "text\nSehr gut\n",
    "en/a.csv": format_csv(rows=ROWS[:2]),
    "en/b.csv": format_csv(rows=ROWS[2:]),
}


def compute_sha(content):
    return hashlib.sha1(repr(content).encode()).hexdigest()


class MockDatasetHub:
    """The read-only API of the data set "shop/reviews"."""

    def __init__(self):
        self.revisions = {"main": dict(FILES)}
        self.downloaded_files = set()

    def create_response(self, method, url, body):
        """The status, the content and the headers."""
        path = unquote(url.path)
        match = re.fullmatch(r"(?:/api)?/datasets/shop/reviews(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not match:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        action, revision, name = match.groups()
        by_sha = {compute_sha(files): files for files in self.revisions.values()}
        if (files := (self.revisions | by_sha).get(revision or "main")) is None:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        headers = {"X-Repo-Commit": compute_sha(files)}
        directories = {str(parent) for file in files for parent in PurePosixPath(file).parents[:-1]}
        entries = [{"type": "directory", "path": directory, "oid": "0"} for directory in directories] + [
            {"type": "file", "path": file, "size": len(content.encode()), "oid": compute_sha(content)}
            for file, content in files.items()
        ]
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            return 200, {"id": "shop/reviews", "sha": compute_sha(files), "siblings": siblings}, {}
        if action == "paths-info":
            return 200, [entry for entry in entries if entry["path"] in parse_qs(body.decode())["paths"]], {}
        if action == "tree" and (not name or name in directories):
            is_recursive = "recursive=true" in url.query.lower()
            pattern = re.escape(f"{name}/".lstrip("/")) + (".+" if is_recursive else "[^/]+")
            return 200, [entry for entry in entries if re.fullmatch(pattern, entry["path"])], {}
        if action == "resolve" and name in files:
            if method == "GET":
                self.downloaded_files.add(name)
            return 200, files[name].encode(), headers | {"ETag": f'"{compute_sha(files[name])}"'}
        return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}

    def create_handler(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def send_mock_response(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, content, headers = hub.create_response(self.command, urlsplit(self.path), body)
                content = content if isinstance(content, bytes) else json.dumps(content).encode()
                self.send_response(status)
                for name, value in (headers | {"Content-Length": str(len(content))}).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_GET = do_HEAD = do_POST = send_mock_response

            def log_message(self, *args):
                pass

        return Handler


@pytest.fixture
def dataset_hub(monkeypatch, tmp_path):
    hub = MockDatasetHub()
    with run_server(hub.create_handler()) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        # These two would contact other hosts: the download counter and the data set viewer.
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        yield hub
    HfFileSystem.clear_instance_cache()


def enable_offline_mode(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_the_default_config_keeps_its_declared_splits_and_its_ids(dataset_hub):
    assert load_reviews("shop/reviews", "train").to_list() == REVIEWS[:2]
    assert load_reviews("shop/reviews", "test").to_list() == REVIEWS[2:]


@pytest.mark.parametrize(
    "name", ["shop/reviews:de", "hf://datasets/shop/reviews/de", "hf://datasets/shop/reviews/de/a.csv"]
)
def test_only_the_selected_files_are_downloaded(dataset_hub, name):
    assert load_reviews(name)["text"] == ["Sehr gut"]
    assert dataset_hub.downloaded_files - {"README.md"} == {"de/a.csv"}


def test_several_configs_without_a_default_are_listed(dataset_hub):
    dataset_hub.revisions["main"]["README.md"] = CARD.replace("  default: true\n", "")
    with pytest.raises(UserInputError, match=r"\['de', 'en'\].*shop/reviews:CONFIG"):
        load_reviews("shop/reviews")


@pytest.mark.parametrize("name", ["shop/reviews{}:de", "hf://datasets/shop/reviews{}/de/a.csv"])
def test_each_revision_is_read_online_and_then_offline(dataset_hub, monkeypatch, name):
    dataset_hub.revisions["v1"] = FILES | {"de/a.csv": "text\nAlt\n"}
    for _ in ("online", "offline"):
        assert load_reviews(name.format("@v1"))["text"] == ["Alt"]
        assert load_reviews(name.format(""))["text"] == ["Sehr gut"]
        enable_offline_mode(monkeypatch)


def test_the_cache_of_load_dataset_is_read_offline(dataset_hub, monkeypatch):
    datasets.load_dataset("shop/reviews", "de")
    enable_offline_mode(monkeypatch)
    assert load_reviews("shop/reviews:de")["text"] == ["Sehr gut"]


def test_a_new_commit_is_read(dataset_hub):
    for row_count in 2, 3:
        dataset_hub.revisions["main"] = {"data/train-00000.csv": format_csv(rows=ROWS[:row_count])}
        assert load_reviews("shop/reviews").to_list() == REVIEWS[:row_count]


@pytest.mark.parametrize("name", ["shop/missing", "shop/reviews@missing", "hf://datasets/shop/reviews/missing"])
def test_a_missing_data_set_revision_or_path_is_an_error(dataset_hub, name):
    with pytest.raises(OSError, match="missing"):
        load_reviews(name)


def test_the_card_of_a_local_directory_declares_its_configs_and_splits(tmp_path):
    for name, content in FILES.items():
        write_file(tmp_path / name, content)
    assert read_report(tmp_path)["splits"] == {"train": 2, "validation": 0, "test": 1}
    assert read_report(f"{tmp_path}:de")["files"] == ["de/a.csv"]
