"""Captures a model's passes as CUDA graphs, and replays them."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .backbone_packing import ModelInputs, pad_to_buckets, round_to_bucket
from .checkpoint_files import EXTENSION_MODULE, EXTENSION_PREFIX
from .configuration_hhrrs import HHRRSConfig

if TYPE_CHECKING:
    from torch.cuda import _POOL_HANDLE


Output = TypeVar("Output")
Replay = Callable[[], dict[str, Tensor]]

_MAX_GRAPH_COUNT = 256
_LIBRARY_PREFIXES = ("torch.", "transformers.", f"{__package__}.")
# The modules of a user's subclass, which are in this package too where it is loaded as remote code.
_EXTENSION_PREFIXES = (f"{__package__}.{EXTENSION_PREFIX}", f"{__package__}.{EXTENSION_MODULE}")
_SCALAR_TYPES = (bool, int, float, str, type(None))


def is_on_gpu(model: PreTrainedModel) -> bool:
    return model.device.type == "cuda"


def is_split_across_devices(model: PreTrainedModel) -> bool:
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def compute_fingerprint(model: PreTrainedModel) -> list[object] | None:
    """Lists all the state of `model` that a graph fixes: tensor addresses, modes and settings.

    Returns None where the model cannot be captured: it is not on one GPU, or it runs Python code that a replay would
    skip, as hooks, adapters and subclasses do.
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
        is_users_module = source.startswith(_EXTENSION_PREFIXES) or not source.startswith(_LIBRARY_PREFIXES)
        if is_users_module or state["_backward_hooks"]:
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
        """Returns whether `model` can run as a graph now. Drops the graphs if it has changed since their capture."""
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
        """Computes `function(inputs)` by a replay of the graph for this `name` and these shapes.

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

    def run_in_buckets(
        self,
        name: Hashable,
        function: Callable[..., dict[str, Tensor]],
        inputs: Mapping[str, Tensor | int],
        config: HHRRSConfig,
        record: Callable[[ModelInputs], Replay] | None = None,
    ) -> dict[str, Tensor]:
        """Calls `run` with the tokens and rows of `inputs` padded to bucket sizes. Added rows repeat the last one."""
        padded = pad_to_buckets(inputs, config)
        example = next(value for value in padded.values() if isinstance(value, Tensor))
        row_count, bucket_size = len(example), round_to_bucket(len(example), 1, 2)
        if bucket_size > row_count:
            rows = torch.arange(bucket_size, device=example.device).clamp(max=row_count - 1)
            padded = {key: value[rows] if isinstance(value, Tensor) else value for key, value in padded.items()}
        return {key: value[:row_count] for key, value in self.run(name, function, padded, record).items()}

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
        """Captures the graph of `key`. Returns False where memory runs out, since a batch may fit without graphs."""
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
