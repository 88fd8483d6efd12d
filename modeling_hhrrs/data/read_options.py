"""The options of the reader."""

from dataclasses import dataclass, field
from typing import Literal

from ..reviews import UserInputError
from .columns import format_columns, parse_columns


@dataclass
class ReadOptions:
    """What the reader cannot infer from a file. Each field with a "help" is a command-line flag."""

    columns: str = field(
        default="", metadata={"help": "Columns that are not recognised, as text=Body,summary=Heading."}
    )
    date_order: Literal["dmy", "mdy"] | None = field(
        default=None, metadata={"help": "Day first or month first, where no date in the file shows which."}
    )
    rating_scale: int | None = field(
        default=None, metadata={"help": "The highest rating. By default 5 or 10, whichever the data fit."}
    )
    encoding: str | None = field(
        default=None,
        metadata={"help": "The encoding of text files without a byte order mark, such as cp1252. By default UTF-8."},
    )
    round_ratings: bool = field(
        default=False, metadata={"help": "Round fractional ratings, such as 8.7, to the nearest integer."}
    )
    store: str | None = field(
        default=None,
        metadata={"help": "The server's SQLite file of posted, deleted and erased reviews. Only a server changes it."},
    )
    alias_columns: tuple[str, ...] = ()  # further columns whose values become a review's `customer_aliases`
    needs_summaries: bool = False  # refuses a file whose summaries may be in another column than the one that is read
    columns_are_hints: bool = False  # `columns` were passed for another file, so they apply only where they exist
    model_columns: str | None = None  # a model's `config.data_columns`; they too apply only where they exist

    def __post_init__(self) -> None:
        if self.date_order not in ("dmy", "mdy", None):
            raise UserInputError(f"date_order must be 'dmy' or 'mdy', got {self.date_order!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserInputError(f"encoding must be a text encoding such as cp1252, got {self.encoding!r}.") from None

    def merge_columns(self) -> str | None:
        """The value for `config.data_columns`: `model_columns`, overridden by `columns`."""
        return format_columns(parse_columns(self.model_columns or "") | parse_columns(self.columns)) or None

    def get_named_columns(self) -> dict[str, str]:
        """The mapping of `merge_columns`, whose names help to locate a file's header."""
        return parse_columns(self.merge_columns() or "")
