"""The reviews that a trainer reads, and the order in which it reads them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset, Sampler
from transformers import TrainingArguments

from ..backbone_packing import ModelInputs, plan_packing
from ..configuration_hhrrs import HHRRSConfig
from ..data.tables import get_review, get_text_mask, get_validity_mask
from ..history_timelines import HistorySource
from ..processing_hhrrs import HHRRSProcessor
from ..review_cleaning import clean_review
from ..review_collation import Example
from ..reviews import Review, UserInputError, batched

# The index of an empty review, which adds nothing to the loss.
PADDING_INDEX = -1
SAMPLING_STRATEGIES = ("group_by_length", "random", "sequential")
_STEPS_PER_WINDOW = 50
_TOKENIZER_BATCH_SIZE = 1024


@dataclass
class ExampleCollator:
    """Makes a labelled batch of tokenized reviews. Given `config`, it has the static shapes that suit a GPU."""

    processor: HHRRSProcessor
    config: HHRRSConfig | None = None

    def __call__(self, examples: Sequence[Example]) -> ModelInputs:
        batch = self.processor.collate(examples, labelled=True)
        return dict(batch) if self.config is None else plan_packing(batch, self.config)


def select_labelled_rows(reviews: pa.Table, has_rating_task: bool) -> np.ndarray:
    """Returns the indices of the `reviews` that have a summary or, under `has_rating_task`, a rating."""
    has_target = get_validity_mask(reviews, "summary")
    if has_rating_task:
        has_target = has_target | get_validity_mask(reviews, "rating")
    rows = np.flatnonzero(get_text_mask(reviews) & has_target)
    if not len(rows):
        raise UserInputError(f"None of the {len(reviews):,} training reviews has a summary or a rating to learn from.")
    return rows


class ReviewDataset(Dataset[Review | Example]):
    """Rows of a table of reviews, with their histories. Each is tokenized once, when it is first needed.

    Args:
        rows: The indices of the rows of `reviews` to use. By default, all.
    """

    def __init__(
        self, reviews: pa.Table, history: HistorySource, processor: HHRRSProcessor, rows: np.ndarray | None = None
    ) -> None:
        self.reviews = reviews
        self.history = history
        self.processor = processor
        self.rows = np.arange(len(reviews)) if rows is None else rows
        self.evaluation_order: list[int] = []
        self.yields_examples = False  # for `ExampleCollator`; any other collator gets reviews
        self.examples: dict[int, Example] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Review | Example:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> Sequence[Review | Example]:
        return self.get_examples(indices) if self.yields_examples else [self._read_review(index) for index in indices]

    def _read_review(self, index: int) -> Review:
        review = clean_review("") if index == PADDING_INDEX else get_review(self.reviews, self.rows[index])
        return self.processor.select_histories(review, self.history)

    def get_examples(self, indices: list[int]) -> list[Example]:
        missing_indices = [index for index in indices if index not in self.examples]
        for batch_indices in batched(missing_indices, _TOKENIZER_BATCH_SIZE):
            examples = self.processor.tokenize_reviews([self._read_review(index) for index in batch_indices])
            self.examples.update(zip(batch_indices, examples, strict=True))
        return [self.examples[index] for index in indices]

    def sort_by_length(self, indices: np.ndarray) -> np.ndarray:
        """Sorts `indices`, longest input first."""
        lengths = [example.input_length for example in self.get_examples(indices.tolist())]
        return indices[np.argsort(-np.array(lengths), kind="stable")]

    def get_evaluation_indices(self, args: TrainingArguments) -> list[int]:
        """Sets `evaluation_order`, and returns it padded to whole batches under `args.dataloader_drop_last`."""
        if not len(self):
            raise UserInputError("There are no reviews to evaluate on.")
        self.evaluation_order = self.sort_by_length(np.arange(len(self))).tolist()
        padding_count = -len(self) % (args.eval_batch_size * args.world_size) if args.dataloader_drop_last else 0
        return self.evaluation_order + [PADDING_INDEX] * padding_count

    def restore_order(self, values: np.ndarray) -> np.ndarray:
        """Puts `values`, which are in `evaluation_order`, in this data set's order, and drops the rows of padding."""
        return values[: len(self)][np.argsort(self.evaluation_order)]


class TrainingSampler(Sampler[int]):
    """An order that depends only on the seed, the epoch and the size of an optimizer step.

    So a run has the same steps however they are divided into micro-batches or ranks, and after a resume.

    Args:
        batch_size: The number of reviews in one rank's micro-batch.
        get_epoch: Gives the number of completed epochs, with the fraction of the current one.
    """

    def __init__(
        self, dataset: ReviewDataset, args: TrainingArguments, batch_size: int, get_epoch: Callable[[], float]
    ) -> None:
        self.strategy = args.train_sampling_strategy
        if self.strategy not in SAMPLING_STRATEGIES:
            raise UserInputError(
                f"train_sampling_strategy must be one of {', '.join(SAMPLING_STRATEGIES)}, got {self.strategy!r}."
            )
        self.dataset = dataset
        self.step_size = batch_size * args.world_size * args.gradient_accumulation_steps
        # accelerate would fill the ranks' last batches by repeating real reviews.
        self.padding_count = -len(dataset) % (batch_size * args.world_size) if args.world_size > 1 else 0
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self.get_epoch = get_epoch

    def __len__(self) -> int:
        return len(self.dataset) + self.padding_count

    def __iter__(self) -> Iterator[int]:
        epoch, completed_fraction = divmod(self.get_epoch(), 1)
        generator = np.random.default_rng([self.seed, int(epoch)])
        if self.strategy == "sequential":
            yield from range(len(self.dataset))
        elif self.strategy == "random":
            yield from generator.permutation(len(self.dataset)).tolist()
        else:
            yield from self._group_by_length(generator, resume_index=completed_fraction * len(self))
        yield from [PADDING_INDEX] * self.padding_count

    def _group_by_length(self, generator: np.random.Generator, resume_index: float) -> Iterator[int]:
        """Yields an order from `generator`. Each window from `resume_index` on is sorted, and its steps shuffled."""
        order = generator.permutation(len(self.dataset))
        window_size = _STEPS_PER_WINDOW * self.step_size
        for start in range(0, len(order), window_size):
            window, next_window = np.split(order[start : start + 2 * window_size], [window_size])
            full_step_count = len(window) // self.step_size
            step_order = generator.permutation(full_step_count)
            if start + window_size + self.step_size < resume_index:
                yield from window.tolist()  # a resumed run skips these, so they need not be tokenized
                continue
            full_steps = window[: full_step_count * self.step_size]
            full_steps[:] = self.dataset.sort_by_length(full_steps).reshape(-1, self.step_size)[step_order].ravel()
            for offset in range(0, len(window), self.step_size):
                yield from window[offset : offset + self.step_size].tolist()
                # A part of the next window in each step, so that the host tokenizes while the GPU computes.
                self.dataset.get_examples(next_window[offset : offset + self.step_size].tolist())
