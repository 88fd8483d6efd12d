import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.factories import (
    assert_same_weights,
    create_model,
    create_randomized_model,
    create_trainer,
    generate_reviews,
    run_without_project,
)
from transformers import TrainerCallback

from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSPipeline, ReviewTable
from modeling_hhrrs.backbone_cuda_graphs import GraphCache

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def enable_graphs(monkeypatch):
    monkeypatch.setattr(HHRRSForConditionalGeneration, "use_cuda_graphs", True)


@pytest.mark.parametrize("recipe", [None, "paper"])
def test_a_gpu_gives_the_loss_and_the_summaries_of_a_cpu(bart, recipe):
    model, results = create_randomized_model(bart, recipe), []
    for device in "cpu", "cuda":
        inputs = model.processor(generate_reviews(8)).to(device)
        loss = model.to(device)(**inputs, return_logits=False).loss
        results.append([loss.cpu(), model.generate(**inputs, max_length=8).cpu()])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_in_the_default_precision_lowers_the_loss(bart, tmp_path, checkpointing):
    settings = {
        "bf16": None,
        "learning_rate": 5e-3,
        "gradient_checkpointing": checkpointing,
        "cuda_graphs": not checkpointing,
    }
    trainer = create_trainer(create_model(bart), tmp_path, validation=generate_reviews(20), **settings)
    before = trainer.evaluate(max_length=6)["eval_loss"]
    trainer.train()
    assert trainer.model.device.type == "cuda" and trainer.evaluate(max_length=6)["eval_loss"] < before


def test_a_pipeline_takes_the_gpu_unless_it_computes_in_int8(bart):
    pipelines = [HHRRSPipeline(create_model(bart), int8=int8) for int8 in (False, True)]
    pipelines.append(HHRRSPipeline(create_model(bart).to_int8()))
    assert [pipeline.model.device.type for pipeline in pipelines] == ["cuda", "cpu", "cpu"]
    assert all(pipeline("good amp", max_length=4)[0]["rating"] for pipeline in pipelines)


def create_reviews(count):
    """Their lengths fall into several buckets."""
    return [
        review | {"text": review["text"] + " amp" * (index * 7 % 90)}
        for index, review in enumerate(generate_reviews(count))
    ]


def get_summaries(pipeline, reviews, **options):
    return [(row["summary"], row["rating"], row.get("alternatives")) for row in pipeline(reviews, **options)]


@pytest.fixture
def pipeline(trained):
    return HHRRSPipeline(HHRRSForConditionalGeneration.from_pretrained(trained), ReviewTable(generate_reviews(60)))


def get_summaries_without_graphs(pipeline, reviews, **options):
    model = copy.deepcopy(pipeline.model)
    model.use_cuda_graphs = False
    return get_summaries(HHRRSPipeline(model, pipeline.processor.history), reviews, **options)


@pytest.mark.parametrize(
    "options", [{"batch_size": 7}, {"batch_size": 1}, {"num_return_sequences": 3, "batch_size": 16}]
)
def test_graphs_give_the_summaries_of_a_cpu(pipeline, options):
    reviews = create_reviews(50)
    on_cpu = HHRRSPipeline(copy.deepcopy(pipeline.model).cpu(), pipeline.processor.history, device="cpu")
    expected = get_summaries(on_cpu, reviews, **options)
    for _ in range(2):  # capture, then replay
        assert get_summaries(pipeline, reviews, **options) == expected
    assert len(pipeline.model.graph_cache) > 2


def test_graphs_serve_the_papers_model_and_a_direct_call_of_generate(bart):
    pipeline, reviews = (
        HHRRSPipeline(create_randomized_model(bart, "paper"), batch_size=5, max_length=8),
        create_reviews(23),
    )
    expected = get_summaries_without_graphs(pipeline, reviews, max_length=8)
    assert get_summaries(pipeline, reviews) == expected
    tokens = pipeline.model.generate(**pipeline.processor(reviews).to("cuda"), max_length=8)
    assert pipeline.processor.decode_summaries(tokens) == [summary for summary, *_ in expected]


