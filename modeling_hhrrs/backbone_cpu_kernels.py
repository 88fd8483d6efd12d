"""Faster linear layers on a CPU, in fp32 and in int8, with the oneDNN kernels that torch ships."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .reviews import UserInputError

if TYPE_CHECKING:
    pass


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


def has_onednn() -> bool:
    """Returns whether torch has oneDNN, and `torch.backends.mkldnn.enabled` allows it."""
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def has_fast_bf16() -> bool:
    """Returns whether the hardware computes in bf16. Emulated, it is many times slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not torch.accelerator.is_available() and bool(_CPU_CAPABILITIES.get("avx512_bf16"))


def align_weights(model: nn.Module) -> None:
    """Copies the weights that are mapped from a file at unaligned addresses, which slow a kernel by up to a half."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.data_ptr() % _CACHE_LINE_SIZE:
            parameter.data = parameter.data.clone()


def use_fast_linear_kernels(inputs: Tensor, few_rows: bool = False) -> AbstractContextManager[object]:
    """Returns a context in which this thread's fp32 linear layers use faster CPU kernels, if no gradient is needed.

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
