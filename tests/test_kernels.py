from contextlib import nullcontext

import pytest
import torch
from support.factories import create_model, create_randomized_model, generate_reviews
from support.model_outputs import compute_logits, generate_unlabelled_reviews
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import pipeline

from modeling_hhrrs import HHRRSForConditionalGeneration, UserInputError, backbone_cpu_kernels
from modeling_hhrrs.backbone_cpu_kernels import Int8Linear
from modeling_hhrrs.backbone_cuda_attention import exclude_cudnn_attention

CUDA = torch.device("cuda")  # the attention flags can be set without a GPU

requires_onednn = pytest.mark.skipif(not backbone_cpu_kernels.has_onednn(), reason="needs a build of torch with oneDNN")


@requires_onednn
@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("recipe", [None, "paper"])
def test_the_fast_linear_kernels_give_torchs_own_result(bart, monkeypatch, recipe, has_avx512):
    model, reviews = create_randomized_model(bart, recipe), generate_unlabelled_reviews(20)
    monkeypatch.setattr(backbone_cpu_kernels, "_HAS_AVX512", has_avx512)

    @torch.no_grad()
    def predict():
        return compute_logits(model, reviews), model.generate(**model.processor(reviews), max_length=6)

    actual = predict()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(actual, predict(), atol=1e-4, rtol=1e-4)


def test_loaded_weights_are_aligned_and_stay_tied(trained):
    model = HHRRSForConditionalGeneration.from_pretrained(trained)
    assert not any(parameter.data_ptr() % 64 for parameter in model.parameters())
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("bias", [True, False])
def test_an_int8_layer_is_accurate_for_inputs_of_any_magnitude(bias):
    torch.manual_seed(0)
    linear = torch.nn.Linear(768, 48, bias=bias)
    scaled_rows = torch.randn(5, 768) * torch.logspace(-3, 3, 5)[:, None]
    inputs = torch.cat([scaled_rows, torch.ones(1, 768), torch.zeros(1, 768)])
    expected, actual = linear(inputs), Int8Linear(linear)(inputs)
    assert ((actual - expected).norm(dim=1) <= 0.03 * expected.norm(dim=1) + 1e-6).all()


def test_an_int8_layers_output_does_not_depend_on_other_rows():
    layer, inputs = Int8Linear(torch.nn.Linear(768, 48)), torch.randn(2, 768) * torch.tensor([[1], [1000]])
    assert torch.equal(layer(inputs[:1]), layer(inputs)[:1])


def test_an_int8_layer_does_not_overflow_at_the_largest_sum():
    linear, inputs = torch.nn.Linear(768, 48), torch.ones(768)
    linear.weight.data[:] = 1
    torch.testing.assert_close(Int8Linear(linear)(inputs), linear(inputs))


@pytest.mark.parametrize("row_count", [1, 4, 70])
def test_the_int8_kernels_for_cpus_with_and_without_vnni_agree(monkeypatch, row_count):
    torch.manual_seed(0)
    linear, inputs, outputs = torch.nn.Linear(768, 50), torch.randn(row_count, 768), []
    monkeypatch.setattr(backbone_cpu_kernels, "_MAX_WEIGHT", 63)
    for has_vnni in False, True:
        monkeypatch.setattr(backbone_cpu_kernels, "_HAS_VNNI", has_vnni)
        outputs.append(Int8Linear(linear)(inputs))
    torch.testing.assert_close(*outputs)


def test_an_outlier_column_does_not_round_the_other_weights_to_zero():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(768, 48, bias=False), torch.randn(4, 768)
    linear.weight.data[:, 0] *= 300
    linear.weight.data[:, 1] = 0
    inputs[:, 0] /= 300
    assert (Int8Linear(linear)(inputs) - linear(inputs)).norm() <= 0.1 * linear(inputs).norm()


def test_an_int8_pipeline_mostly_agrees_with_fp32(trained):
    fp32_pipeline = pipeline(model=str(trained), trust_remote_code=True)
    int8_pipeline = pipeline(model=str(trained), trust_remote_code=True, int8=True)
    history = generate_reviews(4, seed=1)
    reviews = [review | {"customer_history": history, "time": None} for review in generate_reviews(30)]
    pairs = list(zip(int8_pipeline(reviews), fp32_pipeline(reviews), strict=True))
    assert sum(actual["summary"] == expected["summary"] for actual, expected in pairs) >= 24
    for actual, expected in pairs:
        assert actual["rating_scores"] != expected["rating_scores"]
        assert actual["rating_scores"] == pytest.approx(expected["rating_scores"], abs=0.05)


def test_summarize_accepts_dtype_int8(trained, cli, data):
    assert len(cli("summarize", trained, data, "--dtype", "int8", "--max_length", 4).rows) == 120


def test_saving_an_int8_model_is_refused(bart, tmp_path):
    with pytest.raises(UserInputError, match="cannot be saved"):
        create_model(bart).to_int8().save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_int8_is_refused_where_onednn_is_disabled(bart, monkeypatch):
    model = create_model(bart)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with pytest.raises(UserInputError, match=r"mkldnn\.enabled is False"):
        model.to_int8()
    assert not model.is_int8


def test_cudnn_attention_stays_off_until_the_last_of_two_overlapping_contexts_exits():
    # As in two threads, the contexts exit in the order in which they were entered.
    first, second = exclude_cudnn_attention(CUDA), exclude_cudnn_attention(CUDA)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    is_enabled_in_second = torch.backends.cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert not is_enabled_in_second and torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_attention_stays_on_where_the_caller_selects_it():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), exclude_cudnn_attention(CUDA):
        assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def cudnn_flags(monkeypatch):
    """The value of the cuDNN flag in each attention call, with the model's entry points acting as on a GPU."""
    flags, attend = [], torch.nn.functional.scaled_dot_product_attention

    def record_flag(*args, **kwargs):
        flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    def exclude_on_any_device(device, layers=()):
        return exclude_cudnn_attention(CUDA, layers)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_flag)
    for module_name in "backbone", "generation":
        monkeypatch.setattr(f"modeling_hhrrs.{module_name}.exclude_cudnn_attention", exclude_on_any_device)
    return flags


@pytest.mark.parametrize("method_name", ["forward", "generate"])
@pytest.mark.parametrize("output_hidden_states", [False, True])
def test_the_entry_points_exclude_cudnn_attention(bart, cudnn_flags, method_name, output_hidden_states):
    model = create_randomized_model(bart, "paper")
    getattr(model, method_name)(**model.processor(generate_reviews(2)), output_hidden_states=output_hidden_states)
    assert set(cudnn_flags) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("is_step_wrapped", [False, True])
def test_activation_checkpointing_recomputes_with_the_backend_of_the_forward_pass(bart, cudnn_flags, is_step_wrapped):
    model = create_randomized_model(bart, "paper").train()
    model.gradient_checkpointing_enable()
    with exclude_cudnn_attention(CUDA) if is_step_wrapped else nullcontext():
        model(**model.processor(generate_reviews(2))).loss.backward()
    assert set(cudnn_flags) == {not is_step_wrapped}
