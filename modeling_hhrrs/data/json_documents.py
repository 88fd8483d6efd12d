"""Finds the reviews in a JSON value, at any depth."""

from collections.abc import Iterable, Iterator
from itertools import islice

from ..reviews import HISTORY_FIELDS
from .column_values import KeyPath, Row, format_key_path, get_value, iterate_key_paths
from .columns import denotes_field, is_text_column
from .json_stream import JsonStream
from .xml_feeds import describes_app

_LIST_KEYS = ("reviews", "data", "results", "items")  # in order of precedence
_FEED_PATH = ("feed", "entry")
_INSPECTED_ITEM_COUNT = 5
_MAX_DEPTH = 16
_CONTAINER_TYPES = frozenset({list, dict})


def iterate_reviews(value: object, text_column: str | None, depth: int = 0) -> Iterator[object]:
    """Yields `value` if it is a review, and otherwise those of the lists in it.

    Args:
        text_column: The text's name in `--columns`.
    """
    if isinstance(value, list) and depth == 0:
        for item in value:
            yield from iterate_reviews(item, text_column, 1)
    elif isinstance(value, dict) and (paths := _find_list_paths(value, text_column, depth)):
        for path in paths:
            items = get_value(value, path)
            yield from _iterate_items(items if isinstance(items, list) else [items], value, path, text_column, depth)
    else:
        yield value


def read_outline(document: JsonStream, depth: int = 0) -> object:
    """The next value of `document`, with each of its lists truncated, so that it takes little memory."""
    if document.peek_character() == "[":
        return [item for index, item in enumerate(document.iterate_array()) if index < _INSPECTED_ITEM_COUNT]
    if document.peek_character() == "{" and depth < _MAX_DEPTH:
        return {key: read_outline(document, depth + 1) for key in document.iterate_keys()}
    return document.decode_value()


def stream_reviews(document: JsonStream, outline: Row, text_column: str | None) -> Iterator[object]:
    """As `iterate_reviews`, for a `document` that is an object. `outline` is from `read_outline`."""
    paths = _find_list_paths(outline, text_column, 0)

    def iterate_object(prefix: KeyPath) -> Iterator[object]:
        for key in document.iterate_keys():
            path = (*prefix, key)
            if path in paths and document.peek_character() == "[":
                yield from _iterate_items(document.iterate_array(), outline, path, text_column, 0)
            elif any(other[: len(path)] == path for other in paths) and document.peek_character() == "{":
                yield from iterate_object(path)
            else:
                read_outline(document)

    return iterate_object(()) if paths else iter([document.decode_value()])


def _iterate_items(
    items: Iterable[object], wrapper: Row, path: KeyPath, text_column: str | None, depth: int
) -> Iterator[object]:
    """The reviews of the list at `path` in `wrapper`. They inherit the product and customer ids around that list."""
    ids: dict[str, object] = {}
    for length in range(len(path)):
        parent = get_value(wrapper, path[:length]) if length else wrapper
        assert isinstance(parent, dict)
        for key_path in iterate_key_paths(parent):
            if denotes_field(format_key_path(key_path), "customer_id", "product_id") and key_path[0] != path[length]:
                ids[key_path[0]] = parent[key_path[0]]
    if path == _FEED_PATH:  # its author is the store
        entries = (item for item in items if not (isinstance(item, dict) and describes_app(item)))
        ids, items = {}, map(_convert_feed_value, entries)
    for item in items:
        if path[-1] == "products" and isinstance(item, dict) and _find_list_paths(item, text_column, 1):
            item = {("product_id" if key == "id" else key): value for key, value in item.items()}
        for review in iterate_reviews(item, text_column, depth + len(path)):
            yield ids | review if ids and isinstance(review, dict) else review


def _find_list_paths(value: Row, text_column: str | None, depth: int) -> list[KeyPath]:
    """The paths of the lists of reviews in `value`, or none if it is itself a review."""
    if _CONTAINER_TYPES.isdisjoint(map(type, value.values())) or depth >= _MAX_DEPTH:
        return []
    containers = {
        key: item for key, item in value.items() if type(item) in _CONTAINER_TYPES and key not in HISTORY_FIELDS
    }
    if depth == 0 and get_value(value, _FEED_PATH) is not None:
        return [_FEED_PATH]
    known_keys = [key for key, item in containers.items() if type(item) is list and key.lower() in _LIST_KEYS]
    best_key = min(known_keys, key=lambda key: _LIST_KEYS.index(key.lower()), default="")
    # Beside a list named "reviews", a "description" is the product's. Beside any other, a text is a review's.
    if best_key.lower() == "reviews":
        return [(best_key,)]
    if any(isinstance(item, str) and is_text_column(name, text_column) for name, item in value.items()):
        return []
    if best_key and depth == 0:
        return [(best_key,)]
    paths: list[KeyPath] = []
    for key, item in containers.items():
        if isinstance(item, dict):
            paths += [(key, *path) for path in _find_list_paths(item, text_column, depth + 1)]
        elif isinstance(item, list) and _holds_reviews(item, text_column, depth + 1):
            paths.append((key,))
    return paths


def _holds_reviews(items: list[object], text_column: str | None, depth: int) -> bool:
    """Whether one of the first `items` wraps reviews, or has a text and a rating or a title, as no reply has."""
    for item in islice(items, _INSPECTED_ITEM_COUNT):
        if isinstance(item, dict):
            names = list(map(format_key_path, iterate_key_paths(item)))
            has_target = any(denotes_field(name, "rating", "summary") for name in names)
            has_text = any(is_text_column(name, text_column) for name in names)
            if (has_text and (has_target or text_column)) or _find_list_paths(item, text_column, depth):
                return True
    return False


def _convert_feed_value(value: object) -> object:
    """The App Store's JSON is converted from XML: each key may have a prefix, and each text is under "label"."""
    if not isinstance(value, dict):
        return value
    if value.keys() <= {"label", "attributes"}:
        return value.get("label")
    return {key.rpartition(":")[2]: _convert_feed_value(item) for key, item in value.items() if key != "label"}
