"""The routes of the page in `static/`. They are internal to it, and so absent from `/openapi.json`."""

import asyncio
import copy
import sys
from datetime import datetime
from pathlib import Path
from typing import TypedDict

import torch
from fastapi import APIRouter
from starlette.responses import FileResponse, JSONResponse
from transformers import PreTrainedTokenizerBase

from ..configuration_hhrrs import HHRRSConfig
from ..data.review_table import ReviewTable
from ..history_graph import build_adjacency
from ..history_timelines import find_inline_history, get_timestamp
from ..processing_hhrrs import HHRRSProcessor, RawReview
from ..review_cleaning import clean_rating, clean_review, clean_text, clean_time
from ..review_tokens import MAX_CHARACTERS_PER_TOKEN
from ..reviews import ENTITY_TYPES, HISTORY_FIELD, ID_FIELD, EntityType, Prediction, Review, UserInputError
from .batcher import Batcher
from .schemas import StrictModel

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_STATIC_FILES = {"/": "index.html", "/page.css": "page.css", "/page.js": "page.js"}
_STATIC_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_LISTED_ID_COUNT = 200
_SUGGESTION_COUNT = 4

# A history row as typed. Cells are validated per row, so that one invalid cell does not block the preview.
Row = dict[str, str | int | None]


class HistoryRequest(StrictModel):
    entity_type: EntityType
    entity_id: str


class PreviewRequest(StrictModel):
    review: Row
    histories: dict[EntityType, list[Row]]  # oldest first


class RowStatus(TypedDict):
    is_used: bool
    is_node: bool
    note: str


class Graph(TypedDict):
    name: str
    nodes: list[dict[str, object]]
    edges: list[tuple[str, int, int]]  # relation, and the indices of two nodes


def create_page_router(batcher: Batcher) -> APIRouter:
    """Creates the routes of the static files, and the JSON routes that `page.js` calls."""
    router = APIRouter(include_in_schema=False)
    config, processor = batcher.pipeline.model.config, batcher.pipeline.processor
    history = processor.history if isinstance(processor.history, ReviewTable) else ReviewTable()  # for the id lists
    # A fast tokenizer must not be used by two threads at once, so the event loop gets a copy.
    tokenizer = copy.deepcopy(processor.tokenizer)

    for path, name in _STATIC_FILES.items():
        _add_static_route(router, path, _STATIC_DIRECTORY / name)

    @router.get("/page/settings")
    def get_settings() -> JSONResponse:
        ids = {entity_type: history.list_ids(entity_type)[:_LISTED_ID_COUNT] for entity_type in ENTITY_TYPES}
        return JSONResponse(
            {"ids": ids, "rating_scale": processor.rating_scale, "max_history_length": processor.max_history_length}
        )

    @router.post("/page/history")  # POST, so that ids stay out of proxies' logs
    def get_history(request: HistoryRequest) -> JSONResponse:
        review = processor.prepare({"text": "", ID_FIELD[request.entity_type]: request.entity_id})
        return JSONResponse([_serialize_review(earlier) for earlier in review[HISTORY_FIELD[request.entity_type]]])

    @router.post("/page/preview")
    async def get_preview(request: PreviewRequest) -> JSONResponse:
        review = clean_review(request.review, processor.rating_scale)
        row_statuses = {}
        for entity_type in ENTITY_TYPES:
            review[HISTORY_FIELD[entity_type]], row_statuses[entity_type] = await asyncio.to_thread(
                _clean_rows, review, entity_type, request.histories.get(entity_type, []), processor
            )
        variants: list[RawReview] = [review, {"text": review["text"], "rating": review["rating"]}]
        if review["rating"] is not None:
            variants.append({**review, "rating": None})
        prediction, without_history, *without_rating = await batcher.predict(
            variants,
            return_attention=True,
            num_beams=_SUGGESTION_COUNT,
            num_return_sequences=_SUGGESTION_COUNT,
        )
        truncation_note = _describe_truncation(review["text"], tokenizer, processor.max_review_length)
        return JSONResponse(
            {
                "prediction": {name: value for name, value in prediction.items() if name != "attention"},
                "summary_without_history": without_history["summary"],
                "summary_without_rating": (without_rating[0] if without_rating else prediction)["summary"],
                "graphs": _build_graphs(config, prediction),
                "row_statuses": row_statuses,
                "text_note": f"{_describe_html(request.review)} {truncation_note}".strip(),
            }
        )

    return router


def _add_static_route(router: APIRouter, path: str, file: Path) -> None:
    @router.get(path)
    async def get_file() -> FileResponse:
        return FileResponse(file, headers=_STATIC_HEADERS)


def _serialize_review(review: Review | dict[str, object]) -> dict[str, object]:
    time = review["time"]
    return {**review, "time": str(time).removesuffix(" 00:00:00") if time else None}


