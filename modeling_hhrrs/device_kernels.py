"""All device-specific code: oneDNN kernels and int8 on a CPU; the attention backend and CUDA graphs on a GPU."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from .layers import ModelInputs
from .reviews import UserInputError

if TYPE_CHECKING:
    from torch.cuda import _POOL_HANDLE

Output = TypeVar("Output")
Replay = Callable[[], dict[str, Tensor]]

# Where torch does not report them, the kernels that need no special instructions are used.
_CPU_CAPABILITIES: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
# torch's default library, MKL, leaves AVX-512 unused on AMD's CPUs, so oneDNN's private operator replaces it there.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_CACHE_LINE_SIZE = 64
# Up to this many rows, a matrix multiplication is bound by reading the weights.
_MAX_MEMORY_BOUND_ROWS = 64

# Without VNNI, pairs of products are added in 16 bits, which only weights of 7 bits cannot overflow. oneDNN's matrix
# multiplication also repacks the weights on each call there, and its 1x1 convolution does not.
_HAS_VNNI = bool(_CPU_CAPABILITIES.get("avx512_vnni"))
_MAX_WEIGHT = 127 if _HAS_VNNI else 63
_CONVOLUTION = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups
_FLOAT_OUTPUT: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")  # not quantised, and no activation
# A quantised row ends in two floats: its step and its minimum.
_TRAILER_SIZE = 8

_MAX_GRAPH_COUNT = 256
_LIBRARY_PREFIXES = ("torch.", "transformers.")
# Listed by name, since a subclass that is loaded as remote code is in this package too.
_MODEL_MODULES = {
    f"{__package__}.{name}" for name in ("modeling_hhrrs", "encoder", "decoder", "reranking", "review_graph", "layers")
}
_SCALAR_TYPES = (bool, int, float, str, type(None))


def has_onednn() -> bool:
    """Whether torch has oneDNN, and `torch.backends.mkldnn.enabled` allows it."""
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def has_fast_bf16() -> bool:
    """Whether the hardware computes in bf16. Where it is only emulated, it is many times slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not torch.accelerator.is_available() and bool(_CPU_CAPABILITIES.get("avx512_bf16"))


def align_weights(model: nn.Module) -> None:
    """Copies the weights that are mapped from a file at unaligned addresses, which slow a kernel by up to a half."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.data_ptr() % _CACHE_LINE_SIZE:
            parameter.data = parameter.data.clone()


def use_fast_linear_kernels(inputs: Tensor, few_rows: bool = False) -> AbstractContextManager[object]:
    """A context in which this thread's fp32 linear layers use faster CPU kernels, where no gradient is needed.

    Args:
        inputs: A tensor on the device that will compute.
        few_rows: Whether most layers will get only a few rows, as in decoding.
    """
    if not inputs.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return nullcontext()
    return _LinearKernels() if has_onednn() and (few_rows or _HAS_AVX512) else nullcontext()


class _LinearKernels(TorchFunctionMode):
    """A mode rather than a subclass of `nn.Linear`, so that quantisation and LoRA still find plain layers."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is nn.functional.linear and len(args) == 3:
            states, weight, bias = args
            is_fp32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            has_few_rows = states.numel() <= _MAX_MEMORY_BOUND_ROWS * states.shape[-1]
            if type(weight) is nn.Parameter and is_fp32 and (has_few_rows or _HAS_AVX512):
                rows = states.reshape(-1, states.shape[-1])
                return _apply_linear(rows, weight, bias, has_few_rows).view(*states.shape[:-1], -1)
        return func(*args, **(kwargs or {}))


def _apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, has_few_rows: bool) -> Tensor:
    if not has_few_rows:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    # As (W x^T)^T, for which both libraries read W once and do not repack it.
    if _HAS_AVX512:
        output = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "").T.contiguous()
    else:
        output = torch.mm(weight, rows.T).T.contiguous()
    return output if bias is None else output.add_(bias)


def check_int8_support(device: torch.device) -> None:
    """Raises `UserInputError` unless `Int8Linear` can run on `device`."""
    if device.type != "cpu":
        raise UserInputError(f"int8 needs a model on the CPU, got device={device}.")
    if not has_onednn():
        raise UserInputError(
            f"int8 needs oneDNN, but torch.backends.mkldnn.is_available() is {torch.backends.mkldnn.is_available()} "
            f"and torch.backends.mkldnn.enabled is {torch.backends.mkldnn.enabled}."
        )


