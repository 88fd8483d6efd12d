"""The systems that benchmarks/speed.py times."""

import argparse
import functools
import time
from collections.abc import Callable

import torch
import transformers
from transformers import BartForConditionalGeneration, Cache, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from modeling_hhrrs import (
    HHRRSForConditionalGeneration,
    HHRRSPipeline,
    HHRRSTrainer,
    Review,
    ReviewTable,
    initialize_model,
    load_reviews,
)
from modeling_hhrrs.backbone_cpu_kernels import align_weights
from modeling_hhrrs.checkpoint import create_generation_config
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.reviews import batched
from modeling_hhrrs.training.fitting import fit_to_reviews
from modeling_hhrrs.training.runner import TrainingJob

MAX_REVIEW_LENGTH, MAX_SUMMARY_LENGTH = 400, 32
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"

Summarize = Callable[[list[Review]], list[str]]
Decode = Callable[[list[list[int]]], list[list[int]]]  # from token ids to token ids


def read_clock() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class EpochTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self.start_time = read_clock()

    def on_epoch_end(self, *args: object, **kwargs: object) -> None:
        self.seconds.append(read_clock() - self.start_time)


def load_bart(name: str, dtype: torch.dtype) -> BartForConditionalGeneration:
    model = BartForConditionalGeneration.from_pretrained(name, dtype=dtype)
    align_weights(model)  # as HHRRS does by itself
    return model


def get_recipe(system: str) -> str | None:
    return "paper" if system == "hhrrs-paper" else None


def create_hhrrs(system: str, backbone: str) -> HHRRSForConditionalGeneration:
    """An untrained model of the system's recipe."""
    model = initialize_model(backbone, get_recipe(system), rating_scale=10)
    model.use_cuda_graphs = system != "hhrrs-no-graphs"
    return model


def create_trainer(
    system: str, reviews: list[Review], history: ReviewTable, batch_size: int, args: argparse.Namespace
) -> transformers.Seq2SeqTrainer:
    common_arguments = {
        "num_train_epochs": args.repeats + 1,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": 1,
        "bf16": args.dtype == "bfloat16",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if system.startswith("hhrrs"):
        model = create_hhrrs(system, args.backbone)
        flags = {"data": reviews, "output_dir": args.directory, "cuda_graphs": HAS_GPU and model.use_cuda_graphs}
        job = TrainingJob.from_flags(common_arguments | flags, get_recipe(system))
        return HHRRSTrainer(model, job.training_arguments, train_dataset=reviews, history=history)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.backbone)
    model = load_bart(args.backbone, torch.float32)
    model.config.use_cache = False
    texts = tokenizer([review["text"] for review in reviews], truncation=True, max_length=MAX_REVIEW_LENGTH)
    labels = tokenizer([review["summary"] for review in reviews], truncation=True, max_length=MAX_SUMMARY_LENGTH)
    rows = [{"input_ids": x, "labels": y} for x, y in zip(texts["input_ids"], labels["input_ids"], strict=True)]
    # Fully sorted: on so few rows, the stock sampler would group them by length less strictly than in a real run.
    rows.sort(key=lambda row: -len(row["input_ids"]))
    gpu_arguments = {"dataloader_num_workers": 4, "dataloader_persistent_workers": True}
    training_arguments = transformers.Seq2SeqTrainingArguments(
        args.directory,
        train_sampling_strategy="sequential",
        logging_nan_inf_filter=False,
        accelerator_config={"non_blocking": HAS_GPU},
        **common_arguments | (gpu_arguments if HAS_GPU else {"use_cpu": True}),
    )
    if system == "bart-compiled":
        model.compile(dynamic=True)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8 if HAS_GPU else None)
    return transformers.Seq2SeqTrainer(model, training_arguments, collator, rows)


