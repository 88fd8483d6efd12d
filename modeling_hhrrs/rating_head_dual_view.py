"""The second rating head of the baseline `dualview`, which only trains, and its loss terms."""

from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .encoder_output import HHRRSEncoderOutput
from .layers import Dense, ZeroDense, compute_attention, masked_softmax, normalize
from .losses import LossInputs, LossTerm, compute_rating_loss, count_rated_summaries, count_summaries
from .rating_heads import RatingHead, SummaryStates, create_classifier_layers


class SummaryViewHead(RatingHead):
    """The second classifier of Chan et al., "A Unified Dual-view Model for Review Summarization and Sentiment
    Classification with Inconsistency Loss" (2020): two hops of attention pool the decoder's states.

    g = sum_t softmax(w . h_t) h_t;  logits = MLP(sum_t softmax(W g . h_t / sqrt(d)) h_t)
    """

    reads_summary = True

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.glimpse = ZeroDense(config.d_model, 1)
        self.query = Dense(config.d_model, config.d_model)
        self.classifier = nn.Sequential(*create_classifier_layers(config))

    def forward(self, encoded: HHRRSEncoderOutput, summary: SummaryStates | None) -> Tensor:
        assert summary is not None
        states = normalize(summary.states)
        glimpse = masked_softmax(self.glimpse(states).mT, summary.mask[:, None]) @ states
        return self.classifier((compute_attention(self.query(glimpse), states, summary.mask) @ states)[:, 0])


def compute_inconsistency_loss(inputs: LossInputs) -> Tensor:
    """Computes each review's KL(summary view || source view) of the rating distributions. Both get its gradient."""
    assert inputs.rating_logits is not None and inputs.summary_view_logits is not None
    source, summary = (logits.float().log_softmax(-1) for logits in (inputs.rating_logits, inputs.summary_view_logits))
    return nn.functional.kl_div(source, summary, reduction="none", log_target=True).sum(-1)


def get_dual_view_terms(weight: float, ordinal_weight: float) -> dict[str, LossTerm]:
    """Returns the two terms that the second head adds to the loss, each with `weight`."""

    def compute_summary_view_loss(inputs: LossInputs) -> Tensor:
        return compute_rating_loss(inputs, inputs.summary_view_logits, ordinal_weight)

    return {
        "summary_view": LossTerm(weight, compute_summary_view_loss, count_rated_summaries),
        "inconsistency": LossTerm(weight, compute_inconsistency_loss, count_summaries),
    }