class Int8Linear(nn.Module):
    """A linear layer that computes in int8 on a CPU, with the oneDNN kernels that torch ships.

    The weights have a scale for each output, and the inputs a range for each token, so no row depends on another.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        # A few columns are far larger than the rest and would set every row's step. Moving all of their magnitude to
        # the inputs would do the same there, so each takes the square root: on bart-base, this has the least error.
        self.input_scales = weight.norm(dim=0).clamp_(min=1e-12).sqrt_()
        weight = weight / self.input_scales
        self.scales = weight.abs().amax(1).clamp_(min=1e-12) / _MAX_WEIGHT
        rounded = (weight / self.scales[:, None]).round_()
        self.weight_sums = rounded.sum(1) * self.scales
        self.bias = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias.detach().float()
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        # Zero weights for the trailer save a copy of each input.
        integers = nn.functional.pad(rounded, (0, _TRAILER_SIZE)).to(torch.int8)
        if _HAS_VNNI:
            self.packed = torch.ops.onednn.qlinear_prepack(integers, None)
        else:
            input_shape = [1, integers.shape[1], 1, 4]
            self.packed = torch.ops.onednn.qconv_prepack(
                integers[..., None, None], self.scales, 1.0, 0, *_CONVOLUTION, input_shape
            )

    def forward(self, states: Tensor) -> Tensor:
        # For one review, the overhead of each call dominates, so the usual input takes no conversion.
        if states.ndim != 2 or states.dtype != torch.float32 or states.requires_grad:
            rows = states.detach().reshape(-1, states.shape[-1]).float()
            return self.forward(rows).view(*states.shape[:-1], -1).to(states.dtype)
        # In one pass: row = step * bytes + minimum.
        quantized = torch.ops.quantized.embedding_bag_byte_prepack.default(states * self.input_scales)
        row_count, width = quantized.shape
        operands = (1.0, 0, self.packed, self.scales, self.zero_points, None)
        if _HAS_VNNI:
            output = torch.ops.onednn.qlinear_pointwise.default(quantized, *operands, *_FLOAT_OUTPUT)
        else:  # an image of one row of pixels, with its channels last
            image = quantized.as_strided((1, width, 1, row_count), (row_count * width, 1, row_count * width, width))
            output = torch.ops.onednn.qconv_pointwise.default(image, *operands, *_CONVOLUTION, *_FLOAT_OUTPUT)
            output = output.as_strided((row_count, output.shape[1]), (output.stride(3), output.stride(1)))
        trailer = quantized.narrow(1, width - _TRAILER_SIZE, _TRAILER_SIZE).view(torch.float32)
        step, minimum = trailer.split_with_sizes((1, 1), dim=1)
        return torch.addcmul(self.bias, output, step, out=output).addcmul_(minimum, self.weight_sums)


def quantize_linears(module: nn.Module) -> None:
    """Replaces each linear layer within `module`."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Int8Linear(child))
        else:
            quantize_linears(child)


