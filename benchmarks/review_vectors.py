"""How much a review's vector differs from one review to the next, for each way of pooling the encoder's states.

python benchmarks/review_vectors.py DATA_DIRECTORY MODEL [MODEL ...]

A MODEL is a BART or an HHRRS. Prints one line of JSON for each: over the first 100 validation reviews, the vectors'
mean distance from their centre, as a percentage of their mean norm.
"""

import argparse
import json

import torch
import transformers

from modeling_hhrrs import load_reviews

REVIEW_COUNT = 100
MAX_TOKENS = 400


def compute_relative_spread(vectors: list[torch.Tensor]) -> float:
    stacked = torch.stack(vectors)
    return 100 * float((stacked - stacked.mean(0)).norm(dim=-1).mean() / stacked.norm(dim=-1).mean())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    texts = load_reviews(args.data, "validation")[:REVIEW_COUNT]["text"]
    for name in args.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        encoder = transformers.BartModel.from_pretrained(name).encoder
        inputs = (tokenizer(text, truncation=True, max_length=MAX_TOKENS, return_tensors="pt") for text in texts)
        states = [encoder(tokens.input_ids).last_hidden_state[0] for tokens in inputs]
        metrics = {
            "first_token": compute_relative_spread([review_states[0] for review_states in states]),
            "mean": compute_relative_spread([review_states.mean(0) for review_states in states]),
        }
        print(json.dumps({"model": name, **metrics}), flush=True)


if __name__ == "__main__":
    main()
