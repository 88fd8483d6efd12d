"""Backbones other than an English BART, each tiny and random, with its own kind of tokenizer."""

import ctranslate2
import pytest
import torch
from support.factories import MOODS, WORDS, create_model, create_randomized_model, create_trainer, generate_reviews
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BartConfig,
    BarthezTokenizer,
    BertTokenizer,
    GenerationMixin,
    MBart50Tokenizer,
    MBartConfig,
    MBartTokenizer,
    T5Config,
    pipeline,
)

from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSPipeline, HHRRSProcessor, UserInputError
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.training.text_fit import check_tokenizer_fit

CHINESE_SUMMARY = "很好用的iphone 12，电池3.5天!"  # noqa: RUF001
CHARACTERS = sorted({*"abcdefghijklmnopqrstuvwxyz0123456789|<>_.!"})
PIECES = [(f"▁{word}", -1.0) for word in (*WORDS, *MOODS, "")] + [(character, -5.0) for character in CHARACTERS]
MBART_SETTINGS = {"scale_embedding": True, "activation_function": "relu"}


def create_bert_tokenizer():
    chinese_characters = sorted(character for character in set(CHINESE_SUMMARY) if not character.isascii())
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *MOODS, *chinese_characters, *CHARACTERS]
    tokens += [f"##{character}" for character in CHARACTERS]
    return BertTokenizer({token: index for index, token in enumerate(tokens)})


def create_backbone(name):
    """Returns a tokenizer, a config class, and the settings in which the real checkpoints differ from BART's."""
    if name == "chinese":
        token_ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
        return create_bert_tokenizer(), BartConfig, token_ids | {"forced_eos_token_id": 3}
    special_pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    if name == "barthez":
        tokenizer = BarthezTokenizer([*special_pieces, *PIECES, ("<mask>", 0.0)])
        # The class takes its template from a checkpoint's tokenizer.json.
        template = TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
        tokenizer.backend_tokenizer.post_processor = template
        return tokenizer, MBartConfig, MBART_SETTINGS
    if name == "mbart-25":
        return MBartTokenizer([*special_pieces, *PIECES]), MBartConfig, MBART_SETTINGS
    return MBart50Tokenizer([*special_pieces[:3], *PIECES]), MBartConfig, MBART_SETTINGS