class _CudnnAttentionExclusion:
    """Keeps cuDNN's attention off while any thread is in the context.

    torch's flag is process-wide, so with `sdpa_kernel`, overlapping threads would restore each other's values.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


_CUDNN_ATTENTION_EXCLUSION = _CudnnAttentionExclusion()


def exclude_cudnn_attention(device: torch.device, layers: Iterable[nn.Module] = ()) -> AbstractContextManager[object]:
    """A context without cuDNN's attention, which torch prefers on recent GPUs but which compiles for each new shape.

    Args:
        device: The device that will compute.
        layers: The BART layers that will run, where the backward pass is outside the context. Activation checkpointing
            must repeat a layer's kernel, so if any layer has it, the context changes nothing. A trainer therefore puts
            its forward and backward pass into one context, without `layers`.
    """
    # The math backend is off only where the caller has chosen the backends with `sdpa_kernel`.
    if device.type != "cuda" or not (torch.compiler.is_compiling() or torch.backends.cuda.math_sdp_enabled()):
        return nullcontext()
    if torch.is_grad_enabled() and any(layer.training and layer.gradient_checkpointing for layer in layers):
        return nullcontext()
    if torch.compiler.is_compiling():  # a lock cannot be traced
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return _CUDNN_ATTENTION_EXCLUSION


def is_on_gpu(model: PreTrainedModel) -> bool:
    return model.device.type == "cuda"


def is_split_across_devices(model: PreTrainedModel) -> bool:
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def compute_fingerprint(model: PreTrainedModel) -> list[object] | None:
    """All of the model's state that a graph fixes: tensor addresses, modes and settings.

    None where the model cannot be captured: it is not on one GPU, or it runs Python code that a replay would skip, as
    hooks, adapters and subclasses do.
    """
    config, last_layer = model.config, model.get_decoder().layers[-1]
    # LayerDrop draws on the host, and activation checkpointing reads the generator's state there.
    has_host_state = config.encoder_layerdrop or config.decoder_layerdrop or last_layer.gradient_checkpointing
    if not is_on_gpu(model) or is_split_across_devices(model):
        return None
    if (model.training and has_host_state) or torch.compiler.is_compiling():
        return None
    if torch.cuda.is_current_stream_capturing() or torch.are_deterministic_algorithms_enabled():
        return None
    fingerprint: list[object] = [value for value in vars(config).values() if type(value) in _SCALAR_TYPES]
    fingerprint.append(torch.backends.cuda.matmul.fp32_precision)
    modules = [model]
    for module in modules:  # `modules()` and `parameters()` would build each name on every call
        state, source = vars(module), type(module).__module__
        if not (source.startswith(_LIBRARY_PREFIXES) or source in _MODEL_MODULES) or state["_backward_hooks"]:
            return None
        hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
        # transformers leaves its own hooks, which record hidden states on request, registered permanently.
        if hooks and not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            return None
        fingerprint.append(state["training"])
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            if tensor is not None:
                fingerprint += (tensor.data_ptr(), tensor.dtype, tensor.numel(), tensor.requires_grad)
        modules += filter(lambda child: child is not None, state["_modules"].values())
    return fingerprint


class GraphCache:
    """One model's CUDA graphs, one for each input shape, so that the GPU does not wait for Python to launch kernels.

    They share one memory pool, so a call runs to its end before the next begins.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._warmed_up: set[Hashable] = set()
        self.fingerprint: list[object] | None = None
        self._fits_in_memory = True
        self.clear()

    def __reduce__(self) -> tuple[type["GraphCache"], tuple[()]]:
        return GraphCache, ()  # a copy of the model has other addresses

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Frees the graphs and their memory."""
        with self._lock:
            self._graphs: dict[Hashable, tuple[ModelInputs, Replay]] = {}
            self._pool: _POOL_HANDLE | None = None

    def validate(self, model: PreTrainedModel) -> bool:
        """Whether `model` can run as a graph now. Drops the graphs if it has changed since they were captured."""
        fingerprint = compute_fingerprint(model) if self._fits_in_memory else None
        with self._lock:
            if fingerprint != self.fingerprint:
                self.clear()
                self.fingerprint = fingerprint
        return fingerprint is not None

    def run(
        self,
        name: Hashable,
        function: Callable[[ModelInputs], dict[str, Tensor]],
        inputs: Mapping[str, Tensor | int],
        record: Callable[[ModelInputs], Replay] | None = None,
    ) -> dict[str, Tensor]:
        """`function(inputs)`, replayed from the graph for this `name` and these shapes.

        Args:
            record: For a function that takes several graphs: calls `capture` for each, and returns their replay.
        """
        device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
        autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        shapes = {
            input_name: (value.shape, value.dtype) if isinstance(value, Tensor) else value
            for input_name, value in inputs.items()
        }
        key, has_gradients = (name, autocast, frozenset(shapes.items())), torch.is_grad_enabled()
        # A graph outlives the caller's inference mode, and the weights that the caller's autocast has cached.
        with (
            self._lock,
            torch.cuda.device(device),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            torch.autocast("cuda", *autocast, cache_enabled=False),
        ):
            if key not in self._graphs:
                # Each thread creates its cuBLAS handle on first use, which a capture does not allow.
                is_warm = (name, threading.get_ident()) in self._warmed_up
                if not (is_warm and self._add_graph(key, function, inputs, record)):
                    outputs = function(dict(inputs))
                    self._warmed_up.add((name, threading.get_ident()))
                    return outputs
            static_inputs, replay = self._graphs[key]
            torch.cuda.current_stream().wait_event(self._finished)
            for input_name, static in static_inputs.items():
                if isinstance(static, Tensor) and isinstance(value := inputs[input_name], Tensor):
                    static.copy_(value)
            outputs = {output_name: value.clone() for output_name, value in replay().items()}
            self._finished.record()
            return outputs

    def capture(self, function: Callable[[], Output]) -> tuple[torch.cuda.CUDAGraph, Output]:
        """Records `function` without running it. Its outputs are valid from a replay until that of another graph."""
        graph = torch.cuda.CUDAGraph()
        # A nested autocast, such as accelerate's, caches its casts of the weights. The graph must not read those of an
        # earlier call, and no later call may read the graph's, which are recorded but not computed.
        torch.clear_autocast_cache()
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return graph, function()
        finally:
            torch.clear_autocast_cache()

    def _add_graph(
        self,
        key: Hashable,
        function: Callable[[ModelInputs], dict[str, Tensor]],
        inputs: Mapping[str, Tensor | int],
        record: Callable[[ModelInputs], Replay] | None,
    ) -> bool:
        """False where memory runs out: a pool fragments, so a batch may fit only without graphs."""
        if len(self._graphs) >= _MAX_GRAPH_COUNT:
            self.clear()
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream, self._finished = torch.cuda.Stream(), torch.cuda.Event()

        def record_single_graph(static_inputs: ModelInputs) -> Replay:
            graph, outputs = self.capture(lambda: function(static_inputs))

            def replay() -> dict[str, Tensor]:
                graph.replay()
                return outputs

            return replay

        try:
            static_inputs = {
                name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()
            }
            self._graphs[key] = static_inputs, (record or record_single_graph)(static_inputs)
        except torch.OutOfMemoryError:
            self._fits_in_memory = False
            self.clear()
        return self._fits_in_memory