def _clean_row(row: Row, rating_scale: int) -> Review:
    """Cleans a typed `row`. Its date is never a count of seconds, and an error is worded for the page's user."""
    date = str(row.get("time") or "").strip()
    try:
        time = datetime.fromisoformat(date) if date else None
    except ValueError:
        raise UserInputError("write its date as year-month-day, such as 2024-05-31") from None
    try:
        rating = clean_rating(row.get("rating"), rating_scale)
    except UserInputError:
        raise UserInputError(f"its stars must be a whole number from 1 to {rating_scale}") from None
    # A history review needs a text, and someone who tries out a style may type only titles.
    return clean_review({**row, "text": row.get("text") or row.get("summary"), "rating": rating, "time": time})


def _describe_html(row: Row) -> str:
    """Returns a note if cleaning removes an HTML tag from the text or the title of `row`, and otherwise ""."""
    texts = (str(row.get(name) or "") for name in ("text", "summary"))
    has_tags = any(clean_text(text).count("<") < text.count("<") for text in texts)
    return "HTML tags such as <b> are removed before the model reads the text." if has_tags else ""


def _clean_rows(
    review: Review, entity_type: EntityType, rows: list[Row], processor: HHRRSProcessor
) -> tuple[list[Review], list[RowStatus]]:
    """Returns the valid `rows` as an inline history of `review`, and for each row whether the model reads it."""
    cleaned: dict[int, Review] = {}
    errors: dict[int, str] = {}
    for index, row in enumerate(rows):
        try:
            cleaned[index] = _clean_row(row, processor.rating_scale)
        except UserInputError as error:
            errors[index] = str(error)
    review = review.copy()
    review[HISTORY_FIELD[entity_type]] = list(cleaned.values())

    def select_row_ids(allow_later: bool) -> set[int]:
        return set(map(id, find_inline_history(review, entity_type, sys.maxsize, allow_later)))

    prepared = processor.select_histories(review, None)
    # Each selection relaxes one rule, so the first that lacks a row gives the reason for leaving it out.
    selections = [
        (select_row_ids(allow_later=True), "its text is a copy of the review or of another row"),
        (select_row_ids(processor.allow_later_reviews), "its date is in the future"),
        (
            set(map(id, prepared[HISTORY_FIELD[entity_type]])),
            f"the model reads the latest {processor.max_history_size} rows",
        ),
    ]
    node_ids = set(map(id, processor.get_graph_reviews(prepared)[ENTITY_TYPES.index(entity_type)]))

    statuses: list[RowStatus] = []
    for index, row in enumerate(rows):
        if index in errors:
            reason: str | None = errors[index]
        elif not cleaned[index]["text"]:
            reason = "it has no text"
        else:
            reason = next((reason for row_ids, reason in selections if id(cleaned[index]) not in row_ids), None)
        if reason is not None:
            statuses.append({"is_used": False, "is_node": False, "note": f"Left out: {reason}."})
            continue
        has_filler_title = bool(row.get("summary")) and cleaned[index]["summary"] is None
        note = "The title is ignored, as one that a shop generated." if has_filler_title else _describe_html(row)
        statuses.append({"is_used": True, "is_node": id(cleaned[index]) in node_ids, "note": note})
    return list(cleaned.values()), statuses


def _build_graphs(config: HHRRSConfig, prediction: Prediction) -> list[Graph]:
    """Builds the graphs of a `prediction` that has `attention`, with the model's built-in edges."""
    nodes_by_name = prediction.get("attention", {})
    if config.mixed_graph and nodes_by_name:
        nodes = [node for nodes in nodes_by_name.values() for node in nodes]
        nodes_by_name = {"mixed": sorted(nodes, key=lambda node: get_timestamp(clean_time(node["time"])))}
    return [
        {"name": name, "nodes": list(map(_serialize_review, nodes)), "edges": _list_edges(config, nodes)}
        for name, nodes in nodes_by_name.items()
    ]


def _list_edges(config: HHRRSConfig, nodes: list[dict[str, object]]) -> list[tuple[str, int, int]]:
    if not config.rgcn_layers:
        return []
    ratings = torch.tensor([node["rating"] or 0 for node in nodes])
    adjacency = build_adjacency(config, torch.arange(len(nodes)), ratings, torch.ones(len(nodes), dtype=torch.bool))
    return [
        (relation, source, target)
        for relation, matrix in adjacency.items()
        for source, target in matrix.triu().nonzero().tolist()
    ]


def _describe_truncation(text: str, tokenizer: PreTrainedTokenizerBase, max_length: int) -> str:
    """Describes where the processor truncates `text`, or returns an empty string if it does not."""
    max_length = min(max_length, tokenizer.model_max_length)
    encoding = tokenizer(
        text[: max_length * MAX_CHARACTERS_PER_TOKEN],
        truncation=True,
        max_length=max_length,
        split_special_tokens=True,
        return_offsets_mapping=True,
    )
    end = max(end for _, end in encoding["offset_mapping"])
    if end == len(text):
        return ""
    return f"The model reads only the first {max_length} tokens, up to “…{text[max(end - 40, 0) : end]}”."
