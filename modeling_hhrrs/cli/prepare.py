"""`hhrrs prepare`."""

from pathlib import Path

from ..data.coverage import count_frequent_customers, count_reviews_with_history
from ..data.overwriting import check_data_not_overwritten
from ..data.preparation import check_prepared_directory, list_prepared_files, prepare_data, write_prepared
from ..data.read_options import ReadOptions
from ..data.splits import Split
from ..runtime.logging import log_message
from .flags import Parser, create_dataclass, print_json


def run(argv: list[str]) -> None:
    parser = Parser("prepare")
    parser.add_data_argument()
    parser.add_argument("--output_dir", type=Path, required=True, help="The directory of the three Parquet files.")
    parser.add_fields(ReadOptions, Split)
    args = parser.parse_args(argv)

    check_prepared_directory(args.output_dir)
    check_data_not_overwritten(list_prepared_files(args.output_dir), [args.data])
    options, rule = create_dataclass(ReadOptions, args), create_dataclass(Split, args)
    prepared = prepare_data(args.data, options, rule, required=("text", "summary"))
    write_prepared(prepared, args.output_dir)
    print_json(
        {
            **prepared.report,
            "with_history": count_reviews_with_history(prepared.splits),
            "most_frequent_customers": count_frequent_customers(prepared.splits, customer_count=5),
        }
    )
    for warning in prepared.report["warnings"]:
        log_message(warning)
