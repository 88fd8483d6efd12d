"""A report's encoders, replaced by rules on words."""

import json

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

from modeling_hhrrs.report.opinions import EXAMPLES_PATH

KINDS = ["praise", "complaint", "background"]
PRAISE_WORDS, COMPLAINT_WORDS = ("great", "love", "warm"), ("broke", "leaks", "never", "dry skin")
LOGITS = {"praise": [-4, -2, 0, 2, 4], "complaint": [4, 2, 0, -2, -4], "background": [0, 0, 0, 0, 0]}
EXAMPLE_KINDS = {row["text"]: row["kind"] for row in map(json.loads, EXAMPLES_PATH.read_bytes().splitlines())}


def get_sentiment(text):
    has_praise, has_complaint = (any(map(text.lower().count, words)) for words in (PRAISE_WORDS, COMPLAINT_WORDS))
    return "background" if has_praise == has_complaint else "praise" if has_praise else "complaint"


class MockEncoders:
    """Rates "I have dry skin" as negative, as a rating head does, but encodes it as background."""

    def __init__(self, model, *arguments):
        self.config = model.config

    def encode_texts(self, texts):
        kinds = ["background" if "I have" in text else EXAMPLE_KINDS.get(text, get_sentiment(text)) for text in texts]
        vectors = np.eye(3)[list(map(KINDS.index, kinds))].repeat(20, axis=1)
        return np.array([LOGITS[get_sentiment(text)] for text in texts], np.float32), vectors

    def embed_sentences(self, texts):
        return HashingVectorizer(n_features=256).transform(["", *texts]).toarray()[1:]
