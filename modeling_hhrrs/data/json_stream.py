"""Incremental parsing of a JSON document, in memory bounded by the length of one review.

A large document must give the rows that `json.loads` gives for a small one. ijson does not: it refuses NaN, which
Python's `json.dump` writes, and its C backend replaces or refuses the lone surrogate of a truncated emoji.
"""

import json
import re
from collections.abc import Iterator
from typing import IO

from ..reviews import UserInputError

_CHUNK_LENGTH = 1 << 16
_NON_WHITESPACE = re.compile(r"[^ \t\r\n]")
# A token that crosses the end of the buffer, such as "-Infinity" or "\ud83d\ude00", starts within this distance.
_MAX_TOKEN_LENGTH = 16


class JsonStream:
    """Decodes the items of a document's outer arrays and objects one at a time, with `json.JSONDecoder`."""

    def __init__(self, stream: IO[str], max_value_length: int) -> None:
        self._stream = stream
        self._max_value_length = max_value_length
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._offset = 0
        self._discarded_line_count = 0

    def peek_character(self) -> str:
        """Returns the next character after any whitespace, or "" at the end of the document."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            self._offset = len(self._buffer)
            if not self._read_chunk():
                return ""
        self._offset = match.start()
        return match[0]

    def decode_value(self) -> object:
        self.peek_character()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_incomplete = error.msg.startswith("Unterminated string") or self._is_near_end(error.pos)
                if not (is_incomplete and self._read_chunk()):
                    raise self._create_error(f"is not valid JSON ({error.msg})", error.pos) from None
            except RecursionError:
                raise self._create_error("is nested too deeply", self._offset) from None
            else:
                # A number at the end of the buffer may continue in the next chunk.
                if not (isinstance(value, int | float) and self._is_near_end(end) and self._read_chunk()):
                    self._offset = end
                    return value

    def iterate_array(self) -> Iterator[object]:
        for _ in self._iterate_items("[", "]"):
            yield self.decode_value()

    def iterate_keys(self) -> Iterator[str]:
        """Yields the keys of an object. The caller must consume each key's value before it takes the next key."""
        for _ in self._iterate_items("{", "}"):
            if not isinstance(key := self.decode_value(), str):
                raise self._create_error("is not valid JSON (Expecting property name)", self._offset)
            self._consume_delimiter(":")
            yield key

    def check_end(self) -> None:
        if self.peek_character():
            raise self._create_error("is not valid JSON (Extra data)", self._offset)

    def _iterate_items(self, opening: str, closing: str) -> Iterator[None]:
        self._consume_delimiter(opening)
        if self.peek_character() != closing:
            yield
            while self.peek_character() != closing:
                self._consume_delimiter(",")
                yield
        self._consume_delimiter(closing)

    def _consume_delimiter(self, delimiter: str) -> None:
        if self.peek_character() != delimiter:
            raise self._create_error(f"is not valid JSON (Expecting {delimiter!r} delimiter)", self._offset)
        self._offset += 1

    def _is_near_end(self, offset: int) -> bool:
        return offset >= len(self._buffer) - _MAX_TOKEN_LENGTH

    def _read_chunk(self) -> bool:
        """At least doubles the unread part of the buffer, so that decoding it again takes linear time in total."""
        unread_length = len(self._buffer) - self._offset
        if unread_length >= self._max_value_length:
            raise self._create_error(
                f"has a value over the limit of {self._max_value_length:,} characters", self._offset
            )
        chunk = self._stream.read(min(max(unread_length, _CHUNK_LENGTH), self._max_value_length - unread_length))
        if chunk:
            self._discarded_line_count += self._buffer.count("\n", 0, self._offset)
            self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return bool(chunk)

    def _create_error(self, problem: str, offset: int) -> UserInputError:
        line_number = self._discarded_line_count + self._buffer.count("\n", 0, offset) + 1
        return UserInputError(f"line {line_number} {problem}")
