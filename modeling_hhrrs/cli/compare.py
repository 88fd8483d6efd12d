"""`hhrrs compare`."""

import json

from ..evaluation.prediction_files import format_rating_warning, read_predictions
from ..runtime.logging import log_message
from .flags import Parser


def run(argv: list[str]) -> None:
    parser = Parser("compare")
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="A file from evaluate --output. The first is the baseline."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON, not a Markdown table.")
    args = parser.parse_args(argv)

    from ..evaluation.significance import Scores, compare_systems, escape_markdown, format_markdown  # slow to import

    scores, warnings = {}, {}
    for path in args.runs:
        reviews, predictions = read_predictions(path)
        scores[path] = Scores.from_predictions(reviews, predictions)
        if warning := format_rating_warning(predictions, path):
            warnings[path] = warning
    table = compare_systems(scores)
    if args.json:
        for warning in warnings.values():
            log_message(warning)
        print(json.dumps(table | {path: {**table[path], "rating_used": True} for path in warnings}, indent=2))
    else:
        print(format_markdown(table), *map(escape_markdown, warnings.values()), sep="\n\n")
