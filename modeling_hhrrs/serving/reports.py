"""The route that reports on one product of the live history."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import cast

from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ..data.review_table import ReviewTable
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..report.builder import build_product_reports, find_latest_period
from ..report.encoders import TextEncoders
from ..report.opinions import OpinionFinder
from ..report.options import ReportOptions
from ..report.schema import ProductReport, ReportedReview
from ..review_cleaning import clean_id
from ..runtime.logging import log_message
from .batcher import Batcher, QueueFullError

MAX_REPORTED_REVIEWS = 5000
MAX_PENDING_REPORTS = 8
_RETRY_AFTER_SECONDS = 10


def create_report_router(batcher: Batcher, options: ReportOptions) -> APIRouter:
    """Reports are built one at a time. Their batches take turns with those of `batcher` on the model's thread."""
    router, report_thread = APIRouter(), ThreadPoolExecutor(1, "report")
    history = batcher.pipeline.processor.history
    table = history if isinstance(history, ReviewTable) else ReviewTable()
    free_slots = asyncio.Semaphore(MAX_PENDING_REPORTS)

    @cache  # loaded on first use, so that a server which never reports needs no download
    def get_finder() -> OpinionFinder:
        model = cast(HHRRSForConditionalGeneration, batcher.pipeline.model)
        try:
            return OpinionFinder(TextEncoders(model, options.sentence_encoder, batcher.model_thread))
        except OSError as error:
            log_message(error)
            raise HTTPException(503, "The sentence encoder could not be loaded. See the log.") from None

    def build_report(product_id: str | None) -> ProductReport:
        rows = table.get_reviews_by_row("product", product_id)
        if not rows:
            raise HTTPException(404, "The history has no review of this product.")
        if len(rows) > MAX_REPORTED_REVIEWS:
            reason = f"The product has {len(rows):,} reviews, and the limit is {MAX_REPORTED_REVIEWS:,}."
            raise HTTPException(422, f"{reason} Use hhrrs report.")
        reviews = [ReportedReview.from_review(rows[row], row) for row in sorted(rows)]
        period = find_latest_period(table.list_product_timestamps(), options.period_days)
        (report,) = build_product_reports(get_finder(), {product_id: reviews}, period)
        return report

    @router.get("/products/{id:path}/report")
    async def get_product_report(id: str) -> JSONResponse:
        """What customers say about a product: an item of `products` in the JSON of `hhrrs report`."""
        if free_slots.locked():
            raise QueueFullError(_RETRY_AFTER_SECONDS)
        async with free_slots:
            return JSONResponse(await asyncio.wrap_future(report_thread.submit(build_report, clean_id(id, "product"))))

    return router
