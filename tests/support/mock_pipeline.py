"""A pipeline with known outputs, for testing the commands' handling of predictions."""

from modeling_hhrrs.evaluation import inference
from modeling_hhrrs.runtime.loading import load_trained_model


class MockPipeline:
    """Summarises a review by its first word, with a hundredth of the number that ends its text as the confidence."""

    def __init__(self, model, history, device, use_rating=True, **options):
        self.processor = model.processor
        self.use_rating = use_rating

    def get_batch_size(self):
        return 1

    def __call__(self, reviews):
        return [self._predict(review) for review in reviews]

    def _predict(self, review):
        if not review["text"]:
            return {"summary": None, "rating": None, "rating_scores": None, "confidence": None, "rating_used": False}
        words = review["text"].split()
        return {
            "summary": words[0],
            "rating": 3,
            "rating_scores": [0.2] * 5,
            "confidence": min(int(words[-1]) / 100, 1.0) if words[-1].isdecimal() else None,
            "rating_used": self.use_rating and review["rating"] is not None,
        }


def install_mock_pipeline(monkeypatch, has_confidence=True):
    """Makes the commands use `MockPipeline`, and a model with or without a fitted confidence."""

    def load_model(*args, **kwargs):
        model = load_trained_model(*args, **kwargs)
        vars(model.config)["confidence_weights"] = [0.0] if has_confidence else None
        return model

    monkeypatch.setattr(inference, "load_trained_model", load_model)
    monkeypatch.setattr(inference, "HHRRSPipeline", MockPipeline)
