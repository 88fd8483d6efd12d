"""The systems other than HHRRS that a row can name as its `reference`."""

from collections.abc import Callable
from copy import copy

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, set_seed

from ..data.tables import get_validity_mask
from ..rating_heads import balance_logits
from ..reviews import Prediction, UserInputError
from ..training.runner import TrainingJob

_FIRST_WORD_COUNT = 8
_MAX_CLASSIFIER_TOKENS = 400


def get_first_words(text: str) -> str:
    return " ".join(text.split()[:_FIRST_WORD_COUNT])


def predict_first_words(job: TrainingJob, training_reviews: pa.Table, texts: list[str]) -> list[Prediction]:
    return [{"summary": get_first_words(text), "rating": None} for text in texts]


def predict_with_classifier(job: TrainingJob, training_reviews: pa.Table, texts: list[str]) -> list[Prediction]:
    """Fine-tunes `job.model_name_or_path`, such as a BERT, to predict the rating from the text alone."""
    rated_reviews = training_reviews.filter(get_validity_mask(training_reviews, "rating"))
    if not len(rated_reviews):
        raise UserInputError(f"The classifier needs ratings, but all {len(training_reviews):,} training rows lack one.")
    labels = rated_reviews["rating"].to_numpy() - 1
    rating_prior = np.bincount(labels, minlength=2) / len(labels)

    arguments = copy(job.training_arguments)
    arguments.save_strategy = arguments.eval_strategy = "no"
    arguments.load_best_model_at_end = False
    set_seed(arguments.seed)
    tokenizer = AutoTokenizer.from_pretrained(job.model_name_or_path, trust_remote_code=False)
    model = AutoModelForSequenceClassification.from_pretrained(
        job.model_name_or_path,
        trust_remote_code=False,
        num_labels=len(rating_prior),
        dtype="float32",
        ignore_mismatched_sizes=True,
    )
    max_length = min(_MAX_CLASSIFIER_TOKENS, tokenizer.model_max_length, model.config.max_position_embeddings)

    def tokenize_texts(batch: list[str]) -> object:
        return tokenizer(batch, truncation=True, max_length=max_length, return_length=True, split_special_tokens=True)

    def create_dataset(**columns: object) -> Dataset:
        return Dataset.from_dict(columns).map(tokenize_texts, input_columns="text", batched=True)

    train_dataset = create_dataset(text=rated_reviews["text"].to_pylist(), label=labels)
    trainer = Trainer(model, arguments, train_dataset=train_dataset, processing_class=tokenizer)
    trainer.train()
    arguments.train_sampling_strategy = "sequential"  # `predict` would otherwise reorder its rows by length too
    logits = torch.from_numpy(trainer.predict(create_dataset(text=texts)).predictions)
    ratings = (logits.argmax(-1) + 1).tolist()
    balanced_ratings = (balance_logits(logits, rating_prior.tolist()).argmax(-1) + 1).tolist()
    return [
        {"summary": None, "rating": rating, "balanced_rating": balanced_rating}
        for rating, balanced_rating in zip(ratings, balanced_ratings, strict=True)
    ]


BASELINES: dict[str, Callable[[TrainingJob, pa.Table, list[str]], list[Prediction]]] = {
    "first-words": predict_first_words,
    "classifier": predict_with_classifier,
}
