"""Runs the two models of a report on texts: the encoder with its rating head, and the sentence encoder."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from ..encoder import create_text_inputs
from ..layers import masked_mean
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..review_collation import TOKEN_DTYPE
from ..review_tokens import tokenize_texts
from ..reviews import UserInputError, batched
from ..runtime.loading import get_processor
from ..summary_selection import pad_token_ids

_BATCH_SIZE = 64
_MAX_STATEMENT_LENGTH = 128  # in tokens


class TextEncoders:
    """Encodes texts, each alone and with no history.

    Args:
        model: A trained model whose rating head reads the review alone.
        sentence_encoder: A directory or a Hub repository with an encoder whose mean-pooled states compare sentences.
        executor: Runs each batch, where `model` is shared with that executor's thread.
    """

    def __init__(
        self,
        model: HHRRSForConditionalGeneration,
        sentence_encoder: str,
        executor: Executor | None = None,
    ) -> None:
        check_report_support(model)
        self.config, self._model, self._executor = model.config, model.eval(), executor
        self._max_length = get_processor(model).max_review_length
        self._sentence_tokenizer = AutoTokenizer.from_pretrained(sentence_encoder)
        self._sentence_encoder = AutoModel.from_pretrained(sentence_encoder).to(model.device)

    def encode_texts(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rating logits (texts, rating scale) and the mean token state (texts, hidden) of `texts`."""
        outputs = self._map_batches(self._encode_batch, texts)
        return outputs[:, : self.config.rating_scale], outputs[:, self.config.rating_scale :]

    def embed_sentences(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the sentence encoder's unit vector for each of `texts`: (texts, hidden)."""
        if not texts:
            return np.empty((0, self._sentence_encoder.config.hidden_size), np.float32)
        return self._map_batches(self._embed_batch, texts)

    def _encode_batch(self, texts: list[str]) -> Tensor:
        rows = tokenize_texts(get_processor(self._model).tokenizer, texts, self._max_length)
        token_ids = pad_token_ids([np.frombuffer(row, TOKEN_DTYPE).tolist() for row in rows], self.config.pad_token_id)
        encoded = self._model.get_encoder()(**create_text_inputs(self.config, token_ids.to(self._model.device)))
        vectors = masked_mean(encoded.last_hidden_state, encoded["review_mask"])
        return torch.cat([encoded["rating_logits"].float(), vectors.float()], dim=-1)

    def _embed_batch(self, texts: list[str]) -> Tensor:
        inputs = self._sentence_tokenizer(
            texts, padding=True, truncation=True, max_length=_MAX_STATEMENT_LENGTH, return_tensors="pt"
        ).to(self._model.device)
        states = self._sentence_encoder(**inputs).last_hidden_state
        return nn.functional.normalize(masked_mean(states, inputs["attention_mask"].bool()).float(), dim=-1)

    def _map_batches(self, function: Callable[[list[str]], Tensor], texts: Sequence[str]) -> np.ndarray:
        """Applies `function` to batches of the distinct `texts` of similar length."""
        distinct_texts = sorted(dict.fromkeys(texts), key=len, reverse=True)
        run_batch = torch.no_grad()(function)
        outputs = [
            (self._executor.submit(run_batch, batch).result() if self._executor else run_batch(batch)).cpu().numpy()
            for batch in batched(distinct_texts, _BATCH_SIZE)
        ]
        indices = {text: index for index, text in enumerate(distinct_texts)}
        return np.concatenate(outputs)[[indices[text] for text in texts]]


def check_report_support(model: HHRRSForConditionalGeneration) -> None:
    if not model.get_encoder().predicts_rating:
        raise UserInputError(
            "A report needs a model that predicts a rating from the review, so one that was trained on ratings, with "
            "rating_task=True and joint_rating_head=False. The model of hhrrs demo is one."
        )