def save_backbone(name, directory):
    tokenizer, config_class, settings = create_backbone(name)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    settings = settings | {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
    config = config_class(vocab_size=len(tokenizer), d_model=32, max_position_embeddings=128, init_std=0.1, **settings)
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if "norm" in parameter_name:  # or a normalisation that is skipped or repeated would go unnoticed
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module", params=["chinese", "barthez", "mbart-50"])
def backbone(request, tmp_path_factory):
    return save_backbone(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("recipe", [None, "paper"])
@pytest.mark.parametrize("output_hidden_states", [False, True])
def test_an_untrained_model_gives_the_backbones_logits(backbone, recipe, output_hidden_states):
    model = create_model(backbone, recipe, language="de", customer_summaries=0).eval()
    model.processor.history = generate_reviews(60)
    inputs = model.processor(generate_reviews(5))
    stock_inputs = {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")}
    expected = AutoModelForSeq2SeqLM.from_pretrained(backbone)(**stock_inputs, output_hidden_states=True)
    actual = model(**inputs, output_hidden_states=output_hidden_states)
    torch.testing.assert_close(actual.logits, expected.logits)
    if output_hidden_states:
        torch.testing.assert_close(actual.decoder_hidden_states, expected.decoder_hidden_states)


def test_a_history_texts_vector_is_the_backbones_first_state(backbone):
    model = create_model(backbone, "paper", language="de").eval()
    inputs = model.processor(["amp cable", "case pick strap"])
    stock_encoder = AutoModelForSeq2SeqLM.from_pretrained(backbone).get_encoder()
    expected = stock_encoder(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state[:, 0]
    torch.testing.assert_close(model.get_encoder().encode_texts(inputs["input_ids"]), expected)


def test_the_static_search_gives_the_tokens_of_the_stock_one(backbone):
    model = create_randomized_model(backbone, language="de", consensus=False)
    inputs = {name: value for name, value in model.processor(generate_reviews(6)).items() if "label" not in name}
    assert torch.equal(model.generate(**inputs, max_length=8), GenerationMixin.generate(model, **inputs, max_length=8))


def test_the_processor_frames_a_text_as_the_tokenizer_does_and_takes_no_typed_special_token(backbone):
    processor = create_model(backbone, language="de").processor
    tokenizer = processor.tokenizer
    assert processor("good amp")["input_ids"][0].tolist() == tokenizer("good amp")["input_ids"]
    typed = processor(f"good {tokenizer.pad_token} {tokenizer.bos_token} amp")["input_ids"][0, 1:].tolist()
    assert not {tokenizer.pad_token_id, tokenizer.bos_token_id} & set(typed)


def test_a_trained_model_reloads_and_writes_the_words_of_its_summaries(backbone, cli, data, tmp_path):
    flags = ["--language", "de", "--num_train_epochs", 10, "--learning_rate", 1e-2, "--freeze_embeddings", "false"]
    cli("train", data, "--output_dir", tmp_path, "--model_name_or_path", backbone, "--bf16", "false", *flags)
    summarize = pipeline(model=str(tmp_path), trust_remote_code=True)
    tokenizer = summarize.processor.tokenizer
    assert summarize.model.config.bos_token_id == tokenizer.bos_token_id == tokenizer("amp")["input_ids"][0]
    assert isinstance(tokenizer, MBart50Tokenizer) == (tokenizer.bos_token == "de_DE")
    assert summarize("5 good amp case.", summary_style="quote")[0]["summary"] == "5 good amp case"
    for prediction in summarize(generate_reviews(8, seed=1), summary_style="generate"):
        assert prediction["summary"].split()[0] in MOODS


def test_activation_checkpointing_and_int8_run(backbone, tmp_path):
    model = create_model(backbone, "paper", language="de")
    assert create_trainer(model, tmp_path, max_steps=1, gradient_checkpointing=True).train().training_loss > 0
    (expected,) = HHRRSPipeline(model.eval(), device="cpu")("good amp", max_length=5)
    (actual,) = HHRRSPipeline(model, int8=True)("good amp", max_length=5)
    assert actual["rating_scores"] == pytest.approx(expected["rating_scores"], abs=0.05)


def test_the_export_is_a_stock_model_of_the_backbones_type(backbone, cli, tmp_path):
    model = create_model(backbone, "bart", language="de").eval()
    model.save_pretrained(tmp_path / "model")
    cli("export", tmp_path / "model", tmp_path / "stock")
    stock_model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "stock")
    assert type(stock_model) is type(AutoModelForSeq2SeqLM.from_pretrained(backbone))
    tokens = stock_model.generate(**AutoTokenizer.from_pretrained(tmp_path / "stock")("good amp", return_tensors="pt"))
    assert torch.equal(tokens, model.generate(**model.processor("good amp")))

    converted = ctranslate2.converters.TransformersConverter(str(tmp_path / "stock")).convert(str(tmp_path / "ct2"))
    batch, tokenizer = model.processor({"text": "good amp", "summary": "poor case"}), model.processor.tokenizer
    source, target = (tokenizer.convert_ids_to_tokens(batch[name][0].tolist()) for name in ("input_ids", "labels"))
    (result,) = ctranslate2.Translator(converted).score_batch([source], [target[:-1]])  # it adds the end token
    expected = model(**batch).logits[0].log_softmax(-1).gather(1, batch["labels"].T)[:, 0]
    assert result.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_saved_tokenizers_plain_output_is_valid_input(backbone, tmp_path):
    model = create_model(backbone, language="de").eval()
    model.save_pretrained(tmp_path)
    inputs = AutoTokenizer.from_pretrained(tmp_path)("good amp", return_tensors="pt")
    torch.testing.assert_close(model(**inputs).logits, model(**model.processor("good amp")).logits)


def test_fine_tuning_cannot_change_the_language_of_mbart_50(tmp_path):
    create_model(save_backbone("mbart-50", tmp_path / "backbone"), language="fr").save_pretrained(tmp_path / "model")
    assert create_model(tmp_path / "model").processor.tokenizer.bos_token == "fr_XX"
    with pytest.raises(UserInputError, match="trained in fr_XX, so language cannot change to de"):
        create_model(tmp_path / "model", language="de")


def test_a_token_for_each_chinese_character_fits_short_reviews():
    assert check_tokenizer_fit(create_bert_tokenizer(), read_table([{"text": CHINESE_SUMMARY[:4]}]))


@pytest.mark.parametrize("summary", [CHINESE_SUMMARY, "good amp! fine"])
def test_a_bert_tokenizers_summary_has_only_the_spaces_of_the_original(summary):
    processor = HHRRSProcessor(create_bert_tokenizer())
    assert processor.decode_summaries(processor({"text": "amp", "summary": summary})["labels"]) == [summary]


@pytest.mark.parametrize("language", [None, "xx"])
def test_mbart_50_needs_one_of_its_languages(tmp_path, language):
    with pytest.raises(UserInputError, match=rf"\(--language\), one of af, .*got {language!r}"):
        create_model(save_backbone("mbart-50", tmp_path), language=language)


def test_a_tokenizer_that_ends_a_text_with_its_language_is_refused_by_name(tmp_path):
    with pytest.raises(UserInputError, match=r"MBartTokenizer .* BARThez and mBART-50"):
        create_model(save_backbone("mbart-25", tmp_path), language="de")


def test_another_model_type_is_refused_with_those_that_work(cli, data, tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    error = cli("train", data, "--output_dir", tmp_path, "--model_name_or_path", tmp_path / "t5", fails=True).err
    assert all(name in error for name in ("'bart'", "'mbart'", "got 't5'"))
    with pytest.raises(UserInputError, match="'mbart'"):
        HHRRSForConditionalGeneration.from_pretrained(tmp_path / "t5")
