"""The first rows of a file, by which its columns are matched."""

from collections.abc import Mapping, Sequence

from ..reviews import FieldName
from .column_values import KeyPath, Row, format_key_path, get_value, is_missing, iterate_key_paths
from .columns import JOIN_SEPARATOR, denotes_field, match_part_name, normalize_name
from .text_parts import TextPart, join_parts

_MAX_LISTED_COLUMNS = 100


class Sample:
    """Rows by column. A nested column is named by its keys, joined with dots, and a joined text "pros+cons"."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        paths = dict.fromkeys(path for row in rows for path in iterate_key_paths(row))
        self.paths: dict[str, KeyPath] = {format_key_path(path): path for path in paths}

    def get_values(self, name: str) -> list[object]:
        """One value for each row."""
        if name in self.paths:
            return [get_value(row, self.paths[name]) for row in self.rows]
        parts = self.get_text_parts(name)
        return [join_parts(row, parts) for row in self.rows]

    def get_present_values(self, name: str, field: FieldName) -> list[object]:
        return [value for value in self.get_values(name) if value is not None and not is_missing(value, field)]

    def find_column(self, name: str) -> str | None:
        """The column with this name or else, if it is unique, the one that differs in letter case and separators."""
        if name in self.paths:
            return name
        if JOIN_SEPARATOR in name:
            parts = [self.find_column(part.strip()) for part in name.split(JOIN_SEPARATOR)]
            if all(parts):
                return JOIN_SEPARATOR.join(dict.fromkeys(map(str, parts)))
        normalized = normalize_name(name)
        matches = [column for column in self.paths if normalize_name(column) == normalized]
        return matches[0] if len(matches) == 1 else None

    def split_column(self, name: str) -> list[str]:
        """The columns that a result of `find_column` consists of."""
        return [name] if name in self.paths else name.split(JOIN_SEPARATOR)

    def get_first_path(self, name: str) -> KeyPath:
        """The path of the column `name` or, for a joined text, that of its first part."""
        return self.paths[self.split_column(name)[0]]

    def get_text_parts(self, name: str) -> list[TextPart]:
        """The parts of a joined text. Each is labelled by its column, unless that is named like a review's text."""
        parts = []
        for column in self.split_column(name):
            word = match_part_name(column)
            label = word.capitalize() if word else column
            parts.append(TextPart(self.paths[column], None if denotes_field(column, "text") else label))
        return parts

    def list_unused_columns(self, columns: Mapping[str, str]) -> list[str]:
        """The columns that are not among the values of `columns`, nor a part of one."""
        used_names = {part for name in columns.values() for part in self.split_column(name)}
        return [name for name in self.paths if name not in used_names]

    def format_names(self) -> str:
        names = list(self.paths)
        listed = ", ".join(map(repr, names[:_MAX_LISTED_COLUMNS]))
        omitted_count = len(names) - _MAX_LISTED_COLUMNS
        return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed
