"""Latency and throughput of `hhrrs serve` on loopback, beside the pipeline's own rate, and then under overload.

python benchmarks/serving.py MODEL DATA_DIRECTORY

Prints one line of JSON for each phase. Resident memory is reported on Linux only.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modeling_hhrrs import ReviewTable, load_reviews
from modeling_hhrrs.evaluation.inference import InferenceOptions, Predictor
from modeling_hhrrs.reviews import Prediction, Review

CLIENT_COUNTS = (1, 16, 64)
REQUESTS_PER_SINGLE_CLIENT = 32
OVERLOAD_FACTOR = 10
MEMORY_INTERVAL_SECONDS = 5


class Case(NamedTuple):
    review: Review
    expected: Prediction  # the pipeline's


class Result(NamedTuple):
    status: int
    seconds: float
    is_correct: bool


@contextmanager
def start_server(model: str, history_path: Path) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "modeling_hhrrs", "serve", model, "--history", str(history_path), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.terminate()


def wait_for_port(server: subprocess.Popen[str]) -> int:
    assert server.stderr is not None
    for line in server.stderr:
        sys.stderr.write(line)
        if line.startswith("Serving on"):
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            return int(line.rpartition(":")[2])
    raise RuntimeError("The server exited before it was ready.")


async def send_request(port: int, route: str, body: bytes = b"") -> tuple[int, bytes]:
    """One request on a new connection. An HTTP library would take CPU time from the server under overload."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    response = await reader.read()
    writer.close()
    return int(response.split(maxsplit=2)[1]), response.partition(b"\r\n\r\n")[2]


async def request_summary(port: int, case: Case) -> Result:
    start_time = time.perf_counter()
    status, body = await send_request(port, "POST /summarize", json.dumps(case.review, default=str).encode())
    seconds = time.perf_counter() - start_time
    return Result(status, seconds, status == 200 and is_same_prediction(json.loads(body), case.expected))


def is_same_prediction(actual: Prediction, expected: Prediction) -> bool:
    scores = [prediction["rating_scores"] or [] for prediction in (actual, expected)]
    return actual["summary"] == expected["summary"] and np.allclose(*scores, atol=1e-4)


async def get_resident_megabytes(port: int) -> int | None:
    _, body = await send_request(port, "GET /metrics")
    match = re.search(rb"^process_resident_memory_bytes (\S+)", body, re.M)
    return round(float(match[1]) / 1e6) if match else None


def compute_percentiles(results: list[Result], prefix: str = "") -> dict[str, float | None]:
    seconds = [result.seconds for result in results]
    return {
        f"{prefix}p{percent}_seconds": round(float(np.percentile(seconds, percent)), 4) if seconds else None
        for percent in (50, 99)
    }


async def measure_closed_loop(port: int, cases: list[Case], client_count: int) -> dict[str, float | None]:
    """Each client sends its next request as soon as it has a response."""
    remaining_cases, results = iter(cases), []

    async def run_client() -> None:
        for case in remaining_cases:
            results.append(await request_summary(port, case))

    start_time = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return {
        "clients": client_count,
        "requests": len(results),
        "correct": sum(result.is_correct for result in results),
        "per_second": round(len(results) / (time.perf_counter() - start_time), 2),
        **compute_percentiles(results),
    }


async def measure_overload(port: int, cases: list[Case], rate: float, duration_seconds: float) -> dict[str, object]:
    """Sends `rate` requests a second regardless of the responses, and waits for the queue to drain."""
    resident_megabytes = []

    async def sample_memory() -> None:
        while True:
            resident_megabytes.append(await get_resident_megabytes(port))
            await asyncio.sleep(MEMORY_INTERVAL_SECONDS)

    sampler, rng, tasks = asyncio.create_task(sample_memory()), random.Random(0), []
    start_time = time.perf_counter()
    for index in range(round(rate * duration_seconds)):
        await asyncio.sleep(start_time + index / rate - time.perf_counter())
        tasks.append(asyncio.create_task(request_summary(port, rng.choice(cases))))
    offered_rate = len(tasks) / (time.perf_counter() - start_time)
    results = await asyncio.gather(*tasks)
    sampler.cancel()
    accepted, rejected = ([result for result in results if result.status == status] for status in (200, 503))
    return {
        "offered_per_second": round(offered_rate, 2),
        "requests": len(results),
        "accepted": len(accepted),
        "correct": sum(result.is_correct for result in accepted),
        "rejected": len(rejected),
        "per_second": round(len(accepted) / (time.perf_counter() - start_time), 2),
        **compute_percentiles(accepted, "accepted_"),
        **compute_percentiles(rejected, "rejected_"),
        f"resident_megabytes_every_{MEMORY_INTERVAL_SECONDS}_seconds": resident_megabytes,
    }


def print_phase(name: str, **metrics: object) -> None:
    print(json.dumps({"phase": name, **metrics}), flush=True)


async def measure_server(port: int, cases: list[Case], pipeline_rate: float, overload_seconds: float) -> None:
    await measure_closed_loop(port, cases[:4], 4)  # warm-up
    max_rate = 0.0
    for client_count in CLIENT_COUNTS:
        metrics = await measure_closed_loop(port, cases[: REQUESTS_PER_SINGLE_CLIENT * client_count], client_count)
        rate = metrics["per_second"] or 0.0
        max_rate = max(max_rate, rate)
        print_phase("closed_loop", **metrics, fraction_of_pipeline=round(rate / pipeline_rate, 2))
    print_phase("overload", **await measure_overload(port, cases, OVERLOAD_FACTOR * max_rate, overload_seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="A directory with train.parquet and test.parquet.")
    parser.add_argument("--review_count", type=int, default=128)
    parser.add_argument("--overload_seconds", type=float, default=30)
    args = parser.parse_args()
    history_path = args.data / "train.parquet"

    with start_server(args.model, history_path) as server:
        reviews = load_reviews(args.data, "test").to_list()[: args.review_count]
        predictor = Predictor(InferenceOptions(args.model, history=str(history_path)))
        pipeline = predictor.create_pipeline(ReviewTable(predictor.read_history()[0]))
        port = wait_for_port(server)

        pipeline(reviews[:4])  # warm-up
        start_time = time.perf_counter()
        predictions = pipeline(reviews)
        pipeline_rate = len(reviews) / (time.perf_counter() - start_time)
        print_phase("pipeline", reviews=len(reviews), per_second=round(pipeline_rate, 2))
        asyncio.run(measure_server(port, list(map(Case, reviews, predictions)), pipeline_rate, args.overload_seconds))


if __name__ == "__main__":
    main()
