"""Training's matrix products in 8-bit floats, with one scale a tensor. The stored weights stay float32."""

from typing import Any

import torch
from torch import Tensor

from model import Decoder, Linear, linear
from support.errors import UserError

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2  # values need the precision, and gradients the range
TILE = 16  # the kernels take only multiples of it


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x with its largest magnitude at the top of the format's range, and the scale that brings it back."""
    largest = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-12) / largest  # the floor is for matrices that start at zero
    return (x.float() * scale.reciprocal()).clamp(-largest, largest).to(dtype), scale


def matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """a @ b. The kernel wants a laid out by rows and b by columns."""
    by_columns = b.T.contiguous().T
    return torch._scaled_mm(a.contiguous(), by_columns, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)


class FP8Matmul(torch.autograd.Function):
    """x [N, in] @ weight [out, in].T. Only the 8-bit copies are kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x8, x_scale = quantize(x, VALUES)
        weight8, weight_scale = quantize(weight, VALUES)
        ctx.save_for_backward(x8, x_scale, weight8, weight_scale)
        return matmul(x8, x_scale, weight8.T, weight_scale, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        x8, x_scale, weight8, weight_scale = ctx.saved_tensors
        grad8, grad_scale = quantize(grad, GRADIENTS)
        x_grad = matmul(grad8, grad_scale, weight8, weight_scale, grad.dtype)
        weight_grad = matmul(grad8.T, grad_scale, x8, x_scale, grad.dtype)
        return x_grad, weight_grad


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Validation and samples see the ordinary model, as an export's users will."""
    if not torch.is_grad_enabled():
        return linear(x, weight)
    return FP8Matmul.apply(x.flatten(0, -2), weight.to(x.dtype)).unflatten(0, x.shape[:-1])


def use_fp8(model: Decoder, lengths: set[int], device: torch.device) -> None:
    """In the blocks' matrices. `lengths` are those of the sequences to come."""
    if device.type == "mps" or (device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)):
        raise UserError("--fp8 needs a GPU with 8-bit floats, such as an H100 or RTX 4090. Leave it out.")
    layers = [module for module in model.model.layers.modules() if isinstance(module, Linear)]
    for size in lengths.union(*(layer.weight.shape for layer in layers)):
        if size % TILE:
            raise UserError(f"--fp8 needs sequence lengths and matrix sizes that {TILE} divides, and one is {size}.")
    for layer in layers:
        layer.matmul = fp8_linear
