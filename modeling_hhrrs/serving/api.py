"""The routes of the HTTP API."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, PlainTextResponse

from ..data.identity import AmbiguousReviewError
from ..data.review_table import clean_for_storage, clean_query
from ..pipeline_hhrrs import HHRRSPipeline
from ..report.options import ReportOptions
from ..review_cleaning import clean_id
from ..reviews import UserInputError
from ..runtime.logging import log_message
from ..store.file import StoreError
from .batcher import Batcher, QueueFullError, map_reviews
from .metrics import MetricsMiddleware, ServerMetrics
from .middleware import AccessControlMiddleware, RedactedErrorMiddleware, RequestLimitMiddleware, create_error_response
from .page import create_page_router
from .reports import create_report_router
from .schemas import (
    DeletedResponse,
    DeletedReviews,
    ErrorResponse,
    HealthResponse,
    InputReviews,
    PostedReviews,
    PredictionResponse,
    StoredResponse,
    StrictModel,
    SummarizeOptions,
    format_validation_error,
)
from .store import ReviewStore

MAX_REVIEWS_PER_REQUEST = 256
_MAX_REPORTED_ERRORS = 5


def create_app(
    pipeline: HHRRSPipeline,
    *,
    max_queue_size: int,
    store: ReviewStore | None = None,
    password: str | None = None,
    include_page: bool = False,
    report_options: ReportOptions | None = None,
) -> FastAPI:
    """The ASGI application. It must run with lifespan events, in one process.

    Args:
        pipeline: Its processor's `history` is the table that histories are looked up in.
        max_queue_size: The number of pending reviews from which `POST /summarize` answers 503.
        store: The store that owns that table. Without one, the routes that change the history answer 409.
        password: Required by every route. Without one, only a loopback `Host` is accepted.
        include_page: Adds the page, whose routes return customers' histories.
        report_options: Those of `GET /products/{id}/report`.
    """
    metrics = ServerMetrics()
    batcher = Batcher(pipeline, max_queue_size, on_batch=metrics.record_batch)
    metrics.pending_reviews.set_function(lambda: batcher.pending_count)

    @asynccontextmanager
    async def run_batcher(app: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.run_worker())
        yield
        worker.cancel()

    app = FastAPI(
        title="HHRRS",
        version="1",
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        lifespan=run_batcher,
        responses={"4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}},
        middleware=[
            Middleware(MetricsMiddleware, metrics=metrics),
            Middleware(AccessControlMiddleware, password=password),
            Middleware(RequestLimitMiddleware),
            Middleware(RedactedErrorMiddleware),
        ],
    )
    for error_type in HTTPException, RequestValidationError, UserInputError, QueueFullError, StoreError:
        app.add_exception_handler(error_type, _handle_error)

    @app.post("/summarize", response_model=PredictionResponse | list[PredictionResponse])
    async def summarize_reviews(
        body: Annotated[InputReviews, Body()], options: Annotated[SummarizeOptions, Query()]
    ) -> JSONResponse:
        """One review gives one prediction, and a list gives a list."""
        predictions = await batcher.predict(_list_reviews(body), **options.model_dump(exclude_none=True))
        return JSONResponse(predictions if isinstance(body, list) else predictions[0])

    @app.get("/health")
    async def get_health() -> HealthResponse:
        """Answers once the model and the history are loaded, and also while the queue is full."""
        return HealthResponse()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> PlainTextResponse:
        """Metrics in Prometheus's text format."""
        return PlainTextResponse(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(_create_history_router(store, pipeline.processor.rating_scale))
    app.include_router(
        create_report_router(batcher, report_options or ReportOptions()),
        dependencies=[Depends(_reject_query_parameters)],
    )
    if include_page:
        app.include_router(create_page_router(batcher))
    return app


def _create_history_router(store: ReviewStore | None, rating_scale: int) -> APIRouter:
    """The routes that write. They are synchronous, so FastAPI runs them in threads, where they complete atomically."""

    def require_store() -> ReviewStore:
        if store is None:
            raise HTTPException(409, "The history is read-only, since a restart would lose changes. Pass --store FILE.")
        return store

    router = APIRouter(dependencies=[Depends(require_store), Depends(_reject_query_parameters)])

    @router.post("/reviews")
    def add_reviews(body: Annotated[PostedReviews, Body()]) -> StoredResponse:
        """Adds reviews to the history. Each replaces the review with its `review_id` or, without one, its content."""
        reviews = map_reviews(lambda review: clean_for_storage(review, rating_scale), _list_reviews(body))
        return StoredResponse(stored=len(reviews), review_ids=require_store().add_reviews(reviews))

    @router.delete("/reviews")
    def delete_reviews(body: Annotated[DeletedReviews, Body()]) -> DeletedResponse:
        """Deletes reviews from the history, and from every later export."""
        reviews = map_reviews(lambda review: clean_query(review, rating_scale), _list_reviews(body))
        return DeletedResponse(deleted=require_store().delete_reviews(reviews))

    @router.delete("/customers/{id:path}")
    def delete_customer(id: str) -> DeletedResponse:
        """Erases all of a customer's reviews, from the products' histories too."""
        if (customer_id := clean_id(id, "customer")) is None:
            raise UserInputError("id is empty or a placeholder such as 'anonymous', which identifies no customer.")
        return DeletedResponse(deleted=require_store().delete_customer(customer_id))

    return router


async def _reject_query_parameters(parameters: Annotated[StrictModel, Query()]) -> None:
    """A dependency whose validation fails for any query parameter."""


def _list_reviews(body: BaseModel | Sequence[BaseModel]) -> list[dict[str, object]]:
    reviews = [body] if isinstance(body, BaseModel) else body
    if len(reviews) > MAX_REVIEWS_PER_REQUEST:
        raise HTTPException(413, f"A request may hold at most {MAX_REVIEWS_PER_REQUEST} reviews, got {len(reviews)}.")
    return [review.model_dump() for review in reviews]


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return create_error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, QueueFullError):
        return create_error_response(503, str(error), {"Retry-After": str(error.retry_after_seconds)})
    if isinstance(error, StoreError):
        log_message(error)
        return create_error_response(503, "The store could not be written. See the log.", {"Retry-After": "10"})
    if isinstance(error, RequestValidationError):
        errors = error.errors()[:_MAX_REPORTED_ERRORS]
        if any(item["type"] == "json_invalid" or tuple(item["loc"]) == ("body",) for item in errors):
            return create_error_response(400, "The body must be JSON: a review, or a list of reviews.")
        return create_error_response(422, " ".join(format_validation_error(item["loc"], item) for item in errors))
    return create_error_response(409 if isinstance(error, AmbiguousReviewError) else 422, str(error))
