"""Fitting the statistics that the reranker reads. They hold nothing that only one or two customers wrote."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import optimize, sparse, special
from transformers import PreTrainedTokenizerBase

from ..data.identity import compute_customer_key
from ..review_copies import compute_copy_digest
from ..reviews import compute_digest
from ..scoring_statistics import HASH_BASE, HASH_BITS, MAX_BIGRAM_COUNT, MAX_NAME_COUNT, SummaryStatistics, look_up

MIN_CUSTOMER_COUNT = 3
_MAX_SUMMARY_COUNT = 100_000
_MAX_TEXT_COUNT = 20_000
_MAX_SUMMARY_TOKENS, _MAX_TEXT_TOKENS = 32, 400
_POLARITY_L2 = 1.0
_TEXT_EDGE_LENGTH = 40
_WORD_INSIDE_SENTENCE = re.compile(r"(?<=[a-z,] )[^\W\d_]{2,}")
_ORDINARY_WORD = re.compile(r" [^\W\d_]{2,}")


class _Sources(NamedTuple):
    """Digests (reviews,) that show which reviews were written independently."""

    customers: np.ndarray  # 0 without a customer id
    text_starts: np.ndarray  # near copies share their start or their end
    text_ends: np.ndarray
    summaries: np.ndarray


def fit_summary_statistics(
    statistics: SummaryStatistics, tokenizer: PreTrainedTokenizerBase, reviews: pa.Table
) -> None:
    """Adds `reviews`, at least one of which has a summary, to what `statistics` already hold."""
    ordinary_hashes = _index_vocabulary(statistics, tokenizer)
    reviews = reviews.filter(pc.is_valid(reviews["summary"]))
    reviews = reviews.take(np.random.default_rng(0).permutation(len(reviews))[:_MAX_SUMMARY_COUNT])
    summaries, ratings, customer_ids = (reviews[name].to_pylist() for name in ("summary", "rating", "customer_id"))
    texts = reviews["text"].to_pylist()
    token_ids = _tokenize(tokenizer, summaries, _MAX_SUMMARY_TOKENS)
    sources = _Sources(
        customers=np.array([compute_customer_key(value) if value else 0 for value in customer_ids]),
        text_starts=np.array([compute_copy_digest(text[:_TEXT_EDGE_LENGTH]) for text in texts]),
        text_ends=np.array([compute_copy_digest(text[-_TEXT_EDGE_LENGTH:]) for text in texts]),
        summaries=statistics.compute_text_hashes(token_ids).numpy(),
    )
    is_shared_word = _get_shared_word_mask(statistics, token_ids, sources, ordinary_hashes)
    _count_ngrams(statistics, token_ids, is_shared_word, sources)
    _fit_polarity(statistics, token_ids, is_shared_word, sources, np.array([rating or 0 for rating in ratings]))
    texts = texts[:_MAX_TEXT_COUNT]
    _find_names(statistics, texts, sources)
    if statistics.config.copy_weight:
        text_ids = _tokenize(tokenizer, texts, _MAX_TEXT_TOKENS)
        text_mask = _get_shared_word_mask(statistics, text_ids, sources, ordinary_hashes)
        _count_copies(statistics, statistics.word_ids[text_ids] * text_mask, token_ids[: len(texts)])


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], max_length: int) -> torch.Tensor:
    return tokenizer(
        texts, padding=True, truncation=True, max_length=max_length, split_special_tokens=True, return_tensors="pt"
    )["input_ids"]


def _index_vocabulary(statistics: SummaryStatistics, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """Fills the buffers that depend on the tokenizer alone, and returns the hashes of the ordinary words.

    A BPE vocabulary lists frequent tokens first, so a word whose first token is in lower case is not a name.
    """
    token_count = min(len(tokenizer), len(statistics.word_ids))
    texts = _decode_vocabulary(tokenizer, token_count)
    first_ids = {"": 0}
    word_ids, token_hashes = [], []
    is_lower_case: dict[str, bool] = {}  # for each word, its first token that begins with a space
    for token_id, text in enumerate(texts):
        word = "".join(filter(str.isalnum, text.casefold()))
        if "\ufffd" in text:  # part of a character's bytes, which stands for itself
            word = chr(0xF0000 + token_id % 0x10000)
        word_ids.append(first_ids.setdefault(word, token_id))
        token_hashes.append(_compute_word_hash(word) | len(word) << HASH_BITS)
        if _ORDINARY_WORD.fullmatch(text):
            is_lower_case.setdefault(word, text.islower())
    statistics.word_ids[:token_count] = torch.tensor(word_ids)
    statistics.token_hashes[:token_count] = torch.tensor(token_hashes)
    statistics.starts_word[:token_count] = torch.tensor([text.startswith(" ") for text in texts])
    return torch.tensor([_compute_word_hash(word) for word in is_lower_case if is_lower_case[word]], dtype=torch.long)


def _decode_vocabulary(tokenizer: PreTrainedTokenizerBase, token_count: int) -> list[str]:
    """Decodes each of the first `token_count` tokens after a word, since most tokenizers strip a leading space."""
    prefix_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
    prefix, *texts = tokenizer.batch_decode(
        [prefix_ids, *([*prefix_ids, index] for index in range(token_count))],
        skip_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )
    return [text.removeprefix(prefix) for text in texts]


@cache
def _compute_character_hash(character: str) -> int:
    return compute_digest(character)


def _compute_word_hash(word: str) -> int:
    word_hash = 0
    for character in reversed(word):
        word_hash = (word_hash * HASH_BASE + _compute_character_hash(character)) % 2**HASH_BITS
    return word_hash


def _find_shared_keys(keys: np.ndarray, *labels: np.ndarray) -> np.ndarray:
    """Finds the `keys` that occur with at least `MIN_CUSTOMER_COUNT` distinct values of each of the `labels`."""
    columns = {f"label_{index}": values for index, values in enumerate(labels)}
    counts = (
        pa.table({"key": keys, **columns}).group_by("key").aggregate([(name, "count_distinct") for name in columns])
    )
    min_counts = np.min([counts[f"{name}_count_distinct"].to_numpy() for name in columns], axis=0)
    return np.asarray(counts["key"].to_numpy()[min_counts >= MIN_CUSTOMER_COUNT])


def _get_shared_mask(keys: torch.Tensor, sources: _Sources) -> torch.Tensor:
    """Returns which `keys` (reviews, tokens) are not 0, and occur for `MIN_CUSTOMER_COUNT` customers in as many texts.

    One person may have written all the reviews without a customer id, and all the copies of a text.
    """
    rows, columns = (keys.numpy() * (sources.customers[: len(keys), None] != 0)).nonzero()
    shared_keys = _find_shared_keys(
        keys.numpy()[rows, columns], sources.customers[rows], sources.text_starts[rows], sources.text_ends[rows]
    )
    return torch.isin(keys, torch.from_numpy(shared_keys))


def _get_shared_word_mask(
    statistics: SummaryStatistics, token_ids: torch.Tensor, sources: _Sources, ordinary_hashes: torch.Tensor
) -> torch.Tensor:
    """Returns which `token_ids` are of a shared word, or of an ordinary word in `MIN_CUSTOMER_COUNT` reviews.

    An ordinary word identifies no one, whoever wrote it, so data without customer ids still give its polarity.
    """
    word_ids = statistics.word_ids[token_ids]
    is_boundary = statistics.starts_word[token_ids] | (word_ids == 0)
    # A word that is capitalised, or that begins the text, often has several tokens. Its last one has its hash.
    positions = torch.arange(token_ids.shape[1])
    end_indices = torch.where(is_boundary.roll(-1, -1), positions, positions[-1]).flip(-1).cummin(-1).values.flip(-1)
    word_hashes = statistics.compute_word_hashes(token_ids).gather(1, end_indices)
    rows, columns = (torch.isin(word_hashes, ordinary_hashes) & (word_ids > 0)).numpy().nonzero()
    shared_ids = _find_shared_keys(
        word_ids.numpy()[rows, columns], sources.summaries[rows], sources.text_starts[rows], sources.text_ends[rows]
    )
    return _get_shared_mask(word_ids, sources) | torch.isin(word_ids, torch.from_numpy(shared_ids))


def _count_ngrams(
    statistics: SummaryStatistics, token_ids: torch.Tensor, is_shared_word: torch.Tensor, sources: _Sources
) -> None:
    word_ids, keys = statistics.word_ids[token_ids], statistics.get_bigrams(token_ids)
    statistics.word_counts += word_ids[is_shared_word].bincount(minlength=len(statistics.word_ids))
    statistics.word_counts[0] += len(token_ids)

    earlier_keys = statistics.bigram_keys.tolist()
    polarities = dict(zip(earlier_keys, statistics.bigram_polarities.tolist(), strict=True))
    counts = Counter(dict(zip(earlier_keys, statistics.bigram_counts.tolist(), strict=True)))
    counts += Counter(keys[_get_shared_mask(keys, sources)].tolist())
    table_keys = _pad_sorted([key for key, _ in counts.most_common(MAX_BIGRAM_COUNT)], MAX_BIGRAM_COUNT)
    statistics.bigram_keys.copy_(torch.tensor(table_keys))
    statistics.bigram_counts.copy_(torch.tensor([counts[key] for key in table_keys]))
    statistics.bigram_polarities.copy_(torch.tensor([polarities.get(key, 0.0) for key in table_keys]))


def _count_copies(statistics: SummaryStatistics, text_word_ids: torch.Tensor, summary_ids: torch.Tensor) -> None:
    """Counts each word once for each review that has it in its text, and once for each that has it in both fields."""
    words = text_word_ids.sort().values
    words[:, 1:] *= words.diff() > 0
    offsets = len(statistics.word_ids) * torch.arange(len(words))[:, None]
    copied_words = words * torch.isin(words + offsets, statistics.word_ids[summary_ids] + offsets)
    for counts, word_ids in (statistics.review_counts, words), (statistics.copy_counts, copied_words):
        counts += word_ids[word_ids > 0].bincount(minlength=len(counts))


def _pad_sorted(keys: list[int], size: int) -> list[int]:
    return [-1] * (size - len(keys)) + sorted(keys)


def _fit_polarity(
    statistics: SummaryStatistics,
    token_ids: torch.Tensor,
    is_shared_word: torch.Tensor,
    sources: _Sources,
    ratings: np.ndarray,
) -> None:
    """Fits a logistic regression from words and bigrams to `ratings`, with the present weights as its prior."""
    vocab_size, keys = len(statistics.word_ids), statistics.get_bigrams(token_ids)
    bigram_indices, is_known = look_up(statistics.bigram_keys, keys)
    indices = torch.cat([statistics.word_ids[token_ids], vocab_size + bigram_indices], dim=1)
    is_shared = torch.cat([is_shared_word, is_known & _get_shared_mask(keys, sources)], dim=1)
    is_rated = torch.from_numpy(ratings > 0)
    token_ids, indices, is_shared = token_ids[is_rated], indices[is_rated], is_shared[is_rated]
    ratings = ratings[ratings > 0]
    if not is_shared.any():
        return
    shared_indices, columns = indices[is_shared].unique(return_inverse=True)
    counts = sparse.csr_array(
        (np.ones(len(columns)), (is_shared.nonzero()[:, 0].numpy(), columns.numpy())),
        shape=(len(ratings), len(shared_indices)),
    )
    prior_logits = statistics.compute_polarity(token_ids).numpy()
    targets = (ratings - 1) / (statistics.config.rating_scale - 1)
    # Low, middle and high ratings weigh the same, so that a polarity of 0 is neutral.
    _, classes, class_sizes = np.unique(np.sign(targets - 0.5), return_inverse=True, return_counts=True)
    weights = (len(targets) / len(class_sizes) / class_sizes)[classes]
    targets = (2 * targets - 0.5).clip(0, 1)

    def compute_loss(changes: np.ndarray) -> tuple[float, np.ndarray]:
        logits = prior_logits + counts @ changes
        loss = weights @ (np.logaddexp(0, logits) - targets * logits) + _POLARITY_L2 / 2 * changes @ changes
        return loss, counts.T @ (weights * (special.expit(logits) - targets)) + _POLARITY_L2 * changes

    changes = optimize.minimize(compute_loss, np.zeros(len(shared_indices)), jac=True, method="L-BFGS-B").x
    all_changes = torch.zeros(vocab_size + MAX_BIGRAM_COUNT).index_put_(
        (shared_indices,), torch.tensor(changes).float()
    )
    statistics.word_polarities += all_changes[:vocab_size]
    statistics.bigram_polarities += all_changes[vocab_size:]


def _find_names(statistics: SummaryStatistics, texts: Iterable[str], sources: _Sources) -> None:
    """Adds the names in `texts`: the words that more customers capitalise inside a sentence than do not."""
    rows_by_word = defaultdict(list)
    for row, text in enumerate(texts):
        for word in _WORD_INSIDE_SENTENCE.findall(text) if sources.customers[row] else ():
            rows_by_word[word].append(row)
    labels = sources.customers, sources.text_starts, sources.text_ends
    counts = Counter(
        {word: min(len(set(values[rows].tolist())) for values in labels) for word, rows in rows_by_word.items()}
    )
    hashes = [
        _compute_word_hash(word.casefold())
        for word, count in counts.most_common()
        if word.istitle() and count >= MIN_CUSTOMER_COUNT and count > counts[word.lower()]
    ]
    hashes += [value for value in statistics.name_hashes.tolist() if value > 0]
    table = _pad_sorted(list(dict.fromkeys(hashes))[:MAX_NAME_COUNT], MAX_NAME_COUNT)
    statistics.name_hashes.copy_(torch.tensor(table))
