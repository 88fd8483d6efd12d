"""Dynamic batching: one thread runs the model on the reviews that were queued while it was busy."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

from ..pipeline_hhrrs import HHRRSPipeline
from ..processing_hhrrs import RawReview
from ..reviews import Prediction, Review, UserInputError

# After a batch, the clients that it answered get this fraction of its duration to send their next request.
BATCH_TIMEOUT_FRACTION = 0.05
MIN_BATCH_TIMEOUT_SECONDS = 0.01

Input = TypeVar("Input")
Output = TypeVar("Output")


class QueueFullError(Exception):
    """The batcher holds `max_queue_size` reviews or more."""

    def __init__(self, retry_after_seconds: int) -> None:
        super().__init__(f"The queue is full. Retry after {retry_after_seconds} s.")
        self.retry_after_seconds = retry_after_seconds


@dataclass(eq=False)
class _QueueItem:
    review: Review
    options: Mapping[str, object]
    future: asyncio.Future[Prediction]


def map_reviews(function: Callable[[Input], Output], reviews: Sequence[Input]) -> list[Output]:
    """Applies `function` to each review of a request. An error names the review's position, counted from 1."""
    results = []
    for number, review in enumerate(reviews, 1):
        try:
            results.append(function(review))
        except UserInputError as error:
            error.args = (f"Review {number}: {error}.",)
            raise
    return results


class Batcher:
    """A bounded queue in front of a pipeline. Its coroutines must run on the event loop that awaits `run_worker`.

    Args:
        max_queue_size: A request is rejected while this many reviews are pending. Its own size is not counted, so that
            small requests cannot starve a large one.
        on_batch: Called with the size and the duration in seconds of each finished batch.
    """

    def __init__(
        self, pipeline: HHRRSPipeline, max_queue_size: int, on_batch: Callable[[int, float], None] | None = None
    ) -> None:
        self.pipeline = pipeline
        self.max_queue_size = max_queue_size
        self.pending_count = 0  # reviews that are being preprocessed, queued or decoded
        self._on_batch = on_batch
        self._batch_size = pipeline.get_batch_size()
        self._batch_seconds = 0.0  # of the last batch
        self._queue: list[_QueueItem] = []
        self._queue_changed = asyncio.Event()
        self.model_thread = ThreadPoolExecutor(1, "model")

    async def predict(self, reviews: Sequence[RawReview], **options: object) -> list[Prediction]:
        """The pipeline's predictions. Cancelling the call drops those of its reviews that are still queued.

        Raises:
            QueueFullError: Before any work is done.
            UserInputError: A review or an option is invalid. Other requests are unaffected.
        """
        if self.pending_count >= self.max_queue_size:
            raise QueueFullError(max(math.ceil(self._batch_seconds), 1))
        items: list[_QueueItem] = []
        self.pending_count += len(reviews)
        try:
            prepared = await asyncio.to_thread(self._preprocess_reviews, reviews, options)
            items = [_QueueItem(review, options, asyncio.get_running_loop().create_future()) for review in prepared]
            # A request that spans several batches has less padding when it is sorted by length.
            self._queue += sorted(items, key=lambda item: len(item.review["text"]))
            self._queue_changed.set()
            return await asyncio.gather(*(item.future for item in items))
        finally:
            self.pending_count -= len(reviews)
            for item in items:
                item.future.cancel()
            self._queue = [item for item in self._queue if not item.future.done()]

    async def run_worker(self) -> None:
        """Decodes batches until it is cancelled."""
        while True:
            await self._wait_for_queue_size(1)
            batch = self._pop_batch()
            start_time = time.perf_counter()
            await self._decode_batch(batch)
            self._batch_seconds = time.perf_counter() - start_time
            if self._on_batch is not None:
                self._on_batch(len(batch), self._batch_seconds)
            # Without this wait, closed-loop clients split into two groups that alternate in half-size batches. A single
            # client never waits, since its next request completes the expected size.
            expected_size = min(len(batch) + len(self._queue), self._batch_size)
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    max(BATCH_TIMEOUT_FRACTION * self._batch_seconds, MIN_BATCH_TIMEOUT_SECONDS)
                ):
                    await self._wait_for_queue_size(expected_size)

    def _preprocess_reviews(self, reviews: Sequence[RawReview], options: Mapping[str, object]) -> list[Review]:
        """Runs in a worker thread, so that an invalid request fails before it joins a batch."""
        self.pipeline.get_batch_size(**options)  # validates the options
        use_rating = cast(bool | None, options.get("use_rating"))
        return map_reviews(partial(self.pipeline.preprocess, use_rating=use_rating), reviews)

    async def _wait_for_queue_size(self, size: int) -> None:
        while len(self._queue) < size:
            self._queue_changed.clear()
            await self._queue_changed.wait()

    def _pop_batch(self) -> list[_QueueItem]:
        """Removes and returns the oldest item, and the next ones that have the same options."""
        batch = [item for item in self._queue if item.options == self._queue[0].options][: self._batch_size]
        self._queue = [item for item in self._queue if item not in batch]
        return batch

    async def _decode_batch(self, batch: list[_QueueItem]) -> None:
        batch = [item for item in batch if not item.future.done()]
        if not batch:
            return
        try:
            predictions = await asyncio.get_running_loop().run_in_executor(
                self.model_thread, lambda: self.pipeline([item.review for item in batch], **batch[0].options)
            )
        except Exception as error:
            if len(batch) > 1:  # retried one by one, so that the error reaches only the request that caused it
                for item in batch:
                    await self._decode_batch([item])
            elif not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
        for item, prediction in zip(batch, predictions, strict=True):
            if not item.future.done():
                item.future.set_result(prediction)
