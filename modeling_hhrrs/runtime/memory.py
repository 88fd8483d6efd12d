"""Tuning glibc's allocator for large tensors on a CPU. It affects the whole process, so only the commands do it."""

import ctypes
import platform

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TRIM_INTERVAL_STEPS = 50
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def retain_freed_memory() -> None:
    """Stops each large tensor's pages from going back to the kernel, only to be faulted in again on the next step."""
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class ReleaseMemoryCallback(TrainerCallback):
    """Batches of many shapes fragment the retained memory. Trimming it periodically bounds the peak."""

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if _GLIBC is not None and state.global_step % _TRIM_INTERVAL_STEPS == 0:
            _GLIBC.malloc_trim(0)
