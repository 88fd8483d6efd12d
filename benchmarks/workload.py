"""Generated reviews and a bart-base with random weights, so that a speed run needs no download and no data set.

With the output length fixed, the time depends on neither the weights nor the words, only on the lengths.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import BartConfig, BartForConditionalGeneration, BartTokenizer

_LEXICON_SIZE = 30_000


def generate_reviews(count: int, seed: int = 0) -> pa.Table:
    """Texts of about 150 tokens and summaries of about 9, with 13 reviews a customer and 80 a product."""
    generator = np.random.default_rng(seed)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    sizes = 2 + np.log2(np.arange(2, _LEXICON_SIZE + 2)).astype(int) // 3
    lexicon = np.array(["".join(generator.choice(letters, size)) for size in sizes], dtype=object)

    def generate_texts(median: float, minimum: int, maximum: int) -> list[str]:
        lengths = generator.lognormal(np.log(median), 0.6, count).clip(minimum, maximum).astype(int)
        words = lexicon[(_LEXICON_SIZE ** generator.random(lengths.sum())).astype(int) - 1]  # Zipf's law
        return [" ".join(text) for text in np.split(words, lengths.cumsum()[:-1])]

    return pa.table(
        {
            "customer_id": generator.integers(1, count // 13 + 2, count),
            "product_id": generator.integers(1, count // 80 + 2, count),
            "text": generate_texts(128, 16, 800),
            "summary": generate_texts(6, 1, 30),
            "rating": generator.choice([1, 2, 3, 4, 5], count, p=[0.05, 0.05, 0.1, 0.25, 0.55]),
            "time": 1_400_000_000 + 86_400 * generator.integers(0, 2000, count),
        }
    )


def write_corpus(directory: Path, train_count: int, test_count: int) -> None:
    reviews = generate_reviews(train_count + test_count)
    directory.mkdir()
    pq.write_table(reviews[:train_count], directory / "train.parquet")
    pq.write_table(reviews[train_count:], directory / "test.parquet")


def write_backbone(directory: Path, texts: list[str]) -> None:
    """A checkpoint with bart-base's config, and a tokenizer that is trained on `texts`."""
    sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    config = BartConfig(
        d_model=768,
        attention_dropout=0.1,
        activation_dropout=0.1,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
    )
    torch.manual_seed(0)
    BartForConditionalGeneration(config).save_pretrained(directory)
    tokenizer = ByteLevelBPETokenizer()
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.train_from_iterator(texts, config.vocab_size, 1, show_progress=False, special_tokens=special_tokens)
    tokenizer.save_model(str(directory))
    BartTokenizer.from_pretrained(directory).save_pretrained(directory)
