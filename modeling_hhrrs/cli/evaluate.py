"""`hhrrs evaluate`."""

from ..data.read_options import ReadOptions
from ..evaluation.inference import InferenceOptions
from ..evaluation.runner import EvaluationJob, run_evaluation
from .flags import Parser, create_dataclass, print_json


def run(argv: list[str]) -> None:
    parser = Parser("evaluate", epilog="In place of MODEL, a file of any system's predictions for DATA can be scored.")
    parser.add_model_argument()
    parser.add_data_argument()
    parser.add_fields(EvaluationJob, InferenceOptions, ReadOptions)
    args = parser.parse_args(argv)

    inference, read_options = create_dataclass(InferenceOptions, args), create_dataclass(ReadOptions, args)
    report = run_evaluation(create_dataclass(EvaluationJob, args, inference=inference, read_options=read_options))
    if report is not None:
        print_json(report)
