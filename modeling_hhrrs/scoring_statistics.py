"""What the training summaries of several customers have in common, as tables that are saved with the weights."""

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig

MAX_BIGRAM_COUNT = 2**16
MAX_NAME_COUNT = 2**14
# A text's hash is a polynomial in HASH_BASE, modulo 2**HASH_BITS, with a coefficient for each letter or digit.
HASH_BITS, HASH_BASE = 48, 0x5DEECE66D
_HASH_MASK = 2**HASH_BITS - 1
_BIGRAM_INTERPOLATION = 0.8
_COPY_PRIOR, _COPY_PSEUDOCOUNT = 0.06, 5  # the copy rate of an unseen word, and its weight in reviews


class SummaryStatistics(nn.Module):
    """What the training summaries of several customers have in common. `fit_summary_statistics` fills the buffers.

    Attributes:
        word_ids: For each token, the first token that equals it apart from case and punctuation, or 0 for a token
            with no letter or digit.
        token_hashes: For each token, the hash of its letters and digits, and above `HASH_BITS` their count. Format
            versions 4 and 5 have a count of 0, under which a text's hash is the sum of its tokens' hashes.
        starts_word: For each token, whether it begins with a space.
        name_hashes: The sorted hashes of the words that the training reviews capitalise.
        bigram_keys: The sorted keys of the most frequent bigrams, from `get_bigrams`.
        word_counts, bigram_counts: A language model of the training summaries. Word id 0 counts the summaries.
        word_polarities, bigram_polarities: The weights of a logistic regression from a summary to its rating.
        review_counts, copy_counts: For each word, the number of training reviews that have it in their text, and of
            those that have it in their summary too. They exist only where `copy_weight` is above 0.
    """

    word_ids: Tensor
    token_hashes: Tensor
    starts_word: Tensor
    name_hashes: Tensor
    bigram_keys: Tensor
    word_counts: Tensor
    bigram_counts: Tensor
    word_polarities: Tensor
    bigram_polarities: Tensor
    review_counts: Tensor
    copy_counts: Tensor

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.config = config
        copy_names = ("review_counts", "copy_counts") if config.copy_weight else ()
        for name in "word_ids", "token_hashes", "word_counts", *copy_names:
            self.register_buffer(name, torch.zeros(config.vocab_size, dtype=torch.long))
        self.register_buffer("starts_word", torch.zeros(config.vocab_size, dtype=torch.bool))
        self.register_buffer("word_polarities", torch.zeros(config.vocab_size))
        self.vocabulary_buffer_names = tuple(name for name, _ in self.named_buffers())
        self.register_buffer("name_hashes", torch.full((MAX_NAME_COUNT,), -1))
        self.register_buffer("bigram_keys", torch.full((MAX_BIGRAM_COUNT,), -1))
        self.register_buffer("bigram_counts", torch.zeros(MAX_BIGRAM_COUNT, dtype=torch.long))
        self.register_buffer("bigram_polarities", torch.zeros(MAX_BIGRAM_COUNT))

    @property
    def is_outdated(self) -> bool:
        """Whether format version 4 or 5 fitted the statistics, which can then hold the words of a single author."""
        return bool(self.token_hashes.any()) and not (self.token_hashes >> HASH_BITS).any()

    def resize_vocabulary(self, vocab_size: int) -> None:
        """Resizes the buffers to `vocab_size`. An added token is no word until the statistics are fitted again."""
        for name in self.vocabulary_buffer_names:
            values = self.get_buffer(name)
            setattr(self, name, nn.functional.pad(values, (0, vocab_size - len(values))))

    def get_bigrams(self, token_ids: Tensor) -> Tensor:
        """Returns the key of the word at each of `token_ids` and the word before it, or 0 for punctuation and padding.

        A key is `previous word id * 2**32 + word id`, where a summary's start and end have the word id 0.
        """
        word_ids = self.word_ids[token_ids]
        positions = torch.arange(token_ids.shape[-1], device=token_ids.device)
        latest_ids = word_ids.gather(-1, torch.where(word_ids > 0, positions, 0).cummax(-1).values)
        previous_ids = nn.functional.pad(latest_ids[..., :-1], (1, 0))
        return torch.where((word_ids > 0) | (token_ids == self.config.eos_token_id), (previous_ids << 32) + word_ids, 0)

    def compute_polarity(self, token_ids: Tensor) -> Tensor:
        """Computes the log odds that each summary (..., tokens) has a high rating and not a low one."""
        indices, is_known = look_up(self.bigram_keys, self.get_bigrams(token_ids))
        bigram_polarities = torch.where(is_known, self.bigram_polarities[indices], 0)
        return (self.word_polarities[self.word_ids[token_ids]] + bigram_polarities).sum(-1, dtype=torch.float)

    def compute_log_prob(self, token_ids: Tensor) -> Tensor:
        """Computes the log probability of the words of each summary (..., tokens) under the bigram model.

        The summary's end is left out, since a phrase that is cut short would otherwise seem specific.
        """
        keys, word_ids = self.get_bigrams(token_ids), self.word_ids[token_ids]
        indices, is_known = look_up(self.bigram_keys, keys)
        bigram_probs = torch.where(is_known, self.bigram_counts[indices], 0) / self.word_counts[keys >> 32].clamp(min=1)
        word_probs = (self.word_counts[word_ids] + 0.1) / (self.word_counts.sum() + 1)
        return torch.where(word_ids > 0, word_probs.lerp(bigram_probs, _BIGRAM_INTERPOLATION).log(), 0).sum(-1)

    def compute_copy_rates(self, word_ids: Tensor) -> Tensor:
        """Computes the probability that a summary has each of `word_ids`, given that its review has it."""
        copy_counts = self.copy_counts[word_ids] + _COPY_PRIOR * _COPY_PSEUDOCOUNT
        return copy_counts / (self.review_counts[word_ids] + _COPY_PSEUDOCOUNT)

    def compute_word_hashes(self, token_ids: Tensor) -> Tensor:
        """Hashes the word at each of `token_ids` (..., tokens) up to that token. A token that is no word gives 0."""
        return self.compute_segment_hashes(token_ids, self.starts_word[token_ids] | (self.token_hashes[token_ids] == 0))

    def compute_text_hashes(self, token_ids: Tensor) -> Tensor:
        """Hashes each text of `token_ids` (..., tokens), regardless of case, punctuation or tokenisation."""
        hashes = self.token_hashes[token_ids]
        lengths = hashes >> HASH_BITS
        return _shift_hashes(hashes, lengths.cumsum(-1) - lengths).sum(-1) & _HASH_MASK

    def compute_segment_hashes(self, token_ids: Tensor, is_start: Tensor) -> Tensor:
        """Hashes the text up to each of `token_ids` (..., tokens), from the latest token where `is_start` is set."""
        positions = torch.arange(token_ids.shape[-1], device=token_ids.device)
        start_indices = torch.where(is_start, positions, 0).cummax(-1).values
        hashes = self.token_hashes[token_ids]
        lengths = hashes >> HASH_BITS
        offsets = lengths.cumsum(-1) - lengths
        terms = _shift_hashes(hashes, offsets - offsets.gather(-1, start_indices))
        totals = terms.cumsum(-1)
        return (totals - (totals - terms).gather(-1, start_indices)) & _HASH_MASK


def _shift_hashes(hashes: Tensor, offsets: Tensor) -> Tensor:
    """Shifts the `hashes` of tokens by `offsets` characters. int64 overflow leaves the low `HASH_BITS` bits exact."""
    return hashes * torch.full_like(offsets, HASH_BASE).pow(offsets)


def look_up(sorted_table: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index of each of `keys` in `sorted_table`, and whether the key is there."""
    indices = torch.searchsorted(sorted_table, keys.contiguous()).clamp(max=len(sorted_table) - 1)
    return indices, sorted_table[indices] == keys
