import asyncio
import threading
import time

import pytest

from modeling_hhrrs.serving import batcher as batcher_module
from modeling_hhrrs.serving.batcher import Batcher, QueueFullError


class MockPipeline:
    """Predicts `scale` divided by each text's number, and records the batches."""

    def __init__(self, batch_size=32, batch_seconds=0.0):
        self.batch_size = batch_size
        self.batch_seconds = batch_seconds
        self.batches = []
        self.released = threading.Event()

    def get_batch_size(self, **options):
        return self.batch_size

    def preprocess(self, review, use_rating):
        return {"text": review}

    def __call__(self, reviews, scale=1):
        self.batches.append([review["text"] for review in reviews])
        assert self.released.wait(60)
        time.sleep(self.batch_seconds)
        return [scale / int(review["text"]) for review in reviews]


def run_scenario(pipeline, scenario, max_queue_size=128):
    async def run_with_worker():
        batcher = Batcher(pipeline, max_queue_size)
        worker = asyncio.create_task(batcher.run_worker())
        try:
            return await asyncio.wait_for(scenario(batcher), 60)
        finally:
            worker.cancel()

    return asyncio.run(run_with_worker())


async def enqueue_request(batcher, reviews, **options):
    """A task for the request, once it is queued behind the batch of `occupy_model`."""
    task = asyncio.create_task(batcher.predict(reviews, **options))
    expected_size = len(batcher._queue) + len(reviews)
    while len(batcher._queue) < expected_size:
        await asyncio.sleep(0.001)
    return task


async def occupy_model(batcher):
    task = asyncio.create_task(batcher.predict(["1"]))
    while not batcher.pipeline.batches:
        await asyncio.sleep(0.001)
    return task


def test_only_requests_with_equal_options_share_a_batch():
    async def scenario(batcher):
        tasks = [await occupy_model(batcher)]
        for text, scale in ("2", 8), ("4", 16), ("8", 8):
            tasks.append(await enqueue_request(batcher, [text], scale=scale))
        pipeline.released.set()
        return await asyncio.gather(*tasks)

    pipeline = MockPipeline()
    assert run_scenario(pipeline, scenario) == [[1], [4], [4], [1]]
    assert pipeline.batches == [["1"], ["2", "8"], ["4"]]


def test_model_error_fails_only_the_request_that_caused_it():
    async def scenario(batcher):
        tasks = [await occupy_model(batcher)]
        tasks += [await enqueue_request(batcher, texts) for texts in (["2", "4"], ["0", "5"])]
        pipeline.released.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    pipeline = MockPipeline()
    _, valid, invalid = run_scenario(pipeline, scenario)
    assert valid == [0.5, 0.25] and isinstance(invalid, ZeroDivisionError)


def test_request_larger_than_the_queue_and_the_batch_keeps_its_order():
    pipeline = MockPipeline(batch_size=2)
    pipeline.released.set()
    predictions = run_scenario(pipeline, lambda batcher: batcher.predict(["100", "1", "10", "2"]), max_queue_size=1)
    assert predictions == [0.01, 1, 0.1, 0.5]
    assert pipeline.batches == [["1", "2"], ["10", "100"]]


def test_cancellation_drops_a_requests_remaining_batches_and_frees_the_queue():
    async def scenario(batcher):
        task = asyncio.create_task(batcher.predict(["1", "2", "3", "4"]))
        while not pipeline.batches:
            await asyncio.sleep(0.001)
        with pytest.raises(QueueFullError):
            await batcher.predict(["5"])
        task.cancel()
        await asyncio.wait([task])
        pipeline.released.set()
        await batcher.predict(["5"])

    pipeline = MockPipeline(batch_size=2)
    run_scenario(pipeline, scenario, max_queue_size=4)
    assert pipeline.batches == [["1", "2"], ["5"]]


def test_closed_loop_clients_converge_on_one_full_batch(monkeypatch):
    async def send_requests(batcher, client_index):
        await asyncio.sleep(0.002 * client_index)
        while len(pipeline.batches) < 5:
            await batcher.predict(["1"])
            await asyncio.sleep(0.001 * client_index)  # a network round trip

    async def scenario(batcher):
        await asyncio.gather(*(send_requests(batcher, index) for index in range(16)))

    monkeypatch.setattr(batcher_module, "BATCH_TIMEOUT_FRACTION", 20)  # the margin for a busy machine
    pipeline = MockPipeline(batch_seconds=0.05)
    pipeline.released.set()
    run_scenario(pipeline, scenario)
    assert [len(batch) for batch in pipeline.batches[3:5]] == [16, 16]


def test_single_client_never_waits_for_the_batch_timeout(monkeypatch):
    async def scenario(batcher):
        return [await batcher.predict(["1"]) for _ in range(3)]

    monkeypatch.setattr(batcher_module, "MIN_BATCH_TIMEOUT_SECONDS", 3600)
    pipeline = MockPipeline()
    pipeline.released.set()
    assert run_scenario(pipeline, scenario) == [[1]] * 3
