"""A training step's forward and backward pass as a CUDA graph."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from accelerate import DistributedType
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from ..backbone_cuda_graphs import GraphCache, compute_fingerprint, is_on_gpu
from ..backbone_packing import ModelInputs
from ..reviews import UserInputError

_CONFLICTING_ARGUMENTS = (
    "fp16",
    "torch_compile",
    "auto_find_batch_size",
    "gradient_checkpointing",
    "neftune_noise_alpha",
)


def check_cuda_graph_support(trainer: Trainer, has_custom_loss: bool) -> None:
    """Refuses `has_custom_loss`, and each feature of `trainer` that hooks into a pass: a replay runs no Python."""
    args, model = trainer.args, cast(PreTrainedModel, trainer.model)
    conflicts = {
        **{name: bool(getattr(args, name)) for name in _CONFLICTING_ARGUMENTS},
        f"optim={args.optim}": any(name in args.optim for name in ("lomo", "layerwise")),
        "several devices": trainer.accelerator.distributed_type != DistributedType.NO or args.n_gpu > 1,
        "a custom loss": has_custom_loss,
        f"device={args.device}": not is_on_gpu(model),
        "an adapter, a subclass, hooks, LayerDrop or full_determinism": not compute_fingerprint(model.train()),
    }
    for description, is_present in conflicts.items():
        if is_present:
            raise UserInputError(f"cuda_graphs=True cannot be combined with {description}.")


class GraphedStep:
    """Adds a micro-batch's gradients to each parameter's `grad`, as `backward` does.

    A graph writes to fixed addresses, so the gradients live in buffers that are attached again after `zero_grad`.
    """

    def __init__(self, model: PreTrainedModel, compute_loss: Callable[..., tuple[Tensor, object]]) -> None:
        self.model = model
        self.compute_loss = compute_loss
        self.graphs = GraphCache()
        self._fingerprint: list[object] | None = None
        self._parameters: list[nn.Parameter] = []
        self._gradients: list[Tensor] = []

    def prepare(self) -> bool:
        """Allocates the gradient buffers if the model has changed, and returns whether `run` can take a micro-batch."""
        if not self.graphs.validate(self.model):
            return False
        if self._fingerprint is not self.graphs.fingerprint:
            self._fingerprint = self.graphs.fingerprint
            self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self._gradients = [torch.empty_like(parameter) for parameter in self._parameters]
        return True

    def run(self, inputs: Mapping[str, Tensor | int], loss_counts: Tensor) -> Tensor:
        """Returns the loss of `inputs`. `loss_counts` are the counts of each term in the whole optimizer step."""
        stale_buffers = []
        for parameter, buffer in zip(self._parameters, self._gradients, strict=True):
            if parameter.grad is None:
                stale_buffers.append(buffer)
            elif parameter.grad is not buffer:
                buffer.copy_(parameter.grad)
            parameter.grad = buffer
        if stale_buffers:
            torch._foreach_zero_(stale_buffers)
        return self.graphs.run("step", self._accumulate_gradients, {**inputs, "loss_counts": loss_counts})["loss"]

    def release_if_large(self) -> None:
        """Frees the graphs where their pool, which no other work can use, may leave too little memory."""
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        if free_bytes < total_bytes / 2:
            self.graphs.clear()

    def _accumulate_gradients(self, inputs: ModelInputs) -> dict[str, Tensor]:
        model_inputs = {name: value for name, value in inputs.items() if name != "loss_counts"}
        loss, _ = self.compute_loss(self.model, model_inputs, inputs["loss_counts"])
        torch._foreach_add_(self._gradients, torch.autograd.grad(loss, self._parameters, materialize_grads=True))
        return {"loss": loss.detach()}