def create_summarizer(system: str, history: ReviewTable, batch_size: int, args: argparse.Namespace) -> Summarize:
    """Every summary has the start token, <s>, `args.summary_length` tokens and </s>."""
    lengths = {"min_length": args.summary_length + 2, "max_length": args.summary_length + 3}
    dtype = torch.float32 if "int8" in system else getattr(torch, args.dtype)
    if system.startswith("hhrrs"):
        model, is_int8 = create_hhrrs(system, args.backbone), system == "hhrrs-int8"
        fit_to_reviews(model, read_table(load_reviews(args.data, "train")))
        model.to(dtype).eval()
        pipeline = HHRRSPipeline(model, history, is_int8, batch_size=batch_size, **lengths)
        if system != "hhrrs-generate":
            return lambda reviews: [prediction["summary"] for prediction in pipeline(reviews)]

        def summarize_by_generate(reviews: list[Review]) -> list[str]:
            batches = batched(sorted(reviews, key=lambda review: -len(review["text"])), batch_size)
            outputs = [model.generate(**model.processor(batch).to(DEVICE), **lengths) for batch in batches]
            return [summary for tokens in outputs for summary in model.processor.decode_summaries(tokens)]

        return summarize_by_generate

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.backbone)
    bart = load_bart(args.backbone, dtype)
    bart.generation_config = create_generation_config(bart.config)
    bart.generation_config.update(**lengths)
    create_decoder = _create_ctranslate2_decoder if system == "ctranslate2-int8" else _create_bart_decoder
    decode = create_decoder(system, bart, tokenizer, args)

    def summarize(reviews: list[Review]) -> list[str]:
        texts = tokenizer([review["text"] for review in reviews], truncation=True, max_length=MAX_REVIEW_LENGTH)
        batches = batched(sorted(texts["input_ids"], key=len, reverse=True), batch_size)
        outputs = [tokens for batch in batches for tokens in decode(batch)]
        assert all(len(tokens) == lengths["max_length"] for tokens in outputs)
        return tokenizer.batch_decode(outputs, skip_special_tokens=True)

    return summarize


def _create_bart_decoder(
    system: str, bart: BartForConditionalGeneration, tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace
) -> Decode:
    bart.to(DEVICE)
    generate = _compile_decoding_step(bart) if system == "bart-compiled" else bart.generate

    def decode(batch: list[list[int]]) -> list[list[int]]:
        inputs = tokenizer.pad({"input_ids": batch}, return_tensors="np")
        return generate(**{name: torch.from_numpy(x).to(DEVICE) for name, x in inputs.items()}).tolist()

    return decode


def _compile_decoding_step(bart: BartForConditionalGeneration) -> Callable[..., torch.Tensor]:
    """`generate` with a static cache, and each step after the first as a compiled CUDA graph.

    transformers does not compile beam search by itself, and its reordering would move the cache to new addresses.
    """
    sizes = (bart.generation_config.max_length, MAX_REVIEW_LENGTH)
    caches = [transformers.StaticCache(bart.config.get_text_config(decoder=True), max_cache_len=size) for size in sizes]
    cache = transformers.EncoderDecoderCache(*caches)
    forward = bart.forward
    compiled_forward = torch.compile(forward, mode="reduce-overhead", dynamic=False)

    @functools.wraps(forward)
    def run_step(**inputs: object) -> ModelOutput:
        return (compiled_forward if cache.is_updated.get(0) else forward)(**inputs)

    def reorder_in_place(_: Cache, beam_indices: torch.Tensor) -> Cache:
        for layer in cache.self_attention_cache.layers:
            layer.keys.copy_(layer.keys[beam_indices])
            layer.values.copy_(layer.values[beam_indices])
        return cache

    @torch.no_grad()
    def generate(input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        encoded, padding = bart.get_encoder()(input_ids, attention_mask), MAX_REVIEW_LENGTH - input_ids.shape[1]
        encoded.last_hidden_state = torch.nn.functional.pad(encoded.last_hidden_state, (0, 0, 0, padding))
        attention_mask = torch.nn.functional.pad(attention_mask, (0, padding))
        cache.reset()
        return bart.generate(encoder_outputs=encoded, attention_mask=attention_mask, past_key_values=cache)

    bart.forward, bart._reorder_cache = run_step, reorder_in_place
    return generate


def _create_ctranslate2_decoder(
    system: str, bart: BartForConditionalGeneration, tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace
) -> Decode:
    import ctranslate2

    converter = ctranslate2.converters.TransformersConverter(args.backbone)
    directory = converter.convert(f"{args.directory}/ctranslate2", quantization="int8", force=True)
    translator = ctranslate2.Translator(directory, DEVICE, compute_type="int8", intra_threads=torch.get_num_threads())
    generation_config = bart.generation_config

    def decode(batch: list[list[int]]) -> list[list[int]]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(tokens) for tokens in batch],
            beam_size=generation_config.num_beams,
            no_repeat_ngram_size=generation_config.no_repeat_ngram_size,
            min_decoding_length=generation_config.max_length - 1,
            max_decoding_length=generation_config.max_length - 1,
        )
        start_id = generation_config.decoder_start_token_id
        return [[start_id, *tokenizer.convert_tokens_to_ids(result.hypotheses[0])] for result in results]

    return decode
