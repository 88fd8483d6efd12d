"""Everything that is computed once for each review: its token states, its histories' nodes, and its rating."""

import inspect
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .backbone import PROMPT_LEARNING_MESSAGE, RECORD_OPTIONS, BackboneEncoder
from .backbone_packing import build_text_mask
from .configuration_hhrrs import HHRRSConfig
from .encoder_output import HHRRSEncoderOutput
from .history_readers import HistoryInputs, HistoryReader, read_histories
from .layers import Dense, NewLayer, select_entity_types
from .rating_heads import RatingHead, SentimentPooling
from .rating_prompt import RatingPrompt, get_rating_distribution
from .reviews import ENTITY_TYPES, UserInputError

_COPY_HEAD_SIZE = 128


class HHRRSEncoder(BackboneEncoder):
    """The backbone's encoder, shared by the review and both histories, with the modules that read its output.

    Args:
        history_reader: None for a model that reads no history.
        rating_head: None for a model without the rating task, or whose head reads the summary.
    """

    if TYPE_CHECKING:  # `nn.Module.__call__` is untyped

        def __call__(self, *args: object, **kwargs: object) -> HHRRSEncoderOutput: ...

    def __init__(
        self, config: HHRRSConfig, history_reader: HistoryReader | None, rating_head: RatingHead | None
    ) -> None:
        super().__init__(config)
        self.reader_name = None if history_reader is None else history_reader.module_name
        if self.reader_name is not None:
            self.add_module(self.reader_name, history_reader)
        self.sentiment = None
        if rating_head is not None or config.sentiment_gate:
            self.sentiment = SentimentPooling(config, rating_head)
        self.predicts_rating = rating_head is not None
        self.rating_prompt = RatingPrompt(config) if config.rating_prompt and self.predicts_rating else None
        self.copy_head = None
        if config.copy_head:
            self.copy_head = nn.Sequential(
                nn.LayerNorm(config.d_model),
                Dense(config.d_model, _COPY_HEAD_SIZE),
                nn.GELU(),
                Dense(_COPY_HEAD_SIZE, 1),
            )
        self.post_init()

    @property
    def new_modules(self) -> list[str]:
        """The names of the modules that the backbone's encoder lacks."""
        names = (self.reader_name, "sentiment", "rating_prompt", "copy_head")
        return [name for name in names if name and getattr(self, name) is not None]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, NewLayer):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        review_mask: Tensor | None = None,
        history_input_ids: Tensor | None = None,
        history_ratings: Tensor | None = None,
        history_order: Tensor | None = None,
        id_digests: Tensor | None = None,
        history_summary_ids: Tensor | None = None,
        history_rating_counts: Tensor | None = None,
        node_summary_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        history_sources: Tensor | None = None,
        history_capacity: int | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> HHRRSEncoderOutput:
        """Encodes the review, reads the histories, and predicts the rating. The arguments are the model's inputs."""
        config = self.config
        token_mask, review_mask = _get_token_masks(config, input_ids, inputs_embeds, attention_mask, review_mask)
        text_outputs = self.encode_reviews(
            input_ids,
            inputs_embeds=inputs_embeds,
            token_mask=token_mask,
            pair_mask=_build_pair_mask(config, token_mask, review_mask),
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
        )
        encoded = HHRRSEncoderOutput(
            **text_outputs,
            memory_mask=_build_memory_mask(config, input_ids, token_mask, review_mask, history_summary_ids),
            review_ids=None if input_ids is None else input_ids.masked_fill(~review_mask, config.pad_token_id),
            review_mask=review_mask,
            copy_logits=None if self.copy_head is None else self.copy_head(text_outputs["last_hidden_state"])[..., 0],
        )

        rating_counts = None
        if self.reader_name is not None:
            if history_input_ids is None:  # plain tokenizer output: empty histories and unknown ids
                history_ratings = history_order = token_mask.new_zeros(len(token_mask), 2, 1, dtype=torch.long)
                history_input_ids = node_summary_ids = history_ratings[..., None] + config.pad_token_id
                id_digests = history_ratings[..., 0]
            elif history_ratings is None or history_order is None or id_digests is None:
                raise UserInputError("history_input_ids must come with history_ratings, history_order and id_digests.")
            text_ids = select_entity_types(config, history_input_ids)
            histories = HistoryInputs(
                text_vectors=self.encode_texts(text_ids, sources=history_sources, capacity=history_capacity),
                ratings=select_entity_types(config, history_ratings),
                order=select_entity_types(config, history_order),
                mask=text_ids[..., 0] != config.pad_token_id,
                id_digests=select_entity_types(config, id_digests),
                summary_ids=_select_optional_input(config, node_summary_ids),
                review_ids=encoded.review_ids,
                encode_texts=self.encode_texts,
            )
            encoded = HHRRSEncoderOutput(
                **encoded,
                **read_histories(config, getattr(self, self.reader_name), histories)._asdict(),
                summaries=_select_optional_input(config, history_summary_ids),
            )
            rating_counts = _select_optional_input(config, history_rating_counts)
        if self.sentiment is not None:
            encoded = self.sentiment(encoded, rating_counts)
        return self.apply_ratings(encoded, None)

    def apply_ratings(self, encoded: HHRRSEncoderOutput, rating_labels: Tensor | None) -> HHRRSEncoderOutput:
        """Returns `encoded` with the prompt of each of `rating_labels` or, for an unrated review, of its prediction."""
        if self.rating_prompt is None:
            return encoded
        prompt = self.rating_prompt(get_rating_distribution(encoded["rating_logits"], rating_labels))
        return HHRRSEncoderOutput(**{**encoded, "rating_prompt": prompt})


