"""Builds a model's card, with the metadata of the card that it replaces."""

import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import ModelCard

from ..checkpoint_stamps import MINIMAL_CARD_TEXT, add_card_stamp, read_card_stamp, read_owner_metadata

# The last sections of every card.
CARD_FOOTER = Path(__file__).with_name("card_footer.md").read_text(encoding="utf-8")


def merge_cards(
    card: str | None, previous_card: str | None, name: str, weights_digest: str, tags: Iterable[str] = ()
) -> str:
    """Returns a stamped card with the text of `card`, and the owner's metadata of both cards, such as the licence.

    Args:
        card: The model's own card. If it was generated for other weights, its text and metrics are dropped.
        previous_card: The card that the result will replace.
        name: The model's name in the usage example.
        weights_digest: The result of `compute_weights_digest`.
        tags: Tags to add.
    """
    stamp = read_card_stamp(card)
    text = stamp.text if stamp and stamp.weights_digest == weights_digest else f"{MINIMAL_CARD_TEXT}\n{CARD_FOOTER}"
    name = re.sub(r"[^\w./ -]", "_", name)  # it becomes a Python string literal
    result = ModelCard(re.sub(r'^MODEL = ".*"$', f'MODEL = "{name}"', text, flags=re.MULTILINE))
    tags = [*result.data["tags"], *tags]
    for metadata in read_owner_metadata(card), read_owner_metadata(previous_card):
        tags += metadata.get("tags") or ()
        if result.data.get("language"):
            metadata.pop("language", None)
        for key, value in sorted(metadata.items()):
            result.data[key] = value
    result.data["tags"] = list(dict.fromkeys(tags))
    return add_card_stamp(str(result), weights_digest)
