"""A mock accelerator that computes on the CPU, and refuses an operator whose tensors are on different devices.

Its tensors report the device "meta". Plain meta tensors would not do: many operators accept them beside CPU tensors.
`enable_mock_device` changes torch's global state, so only a subprocess may call it.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
# CUDA too copies between devices, and takes indices from the CPU.
_TRANSFER_OPERATORS = {"aten::_to_copy", "aten::copy_"}
_INDEXING_OPERATORS = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}


class MockDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        wrapper = cls._make_wrapper_subclass(cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=DEVICE, **layout)
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu_tensor.tolist()


class _FactoryMode(TorchDispatchMode):
    """Also intercepts the operators that have no tensor operand, such as `torch.zeros(device=...)`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _check_devices(operator, args, operands):
    name = operator._schema.name
    if name in _TRANSFER_OPERATORS or (name in _INDEXING_OPERATORS and isinstance(args[0], MockDeviceTensor)):
        return
    if any(operand.ndim and not isinstance(operand, MockDeviceTensor) for operand in operands):
        raise RuntimeError(f"{name} got tensors on two devices.")


def _dispatch(operator, args, kwargs):
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_result_on_device = any(isinstance(operand, MockDeviceTensor) for operand in operands)
    if is_result_on_device:
        _check_devices(operator, args, operands)
    cpu_args, cpu_kwargs = tree_map_only(MockDeviceTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
    if kwargs.get("device") is not None:
        is_result_on_device, cpu_kwargs["device"] = torch.device(kwargs["device"]) == DEVICE, torch.device("cpu")
    result = operator(*cpu_args, **cpu_kwargs)
    changes_shape = torch.Tag.inplace_view in operator.tags
    if isinstance(result, torch.Tensor) and operator._schema.is_mutable and not changes_shape:
        return kwargs.get("out", args[0])
    if not is_result_on_device:
        return result
    result = tree_map_only(torch.Tensor, MockDeviceTensor, result)
    return return_and_correct_aliasing(operator, args, kwargs, result) if changes_shape else result


def enable_mock_device():
    """Returns the context in which tensors can be created on `DEVICE`, or moved to it."""
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=)` then goes through the dispatcher
    torch.__future__.set_swap_module_params_on_conversion(True)  # tied weights stay tied
    torch.inference_mode = torch.no_grad  # a wrapper subclass cannot be an inference tensor
    return _FactoryMode()
