"""A pipeline with known outputs, for testing the commands' handling of predictions."""

from modeling_hhrrs.evaluation import inference
from modeling_hhrrs.pipeline_hhrrs import _create_empty_prediction


class MockPipeline:
    """Summarises a review by its first word, with a hundredth of the number that ends its text as the confidence."""

    def __init__(self, model, history, device, use_rating=True, min_confidence=0, **options):
        self.processor = model.processor
        self.use_rating = use_rating
        self.min_confidence = min_confidence

    def get_batch_size(self):
        return 1

    def __call__(self, reviews):
        return [self._predict(review) for review in reviews]

    def _predict(self, review):
        if not review["text"]:
            return _create_empty_prediction()
        words = review["text"].split()
        confidence = min(int(words[-1]) / 100, 1.0) if words[-1].isdecimal() else None
        return {
            "summary": words[0],
            "rating": 3,
            "rating_scores": [0.2] * 5,
            "confidence": confidence,
            "needs_review": None if confidence is None else confidence < self.min_confidence,
            "rating_used": self.use_rating and review["rating"] is not None,
        }


def install_mock_pipeline(monkeypatch):
    monkeypatch.setattr(inference, "HHRRSPipeline", MockPipeline)
