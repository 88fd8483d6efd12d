"""`hhrrs report`."""

from pathlib import Path
from typing import get_type_hints

from ..data.overwriting import check_predictions_path
from ..data.read_options import ReadOptions
from ..evaluation.inference import InferenceOptions, Predictor
from ..report.options import ReportOptions
from ..report.runner import check_report_path, create_report, write_report
from ..runtime.logging import log_message
from .flags import Parser, create_dataclass


def run(argv: list[str]) -> None:
    parser = Parser("report")
    parser.add_model_argument()
    parser.add_data_argument()
    parser.add_argument("--output", type=Path, required=True, help="An .html or .json file.")
    parser.add_fields(ReportOptions, ReadOptions)
    parser.add_flag("dtype", get_type_hints(InferenceOptions)["dtype"], "As in hhrrs summarize.", "float32")
    parser.add_flag("trust_remote_code", bool, "Run the code of a subclass's checkpoint.")
    args = parser.parse_args(argv)

    check_report_path(args.output)
    check_predictions_path(args.output, [args.data], args.model)
    read_options, options = create_dataclass(ReadOptions, args), create_dataclass(ReportOptions, args)
    model = Predictor(create_dataclass(InferenceOptions, args)).model
    write_report(create_report(model, args.data, read_options, options), args.output)
    log_message(f"The report is in {args.output}.")
