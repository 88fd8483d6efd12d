"""The encoder's output, which the rating heads, the decoder, the losses and the scorer read."""

from dataclasses import dataclass

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput


@dataclass
class HHRRSEncoderOutput(BaseModelOutput):
    """The encoder's output. An optional field is None where its module is switched off or its input is absent.

    Args:
        last_hidden_state: (batch, tokens, hidden), the token states.
        memory_mask: (batch, tokens), the tokens that the decoder attends to.
        review_ids: (batch, tokens), `input_ids` with padding in place of the earlier summaries.
        nodes: (batch, graphs, nodes, hidden), the history reader's output.
        node_mask: (batch, graphs, nodes).
        node_memory: (batch, graphs, nodes, 2 * hidden), the graph attention's keys and values.
        read_weights: (batch, entity types, history), the memory network's attention in its last hop.
        summaries: (batch, entity types, tokens), the token ids that the phrase bias counts.
        sentiment: (batch, hidden), the paper's z.
        rating_logits: (batch, rating scale). For a head that reads the summary, `compute_rating_logits` gives them.
        review_mask: (batch, tokens), the review's own tokens.
        rating_prompt: (batch, hidden), which `memory` adds to each token's state.
        copy_logits: (batch, tokens), the log odds that the summary has each token's word.
    """

    # These two are always set, but `ModelOutput` requires a default of None.
    last_hidden_state: Tensor = None  # type: ignore[assignment]
    memory_mask: Tensor = None  # type: ignore[assignment]
    review_ids: Tensor | None = None
    nodes: Tensor | None = None
    node_mask: Tensor | None = None
    node_memory: Tensor | None = None
    read_weights: Tensor | None = None
    summaries: Tensor | None = None
    sentiment: Tensor | None = None
    rating_logits: Tensor | None = None
    review_mask: Tensor | None = None
    rating_prompt: Tensor | None = None
    copy_logits: Tensor | None = None

    @property
    def memory(self) -> Tensor:
        """What the decoder attends to: (batch, tokens, hidden)."""
        if self.rating_prompt is None:
            return self.last_hidden_state
        return self.last_hidden_state + self.rating_prompt[:, None]