ENCODER_INPUTS = inspect.signature(HHRRSEncoder.forward).parameters.keys() - {"self", "return_dict", *RECORD_OPTIONS}


def create_text_inputs(config: HHRRSConfig, token_ids: Tensor) -> dict[str, Tensor]:
    """Creates the inputs that read each padded text (texts, tokens), even an empty one, as a review with no history."""
    return {"input_ids": token_ids, "attention_mask": build_text_mask(config, token_ids)}


def _select_optional_input(config: HHRRSConfig, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else select_entity_types(config, tensor)


def _get_token_masks(
    config: HHRRSConfig,
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    attention_mask: Tensor | None,
    review_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the boolean masks (batch, tokens) of the tokens to encode, and of the review's own tokens.

    They are one tensor where no earlier summary can follow the review.
    """
    inputs = [tensor for tensor in (input_ids, inputs_embeds) if tensor is not None]
    if len(inputs) != 1:
        raise UserInputError(f"Pass either input_ids or inputs_embeds, got {'both' if inputs else 'neither'}.")
    token_mask = (inputs[0].new_ones(inputs[0].shape[:2]) if attention_mask is None else attention_mask).bool()
    review_mask = token_mask if review_mask is None else review_mask.bool()
    if review_mask.shape != token_mask.shape:
        raise UserInputError(
            f"review_mask has the shape {tuple(review_mask.shape)}, but the input has {tuple(token_mask.shape)}. "
            + PROMPT_LEARNING_MESSAGE
        )
    # A model without the customer's graph must not read that history as tokens.
    return (token_mask if config.customer_graph else review_mask), review_mask


def _build_pair_mask(config: HHRRSConfig, token_mask: Tensor, review_mask: Tensor) -> Tensor:
    """Builds the mask (batch, queries or 1, keys) of the tokens that each token attends to."""
    if review_mask is token_mask or not config.isolated_review:
        return token_mask[:, None]
    # The review attends to itself, and the earlier summaries to all tokens.
    return torch.where(review_mask[..., None], review_mask[:, None], token_mask[:, None])


def _build_memory_mask(
    config: HHRRSConfig,
    input_ids: Tensor | None,
    token_mask: Tensor,
    review_mask: Tensor,
    history_summary_ids: Tensor | None,
) -> Tensor:
    """Builds the mask (batch, tokens) of the tokens that the decoder attends to.

    Under `habits_only`, these are the review's, and those that the customer repeats in the appended summaries or in the
    long history.
    """
    if review_mask is token_mask or not config.habits_only:
        return token_mask
    if input_ids is None:
        if (token_mask & ~review_mask).any():
            raise UserInputError("With earlier summaries, the encoder needs input_ids, not inputs_embeds.")
        return token_mask
    appended_ids = input_ids.masked_fill(review_mask, config.pad_token_id)
    mask = review_mask | (input_ids == config.bos_token_id) | (input_ids == config.eos_token_id)
    mask = mask | _get_repeated_token_mask(config, input_ids, appended_ids)
    if history_summary_ids is not None:
        mask = mask | _get_repeated_token_mask(
            config, input_ids, history_summary_ids[:, ENTITY_TYPES.index("customer")]
        )
    return token_mask & mask


def _get_repeated_token_mask(config: HHRRSConfig, token_ids: Tensor, summary_ids: Tensor) -> Tensor:
    """Returns which `token_ids` (batch, tokens) occur more than once in `summary_ids` (batch, any)."""
    counts = token_ids.new_zeros(len(token_ids), config.vocab_size)
    counts.scatter_add_(1, summary_ids, torch.ones_like(summary_ids))
    return counts.gather(1, token_ids) > 1
