"""The prompt by which a rating steers the decoder."""

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .encoder_output import HHRRSEncoderOutput
from .layers import IGNORE_INDEX, ZeroDense

_HASH_MULTIPLIER, _HASH_MODULUS = 610, 987  # their ratio is near the golden one, which spreads similar sums evenly


class RatingPrompt(nn.Module):
    """Embeds a distribution over the ratings, as a vector that is added to each state that the decoder attends to.

    A shift of all keys leaves the attention weights as they are, and a shift of all values is added to the attention's
    output. So each decoder layer reads the rating at each step, with no further token.
    """

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.output = ZeroDense(config.rating_scale - 1, config.d_model)

    def forward(self, probabilities: Tensor) -> Tensor:
        """Maps `probabilities` (batch, rating scale) to the prompts (batch, hidden)."""
        # One feature for each threshold, so that adjacent ratings share most of their weights.
        above_threshold = 1 - probabilities.cumsum(-1)[:, :-1]
        return self.output((2 * above_threshold - 1).to(self.output.weight.dtype))


def get_rating_distribution(rating_logits: Tensor, rating_labels: Tensor | None) -> Tensor:
    """Returns (batch, rating scale): one-hot where `rating_labels` (batch,) has a rating, and else the prediction."""
    predicted = rating_logits.detach().float().softmax(-1)
    if rating_labels is None:
        return predicted
    is_label = rating_labels[:, None] == torch.arange(predicted.shape[-1], device=predicted.device)
    return torch.where(rating_labels[:, None] == IGNORE_INDEX, predicted, is_label.float())


def drop_rating_labels(rating_labels: Tensor, encoded: HHRRSEncoderOutput, fraction: float) -> Tensor:
    """Marks a `fraction` of `rating_labels` as unrated.

    A hash of each review's tokens decides, so that the loss does not depend on how a batch is cut.
    """
    if encoded.review_ids is None:
        return rating_labels
    hashes = (encoded.review_ids * encoded["review_mask"]).sum(-1) * _HASH_MULTIPLIER % _HASH_MODULUS
    return rating_labels.masked_fill(hashes < fraction * _HASH_MODULUS, IGNORE_INDEX)
