"""The entry point of a Hugging Face Inference Endpoint."""

from transformers import pipeline

# Other arguments of `generate`, such as `custom_generate`, would let a client run code on the server.
ALLOWED_PARAMETERS = {
    "balance_ratings",
    "consensus",
    "do_sample",
    "early_stopping",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "min_confidence",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "num_beams",
    "num_return_sequences",
    "repetition_penalty",
    "summary_style",
    "temperature",
    "top_k",
    "top_p",
    "use_rating",
}


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.pipeline = pipeline(task=None, model=str(path or "."), trust_remote_code=True)

    def __call__(self, data: dict[str, object]) -> object:
        """Takes {"inputs": a review or a list of reviews, "parameters": {...}}, and returns a list of predictions."""
        inputs, parameters = data.get("inputs"), data.get("parameters") or {}
        if not isinstance(inputs, (str, dict, list)):
            raise ValueError(f"inputs must be a review or a list of reviews, got {inputs!r}.")
        if not isinstance(parameters, dict):
            raise ValueError(f"parameters must be an object, got {parameters!r}.")
        if unknown := sorted(parameters.keys() - ALLOWED_PARAMETERS):
            raise ValueError(f"parameters may hold only {sorted(ALLOWED_PARAMETERS)}, got {unknown}.")
        return self.pipeline(inputs, **parameters)
