"""Fitting the statistics that the reranker reads. They hold nothing that only one or two customers wrote."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import optimize, sparse, special
from transformers import PreTrainedTokenizerBase

from ..reranking import MAX_BIGRAM_COUNT, MAX_NAME_COUNT, SummaryStatistics, look_up
from ..reviews import compute_digest

MIN_CUSTOMER_COUNT = 3
_MAX_SUMMARY_COUNT = 100_000
_MAX_TEXT_COUNT = 20_000
_MAX_SUMMARY_TOKENS, _MAX_TEXT_TOKENS = 32, 400
_POLARITY_L2 = 1.0
_WORD_INSIDE_SENTENCE = re.compile(r"(?<=[a-z,] )[^\W\d_]{2,}")


def fit_summary_statistics(
    statistics: SummaryStatistics, tokenizer: PreTrainedTokenizerBase, reviews: pa.Table
) -> None:
    """Adds `reviews`, at least one of which has a summary, to what `statistics` already hold."""
    _index_vocabulary(statistics, tokenizer)
    reviews = reviews.filter(pc.is_valid(reviews["summary"]))
    rows = np.random.default_rng(0).permutation(len(reviews))[:_MAX_SUMMARY_COUNT]
    summaries, ratings, customer_ids = (
        reviews[name].take(rows).to_pylist() for name in ("summary", "rating", "customer_id")
    )
    # A review without a customer id counts as that of a customer of its own.
    customers = np.array([compute_digest(value) if value else index for index, value in enumerate(customer_ids)])
    token_ids = _tokenize(tokenizer, summaries, _MAX_SUMMARY_TOKENS)
    _count_ngrams(statistics, token_ids, customers)
    _fit_polarity(statistics, token_ids, customers, np.array([rating or 0 for rating in ratings]))
    texts = reviews["text"].take(rows[:_MAX_TEXT_COUNT]).to_pylist()
    _find_names(statistics, texts, customers)
    if statistics.config.copy_weight:
        _count_copies(statistics, _tokenize(tokenizer, texts, _MAX_TEXT_TOKENS), token_ids[: len(texts)], customers)


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], max_length: int) -> torch.Tensor:
    return tokenizer(
        texts, padding=True, truncation=True, max_length=max_length, split_special_tokens=True, return_tensors="pt"
    )["input_ids"]


def _index_vocabulary(statistics: SummaryStatistics, tokenizer: PreTrainedTokenizerBase) -> None:
    token_count = min(len(tokenizer), len(statistics.word_ids))
    texts = tokenizer.batch_decode(
        [[index] for index in range(token_count)], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    first_ids = {"": 0}
    word_ids, token_hashes = [], []
    for token_id, text in enumerate(texts):
        word = "".join(filter(str.isalnum, text.casefold()))
        if "\ufffd" in text:  # part of a character's bytes, which stands for itself
            word = chr(0xF0000 + token_id % 0x10000)
        word_ids.append(first_ids.setdefault(word, token_id))
        token_hashes.append(_compute_word_hash(word))
    statistics.word_ids[:token_count] = torch.tensor(word_ids)
    statistics.token_hashes[:token_count] = torch.tensor(token_hashes)
    statistics.starts_word[:token_count] = torch.tensor([text.startswith(" ") for text in texts])


@cache
def _compute_character_hash(character: str) -> int:
    return compute_digest(character) % 2**40  # sums of these do not overflow


def _compute_word_hash(word: str) -> int:
    return sum(map(_compute_character_hash, word))


def _get_shared_mask(keys: torch.Tensor, customers: np.ndarray) -> torch.Tensor:
    """Which `keys` (summaries, tokens) are not 0, and occur for at least `MIN_CUSTOMER_COUNT` customers."""
    rows, columns = keys.numpy().nonzero()
    table = pa.table({"key": keys.numpy()[rows, columns], "customer": customers[rows]})
    counts = table.group_by("key").aggregate([("customer", "count_distinct")])
    shared_keys = counts["key"].to_numpy()[counts["customer_count_distinct"].to_numpy() >= MIN_CUSTOMER_COUNT]
    return torch.isin(keys, torch.from_numpy(shared_keys))


def _count_ngrams(statistics: SummaryStatistics, token_ids: torch.Tensor, customers: np.ndarray) -> None:
    word_ids, keys = statistics.word_ids[token_ids], statistics.get_bigrams(token_ids)
    statistics.word_counts += word_ids[_get_shared_mask(word_ids, customers)].bincount(
        minlength=len(statistics.word_ids)
    )
    statistics.word_counts[0] += len(token_ids)

    earlier_keys = statistics.bigram_keys.tolist()
    polarities = dict(zip(earlier_keys, statistics.bigram_polarities.tolist(), strict=True))
    counts = Counter(dict(zip(earlier_keys, statistics.bigram_counts.tolist(), strict=True)))
    counts += Counter(keys[_get_shared_mask(keys, customers)].tolist())
    table_keys = _pad_sorted([key for key, _ in counts.most_common(MAX_BIGRAM_COUNT)], MAX_BIGRAM_COUNT)
    statistics.bigram_keys.copy_(torch.tensor(table_keys))
    statistics.bigram_counts.copy_(torch.tensor([counts[key] for key in table_keys]))
    statistics.bigram_polarities.copy_(torch.tensor([polarities.get(key, 0.0) for key in table_keys]))


def _count_copies(
    statistics: SummaryStatistics, text_ids: torch.Tensor, summary_ids: torch.Tensor, customers: np.ndarray
) -> None:
    """Counts each word once for each review that has it in its text, and once for each that has it in both fields."""
    words = statistics.word_ids[text_ids].sort().values
    words[:, 1:] *= words.diff() > 0
    offsets = len(statistics.word_ids) * torch.arange(len(words))[:, None]
    copied_words = words * torch.isin(words + offsets, statistics.word_ids[summary_ids] + offsets)
    for counts, word_ids in (statistics.review_counts, words), (statistics.copy_counts, copied_words):
        counts += word_ids[_get_shared_mask(word_ids, customers)].bincount(minlength=len(counts))


def _pad_sorted(keys: list[int], size: int) -> list[int]:
    return [-1] * (size - len(keys)) + sorted(keys)


def _fit_polarity(
    statistics: SummaryStatistics, token_ids: torch.Tensor, customers: np.ndarray, ratings: np.ndarray
) -> None:
    """Logistic regression from a summary's words and bigrams to its rating, with the present weights as its prior."""
    is_rated = ratings > 0
    token_ids, customers, ratings = token_ids[torch.from_numpy(is_rated)], customers[is_rated], ratings[is_rated]
    vocab_size = len(statistics.word_ids)
    bigram_indices, is_known = look_up(statistics.bigram_keys, statistics.get_bigrams(token_ids))
    indices = torch.cat([statistics.word_ids[token_ids], torch.where(is_known, vocab_size + bigram_indices, 0)], dim=1)
    is_shared = _get_shared_mask(indices, customers)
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


def _find_names(statistics: SummaryStatistics, texts: Iterable[str], customers: np.ndarray) -> None:
    """A name is a word that more customers capitalise inside a sentence than do not."""
    customers_by_word = defaultdict(set)
    for text, customer in zip(texts, customers.tolist(), strict=False):
        for word in _WORD_INSIDE_SENTENCE.findall(text):
            customers_by_word[word].add(customer)
    counts = Counter({word: len(users) for word, users in customers_by_word.items()})
    hashes = [
        _compute_word_hash(word.casefold())
        for word, count in counts.most_common()
        if word.istitle() and count >= MIN_CUSTOMER_COUNT and count > counts[word.lower()]
    ]
    hashes += [value for value in statistics.name_hashes.tolist() if value > 0]
    table = _pad_sorted(list(dict.fromkeys(hashes))[:MAX_NAME_COUNT], MAX_NAME_COUNT)
    statistics.name_hashes.copy_(torch.tensor(table))
