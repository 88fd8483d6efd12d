"""Times HHRRS and other systems on the same reviews, precision, batch size, beams and output length.

python benchmarks/speed.py [--tasks train summarize] [--systems bart hhrrs] [--data DIRECTORY --backbone MODEL]

It takes the GPU if there is one. By default it needs no download: reviews and weights are generated. Each system runs
in a process of its own, with the allocator settings of the `hhrrs` commands. Its first pass, which includes
compilation and graph capture, is reported separately from the median of the further ones.
"""

import argparse
import gc
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import systems
import torch
import transformers
import workload

from modeling_hhrrs import ReviewTable, load_reviews
from modeling_hhrrs.runtime.memory import retain_freed_memory

TRAINING_SYSTEMS = ["bart", "hhrrs", "bart-compiled", "hhrrs-no-graphs", "hhrrs-paper"]
SYSTEMS = {
    "train": TRAINING_SYSTEMS,
    "summarize": [*TRAINING_SYSTEMS, "hhrrs-generate", "hhrrs-int8", "ctranslate2-int8"],
}
# For each task and batch size, the number of reviews in one pass.
if systems.HAS_GPU:
    DEFAULT_SYSTEMS = ["bart", "hhrrs", "bart-compiled"]
    REVIEW_COUNTS = {"train": {16: 1600, 256: 12_800}, "summarize": {1: 40, 16: 512, 256: 2048}}
else:
    DEFAULT_SYSTEMS = ["bart", "hhrrs", "hhrrs-int8", "ctranslate2-int8"]
    REVIEW_COUNTS = {"train": {16: 128}, "summarize": {1: 20, 16: 128}}


def time_system(task: str, system: str, args: argparse.Namespace) -> Iterator[dict[str, object]]:
    retain_freed_memory()
    transformers.logging.set_verbosity_error()
    if system.startswith("bart"):  # it builds a plan for each new shape; HHRRS avoids it by itself
        torch.backends.cuda.enable_cudnn_sdp(False)
    training_reviews = load_reviews(args.data, "train")
    reviews = [
        row for row in load_reviews(args.data, "train" if task == "train" else "test").to_list() if row["summary"]
    ]
    for batch_size in args.batch_sizes or REVIEW_COUNTS[task]:
        count = args.review_count or REVIEW_COUNTS[task].get(batch_size, 25 * batch_size)
        history = ReviewTable(training_reviews if system.startswith("hhrrs") else ())
        if task == "train":
            count, timer = len(reviews[:count]), systems.EpochTimer()
            trainer = systems.create_trainer(system, reviews[:count], history, batch_size, args)
            trainer.add_callback(timer)
            trainer.train()
            seconds = timer.seconds
            del trainer
        else:
            count = min(count, len(reviews) // (args.repeats + 1))
            summarize, seconds = systems.create_summarizer(system, history, batch_size, args), []
            for index in range(args.repeats + 1):  # each pass has reviews that the system has not seen
                pass_reviews, start_time = reviews[index * count : (index + 1) * count], systems.read_clock()
                for call_reviews in [[review] for review in pass_reviews] if batch_size == 1 else [pass_reviews]:
                    summarize(call_reviews)
                seconds.append(systems.read_clock() - start_time)
            del summarize
        row = {"task": task, "batch_size": batch_size, "system": system, "reviews": count}
        row |= {"per_second": count / statistics.median(seconds[1:]), "first_pass_per_second": count / seconds[0]}
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if systems.HAS_GPU:
            peak_bytes = torch.cuda.max_memory_reserved()
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        yield row | {"peak_gb": peak_bytes / 1e9, "seconds": [round(value, 3) for value in seconds]}


def describe_run(args: argparse.Namespace) -> dict[str, object]:
    capability = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name() if systems.HAS_GPU else capability,
        "dtype": args.dtype,
        "data": Path(args.data).name if args.data else "generated",
        "summary_length": args.summary_length,
        **{name: version(name) for name in ("torch", "transformers")},
    }


def run_worker(task: str, system: str, timeout: float | None, args: argparse.Namespace) -> list[dict[str, object]]:
    """The system's rows. Where it fails or exceeds the timeout, the last row says so."""
    paths = ["--data", args.data, "--backbone", args.backbone, "--directory", args.directory]
    command = [sys.executable, *sys.argv, *paths, "--worker", task, system]
    with tempfile.TemporaryFile("w+") as output:
        try:
            status = subprocess.run(command, stdout=output, timeout=timeout).returncode
            error = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            error = f"timeout after {timeout:.0f} s"
        output.seek(0)
        rows = [json.loads(line) for line in output if line.startswith('{"task"')]
    return [*rows, {"task": task, "system": system, "error": error}] if error else rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=list(SYSTEMS), default=list(SYSTEMS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS["summarize"], default=DEFAULT_SYSTEMS)
    parser.add_argument("--data", help="A directory with a train and a test split.")
    parser.add_argument("--backbone", help="A BART, such as facebook/bart-base.")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16" if systems.HAS_GPU else "float32"
    )
    parser.add_argument("--batch_sizes", nargs="+", type=int, help="1 is a call for each review.")
    parser.add_argument("--review_count", type=int, help="The reviews in one pass.")
    parser.add_argument("--summary_length", type=int, default=7, help="In tokens.")
    parser.add_argument("--repeats", type=int, default=3 if systems.HAS_GPU else 1, help="Passes after the first.")
    parser.add_argument("--timeout", type=float, default=570 if systems.HAS_GPU else None, help="In seconds, for all.")
    parser.add_argument("--output", type=Path, help="The file to append to. By default, one in benchmarks/results/.")
    parser.add_argument("--directory", help=argparse.SUPPRESS)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        for row in time_system(*args.worker, args):
            print(json.dumps(row), flush=True)
        return

    description, bart_rates, start_time = describe_run(args), {}, time.monotonic()
    output = args.output or Path(__file__).parent / "results" / f"speed-{systems.DEVICE}.jsonl"
    with tempfile.TemporaryDirectory() as args.directory, output.open("a") as results:
        if args.data is None:
            args.data = f"{args.directory}/reviews"
            workload.write_corpus(Path(args.data), train_count=25_600, test_count=8192)
        if args.backbone is None:
            args.backbone = f"{args.directory}/bart"
            workload.write_backbone(Path(args.backbone), list(load_reviews(args.data, "train")["text"]))
        names = sorted(args.systems, key=SYSTEMS["summarize"].index)
        jobs = [(task, system) for system in names for task in args.tasks if system in SYSTEMS[task]]
        for job in jobs:
            # Each job but the last leaves half of the remaining time to the others.
            timeout = args.timeout and (start_time + args.timeout - time.monotonic()) / (1 if job == jobs[-1] else 2)
            for row in run_worker(*job, timeout, args):
                key = (row["task"], row.get("batch_size"))
                if row["system"] == "bart" and "per_second" in row:
                    bart_rates[key] = row["per_second"]
                if key in bart_rates:
                    row["times_bart"] = row["per_second"] / bart_rates[key]
                rounded = {name: round(value, 2) if isinstance(value, float) else value for name, value in row.items()}
                print(json.dumps(rounded), flush=True)
                print(json.dumps(rounded | description), file=results, flush=True)


if __name__ == "__main__":
    main()
