import transformers

from modeling_hhrrs.study.baselines import predict_first_words


def test_first_words_are_the_first_8():
    predictions = predict_first_words(None, None, ["1 2 3 4\n5 6 7 8 9", "short"])
    assert [prediction["summary"] for prediction in predictions] == ["1 2 3 4 5 6 7 8", "short"]


def test_classifier_learns_ratings_and_predicts_them_in_order(run_rows, read_results, bart, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bart)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.set_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    flags = f"reference: classifier, model_name_or_path: {tmp_path / 'bert'}, learning_rate: 1e-2, max_steps: 80"
    run_rows(f"bert: {{{flags}}}", "--bf16", "false")
    (result,) = read_results()
    assert result["scores"]["samples"].keys() == {"macro_f1", "macro_f1_balanced"}
    assert result["figures"]["macro_f1"] > 70
