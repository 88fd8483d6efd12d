"""Pydantic models of the API's requests and responses, which also generate `/openapi.json`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from ..generation_options import SummaryStyle
from ..review_cleaning import clean_id, clean_rating, clean_text, clean_time

MAX_RETURN_SEQUENCES = 8
_MAX_NAME_LENGTH = 40

# The project's own parsers run first, so that the API accepts the same spellings as files and the pipeline.
CustomerId = Annotated[
    str | None, BeforeValidator(partial(clean_id, entity_type="customer"), json_schema_input_type=str | int | None)
]
ProductId = Annotated[
    str | None, BeforeValidator(partial(clean_id, entity_type="product"), json_schema_input_type=str | int | None)
]
ReviewId = Annotated[
    str | None, BeforeValidator(partial(clean_id, entity_type="review"), json_schema_input_type=str | int | None)
]
# A string is cleaned later, off the event loop.
Text = Annotated[str | None, BeforeValidator(lambda value: value if isinstance(value, str) else clean_text(value))]
Rating = Annotated[int | None, BeforeValidator(lambda value: clean_rating(value))]
Time = Annotated[datetime | None, BeforeValidator(clean_time, json_schema_input_type=str | float | None)]


class StrictModel(BaseModel):
    """Rejects unknown fields."""

    model_config = ConfigDict(extra="forbid")


class HistoryReview(StrictModel):
    """A review. A bare string stands for its `text`."""

    text: Text
    review_id: ReviewId = Field(None, description="The shop's id of the review, or one that POST /reviews assigned.")
    customer_id: CustomerId = None
    product_id: ProductId = None
    summary: Text = Field(None, description="The review's title.")
    rating: Rating = Field(None, description="The customer's stars, from 1.")
    time: Time = Field(None, description="An ISO 8601 date, or seconds since 1970.")

    @model_validator(mode="before")
    @classmethod
    def expand_string(cls, value: object) -> object:
        return {"text": value} if isinstance(value, str) else value


class PostedReview(HistoryReview):
    """A review to add. It replaces an earlier one entirely, so an edit must repeat its `summary` and `rating`."""

    summary_generated: bool = Field(False, description="Marks a `summary` that the customer did not write or choose.")

    @model_validator(mode="after")
    def drop_generated_summary(self) -> Self:
        if self.summary_generated:
            self.summary = None
        return self


class DeletedReview(PostedReview):
    """The review to delete: its `review_id` or, without one, its `text` with its `customer_id` or `product_id`."""

    text: Text = None


class InputReview(HistoryReview):
    """A review to summarise. A history that it lacks is looked up by its id. A bare string stands for its `text`."""

    customer_history: list[HistoryReview] | None = None
    product_history: list[HistoryReview] | None = None


# With a discriminator, an invalid body yields the errors of one alternative instead of both.
_BY_SHAPE = Discriminator(lambda body: "list" if isinstance(body, list) else "single")
InputReviews = Annotated[Annotated[InputReview, Tag("single")] | Annotated[list[InputReview], Tag("list")], _BY_SHAPE]
PostedReviews = Annotated[
    Annotated[PostedReview, Tag("single")] | Annotated[list[PostedReview], Tag("list")], _BY_SHAPE
]
DeletedReviews = Annotated[
    Annotated[DeletedReview, Tag("single")] | Annotated[list[DeletedReview], Tag("list")], _BY_SHAPE
]


class SummarizeOptions(StrictModel):
    num_return_sequences: int | None = Field(
        None, ge=1, le=MAX_RETURN_SEQUENCES, description="Summaries per review. The further ones are `alternatives`."
    )
    use_rating: bool | None = Field(
        None, description="Whether the summary must agree with the review's `rating`. By default, where the model can."
    )
    summary_style: SummaryStyle | None = Field(
        None, description="`quote` takes only the review's own clauses, `generate` none, and `auto` both."
    )
    min_confidence: float | None = Field(
        None, ge=0, le=1, description="A less confident summary has `needs_review`. By default, the server's."
    )


class PredictionResponse(BaseModel):
    """For a review with an empty text, the values are null."""

    summary: str | None
    rating: int | None = Field(description="The predicted rating, which never depends on the review's own.")
    rating_scores: list[float] | None = Field(description="The probability of each rating, from 1.")
    confidence: float | None = Field(
        description="The probability that the summary is true to the review and its stars. Null without the scorer."
    )
    needs_review: bool | None = Field(
        description="True if no candidate reached `min_confidence`: do not publish it unread. Null if unchecked."
    )
    rating_used: bool = Field(description="Whether the review's own rating could change the result.")
    alternatives: list[str] = Field(
        default_factory=list, description="With num_return_sequences > 1: those that reach `min_confidence`."
    )
    summary_score: float | None = Field(None, description="With `alternatives`: the scorer's value of `summary`.")
    alternative_scores: list[float | None] = Field(default_factory=list, description="Its value of each alternative.")


class StoredResponse(BaseModel):
    stored: int
    review_ids: list[str] = Field(description="Each review's id, in order. It is assigned where the review has none.")


class DeletedResponse(BaseModel):
    deleted: int


class HealthResponse(BaseModel):
    status: Literal["ok"] = "ok"


class ErrorResponse(BaseModel):
    error: str


def format_validation_error(location: Sequence[str | int], error: Mapping[str, object]) -> str:
    """Formats pydantic's `error` as a sentence that names its `location`. It omits the input, which may be a review."""
    source, *path = location
    prefix = "Query parameter " if source == "query" else ""
    if path[:1] == ["single"]:
        prefix, path = "Review 1: ", path[1:]
    elif path[:1] == ["list"]:
        prefix, path = f"Review {int(path[1]) + 1}: ", path[2:]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:_MAX_NAME_LENGTH]}" for part in path)
    reason = "unknown field" if error["type"] == "extra_forbidden" else str(error["msg"]).removeprefix("Value error, ")
    return f"{prefix}{field.removeprefix('.') or source}: {reason}."
