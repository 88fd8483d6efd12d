"""The choice of the attention backend on a GPU."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

if TYPE_CHECKING:
    pass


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
    """Returns a context without cuDNN's attention, which torch prefers on recent GPUs but compiles for each shape.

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
