"""`hhrrs app`: `hhrrs serve` with the page."""

from .flags import Parser
from .serve import parse_and_serve

DEFAULT_PORT = 7860


def run(argv: list[str]) -> None:
    parser = Parser("app")
    parser.set_defaults(port=DEFAULT_PORT)
    parse_and_serve(parser, argv, include_page=True)
