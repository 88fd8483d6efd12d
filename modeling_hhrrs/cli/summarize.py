"""`hhrrs summarize`."""

from ..data.read_options import ReadOptions
from ..evaluation.inference import InferenceOptions
from ..evaluation.summarization import SummarizationJob, run_summarization
from .flags import Parser, create_dataclass


def run(argv: list[str]) -> None:
    parser = Parser("summarize")
    parser.add_model_argument()
    parser.add_data_argument()
    parser.add_fields(SummarizationJob, InferenceOptions, ReadOptions)
    args = parser.parse_args(argv)

    inference, read_options = create_dataclass(InferenceOptions, args), create_dataclass(ReadOptions, args)
    run_summarization(create_dataclass(SummarizationJob, args, inference=inference, read_options=read_options))
