"""`hhrrs evaluate --dtype bfloat16` on a CPU without bf16, to measure the effect of rounding, not the speed.

python benchmarks/bf16_cost.py MODEL DATA --output bf16.jsonl

Weights and activations are bf16. Each matrix multiplication is computed in fp32 and then rounded, as in bf16 hardware.
"""

import sys
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from modeling_hhrrs.cli import main

MATMUL_FUNCTIONS = torch.nn.functional.linear, torch.nn.functional.scaled_dot_product_attention


class Fp32MatmulMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.fp32_weights: dict[torch.Tensor, torch.Tensor] = {}

    def cast_to_fp32(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor.float() if tensor.is_floating_point() else tensor
        if tensor not in self.fp32_weights:
            self.fp32_weights[tensor] = tensor.float()
        return self.fp32_weights[tensor]

    def __torch_function__(
        self,
        func: Callable[..., torch.Tensor],
        types: Sequence[type],
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> torch.Tensor:
        kwargs = kwargs or {}
        if func not in MATMUL_FUNCTIONS:
            return func(*args, **kwargs)
        fp32_args, fp32_kwargs = tree_map_only(torch.Tensor, self.cast_to_fp32, (args, kwargs))
        return func(*fp32_args, **fp32_kwargs).to(args[0].dtype)


if __name__ == "__main__":
    with Fp32MatmulMode():
        sys.exit(main(["evaluate", *sys.argv[1:], "--dtype", "bfloat16"]))
