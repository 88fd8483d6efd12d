"""The options of a report."""

from dataclasses import dataclass, field

from ..reviews import UserInputError


@dataclass(frozen=True)
class ReportOptions:
    """Each field is a flag of `hhrrs report`, and of the server."""

    period_days: int = field(
        default=90, metadata={"help": "The days in a report's latest period, which ends with the newest review."}
    )
    sentence_encoder: str = field(
        default="sentence-transformers/all-MiniLM-L6-v2",
        metadata={"help": "The directory or Hub repository of the encoder that compares statements for a report."},
    )

    def __post_init__(self) -> None:
        if self.period_days < 1:
            raise UserInputError(f"period_days must be >= 1, got {self.period_days}.")
