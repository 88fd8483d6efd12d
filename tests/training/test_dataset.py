from datasets import Dataset
from support.factories import create_model, create_trainer, generate_reviews
from transformers import Seq2SeqTrainingArguments

from modeling_hhrrs import HHRRSTrainer
from modeling_hhrrs.review_tokens import tokenize_texts


def test_each_text_is_tokenized_once_in_a_run(bart, tmp_path, monkeypatch):
    model, reviews, tokenized = create_model(bart), generate_reviews(60), []

    def record_texts(tokenizer, texts, max_length):
        tokenized.extend(texts)
        return tokenize_texts(tokenizer, texts, max_length)

    monkeypatch.setattr("modeling_hhrrs.processing_hhrrs.tokenize_texts", record_texts)
    create_trainer(model, tmp_path, reviews, num_train_epochs=3, per_device_train_batch_size=4).train()
    long_texts = [text for text in tokenized if any(map(str.isdigit, text.split()[1:]))]  # no summary has a number
    assert len(long_texts) == len(set(long_texts)) > len(reviews)


def test_training_and_evaluation_draw_histories_from_training_rows_alone(bart, tmp_path):
    reviews, history_texts = generate_reviews(60, customers=3), set()
    model = create_model(bart)

    def collate(batch):
        for review in batch:
            history_texts.update(entry["text"] for entry in review["customer_history"] + review["product_history"])
        return model.processor(batch)

    args = Seq2SeqTrainingArguments(str(tmp_path), max_steps=2, save_strategy="no", use_cpu=True)
    trainer = HHRRSTrainer(model, args, collate, Dataset.from_list(reviews[:30]), reviews[30:], model.processor)
    trainer.train()
    metrics = trainer.evaluate(max_length=5)
    assert {"eval_rouge1", "eval_rougeL", "eval_macro_f1", "eval_balanced_accuracy"} <= metrics.keys()
    assert history_texts and history_texts <= {review["text"] for review in reviews[:30]}
