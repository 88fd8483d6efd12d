"""`hhrrs serve`."""

from ..data.read_options import ReadOptions
from ..evaluation.inference import InferenceOptions
from ..report.options import ReportOptions
from ..serving.server import ServerOptions, run_server
from .flags import Parser, create_dataclass


def run(argv: list[str]) -> None:
    parse_and_serve(Parser("serve"), argv, include_page=False)


def parse_and_serve(parser: Parser, argv: list[str], include_page: bool) -> None:
    parser.add_model_argument()
    parser.add_fields(ServerOptions, InferenceOptions, ReadOptions, ReportOptions)
    args = parser.parse_args(argv)
    run_server(
        create_dataclass(ServerOptions, args, include_page=include_page),
        create_dataclass(InferenceOptions, args),
        create_dataclass(ReadOptions, args),
        create_dataclass(ReportOptions, args),
    )