@pytest.mark.parametrize("change", ["weights", "addresses", "config", "ids", "hook"])
def test_a_change_to_the_model_shows_after_capture(pipeline, change):
    model, reviews = pipeline.model, create_reviews(24)
    get_summaries(pipeline, reviews * 2, batch_size=8)
    if change == "weights":
        model.final_logits_bias[0, 300:330] += 5
    elif change == "addresses":
        model.final_logits_bias = model.final_logits_bias + 5 * (torch.arange(model.config.vocab_size).cuda() % 2)
    elif change == "config":
        model.config.consensus = False
    elif change == "ids":
        model.add_ids(generate_reviews(60, seed=1))
    else:
        model.lm_head.register_forward_hook(lambda module, args, output: output.roll(1, -1))
    assert get_summaries(pipeline, reviews, batch_size=8) == get_summaries_without_graphs(pipeline, reviews)


def test_an_adapter_can_be_switched_off_between_calls(pipeline):
    inputs = pipeline.processor(create_reviews(8)).to("cuda")
    expected = pipeline.model.generate(**inputs)
    model = get_peft_model(
        pipeline.model, LoraConfig(target_modules=["v_proj"], lora_alpha=99, init_lora_weights=False)
    )
    assert all(model.eval().generate(**inputs).tolist() != expected.tolist() for _ in range(2))
    with model.disable_adapter():
        assert torch.equal(model.generate(**inputs), expected)


def test_graphs_serve_several_threads_and_outlive_inference_mode(pipeline):
    reviews = create_reviews(24)
    expected = get_summaries_without_graphs(pipeline, reviews)
    with torch.inference_mode():
        get_summaries(pipeline, reviews[:3], batch_size=1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda review: get_summaries(pipeline, review)[0], reviews)) == expected


def test_graphs_outlive_those_of_another_model(pipeline):
    other, reviews = HHRRSPipeline(copy.deepcopy(pipeline.model)), create_reviews(24)
    get_summaries(other, reviews, batch_size=8)
    expected = get_summaries(pipeline, reviews, batch_size=8)
    del other
    gc.collect()
    torch.cuda.empty_cache()
    assert get_summaries(pipeline, reviews, batch_size=8) == expected


def test_a_capture_that_runs_out_of_memory_falls_back_to_plain_calls():
    def double(inputs):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**42, device="cuda")
        return {"x": 2 * inputs["x"]}

    graphs = GraphCache()
    for value in range(3):
        assert graphs.run("double", double, {"x": torch.tensor([value], device="cuda")})["x"].item() == 2 * value
    assert not len(graphs)


def test_a_checkpoints_own_code_uses_graphs(trained, tmp_path):
    script = """
from transformers import pipeline
summarize = pipeline(model=sys.argv[1], trust_remote_code=True)
summarize.model.use_cuda_graphs = True
assert summarize("good amp")[0]["summary"] == summarize("good amp")[0]["summary"]
print(len(summarize.model.graph_cache))
"""
    assert run_without_project(script, tmp_path, trained).split()[-1] == "2"


@pytest.mark.parametrize("recipe", [None, "paper"])
@pytest.mark.parametrize("accumulation_steps", [1, 3])
def test_training_with_graphs_gives_the_same_weights(bart, tmp_path, recipe, accumulation_steps):
    models, graph_counts = [create_model(bart, recipe, dropout=0.1) for _ in range(2)], []

    class CountGraphs(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            graph_counts.append(trainer.graphed_step and len(trainer.graphed_step.graphs))

    arguments = {"optim": "sgd", "learning_rate": 0.05, "per_device_train_batch_size": 6, "eval_strategy": "epoch"}
    arguments |= {"gradient_accumulation_steps": accumulation_steps, "generation_max_length": 6}
    for model, cuda_graphs in zip(models, (True, False), strict=True):
        reviews = create_reviews(70)
        trainer = create_trainer(
            model, tmp_path, reviews, reviews[:20], [CountGraphs()], cuda_graphs=cuda_graphs, **arguments
        )
        trainer.train()
    assert graph_counts[0] > 1 and graph_counts[1] is None
    assert_same_weights(*models, 1e-4)


def test_no_attention_uses_cudnn(bart):
    model = create_randomized_model(bart, "paper").cuda().train()
    inputs = model.processor(generate_reviews(4)).to("cuda")
    with torch.profiler.profile() as profile, torch.autocast("cuda", torch.bfloat16):
        for output_hidden_states in False, True:
            model(**inputs, output_hidden_states=output_hidden_states).loss.backward()
    names = [event.name for event in profile.events() if "attention" in event.name]
    assert names and not any("cudnn" in name for name in names) and torch.backends.cuda.cudnn_sdp_enabled()
