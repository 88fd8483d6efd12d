"""Reversible escaping of the CSV cells that a spreadsheet would evaluate as formulas."""

import re
from collections.abc import Collection

# A signed number is not a formula. Leading apostrophes are matched so that an escaped cell is escaped again.
_FORMULA = re.compile(r"'*+(?![+-]?\d+([.,]\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def is_escaped_file(header: Collection[str]) -> bool:
    """Whether the file is a command's output. In any other file, a leading apostrophe is part of the text."""
    return "predicted_summary" in header
