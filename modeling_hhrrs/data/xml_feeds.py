"""Streams the reviews of an XML document, such as Google Merchant's product review feed or an Atom feed."""

from collections.abc import Collection, Iterator
from typing import IO
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from ..reviews import UserInputError
from .columns import denotes_field, match_part_name

_REVIEW_TAGS = ("review", "entry")
# These are reviews too, unless they contain one.
_GENERIC_TAGS = ("item", "row", "record")
_APP_STORE_NAMESPACE = "{http://itunes.apple.com/rss}"
_MAX_DEPTH = 32


class _LimitedStream:
    """Refuses to read more than `limit` bytes between two resets of `byte_count`."""

    def __init__(self, stream: IO[bytes] | IO[str], limit: int) -> None:
        self._stream, self._limit = stream, limit
        self.byte_count = 0

    def read(self, size: int) -> bytes | str:
        self.byte_count += size
        if self.byte_count > self._limit:
            raise UserInputError(f"an XML element is over the limit of {self._limit:,} bytes")
        return self._stream.read(size)


def iterate_xml_reviews(stream: IO[bytes] | IO[str], max_review_size: int) -> Iterator[dict[str, object]]:
    """Yields each review element as a row, in memory that `max_review_size` bytes bound."""
    limited_stream = _LimitedStream(stream, max_review_size)
    ancestors: list[Element] = []
    tags: list[str] = []
    wrapper_depth = 0  # this many of the ancestors contain a review
    try:
        for event, element in iterparse(limited_stream, ("start", "end")):
            if event == "start":
                ancestors.append(element)
                tags.append(_get_local_name(element).lower())
                if len(ancestors) > _MAX_DEPTH:
                    raise UserInputError(f"the XML is nested more than {_MAX_DEPTH} levels deep")
                continue
            ancestors.pop()
            tag, is_wrapper = tags.pop(), len(ancestors) < wrapper_depth
            wrapper_depth = min(wrapper_depth, len(ancestors))
            if any(other in _REVIEW_TAGS for other in tags):
                continue
            is_review = tag in (*_REVIEW_TAGS, *_GENERIC_TAGS) and len(element) > 0 and not is_wrapper
            if is_review:
                wrapper_depth = len(ancestors)
                if not describes_app([child.tag.replace(_APP_STORE_NAMESPACE, "im:") for child in element]):
                    yield _convert_review(element)
            if ancestors and (is_review or not any(other in _GENERIC_TAGS for other in tags[wrapper_depth:])):
                ancestors[-1].remove(element)
                limited_stream.byte_count = 0
    except DefusedXmlException:
        raise UserInputError("the XML declares an entity, which is not supported") from None
    except (ValueError, LookupError) as error:
        if "encoding" not in str(error):
            raise
        raise UserInputError(f"the XML's declared encoding cannot be read ({error}); pass it as --encoding") from None


def describes_app(names: Collection[str]) -> bool:
    """Whether an entry with these children is the one for the app itself, with which an App Store feed can begin."""
    return "im:rating" not in names and any(name.startswith("im:") for name in names)


def _get_local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _convert_review(review: Element) -> dict[str, object]:
    """The review's attributes and children, and each product id, which Google Merchant nests five levels deep."""
    row: dict[str, object] = {**review.attrib, **_convert_children(review)}
    for element in review.iter():
        name = _get_local_name(element)
        if not len(element) and denotes_field(name, "product_id"):
            row.setdefault(name, element.text)
    return row


def _convert_children(parent: Element) -> dict[str, object]:
    """Of a repeated element the first is kept: Atom has the content as text, and then again as HTML."""
    values: dict[str, object] = {}
    for child in parent:
        values.setdefault(_get_local_name(child), _convert_element(child))
    return values


def _convert_element(element: Element) -> object:
    if element.get("is_anonymous") in ("true", "1"):
        return None
    if len(element) and match_part_name(_get_local_name(element)):  # <pros> has a <pro> for each point
        return [child.text for child in element if child.text]
    if len(element) and not (element.text or "").strip() and element.get("type") != "xhtml":
        return _convert_children(element)
    text = " ".join(element.itertext()).strip()
    return f"{text}/{element.get('max')}" if text and "max" in element.attrib else text
