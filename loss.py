"""Cross-entropy through the output head, a chunk of tokens at a time: whole logits would dominate memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def chunk_rows(head: Tensor) -> int:
    """On a CPU, few enough to stay in cache; on a GPU, enough to fill it."""
    return max(256, 2 ** (21 if head.is_cpu else 28) // len(head))


def softmax_terms(logits: Tensor, targets: Tensor, weights: Tensor, z_loss: float) -> tuple[Tensor, ...]:
    """Each token's loss, its log-partition, and the gradient of the logits as if none were the target."""
    wide = logits.float()
    peak = wide.amax(-1, keepdim=True)
    chosen = wide.gather(1, targets[:, None])[:, 0]
    exponentials = (wide - peak).exp_()
    total = exponentials.sum(-1)
    partition = total.log() + peak[:, 0]
    scale = weights * (1 + 2 * z_loss * partition)
    return partition - chosen, partition, scale, exponentials.mul_((scale / total)[:, None]).to(logits.dtype)


terms: Callable[..., tuple[Tensor, ...]] = softmax_terms


def use_compiler(compile: bool, dynamic: bool = False) -> None:
    global terms
    terms = torch.compile(softmax_terms, dynamic=dynamic, fullgraph=True) if compile else softmax_terms


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, in float32. A float16 result could overflow, and no loss scale reaches in here."""
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    elif a.dtype == torch.bfloat16:
        total += a @ b
    else:
        total.addmm_(a.float(), b.float())


class WeightedLoss(torch.autograd.Function):
    """Works out the gradients in the forward pass, so that no chunk's logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, trained: Tensor, head: Any, targets: Tensor, weights: Tensor, z_loss: float
    ) -> Any:
        matrix, ids = head.weight.to(hidden.dtype), getattr(head, "ids", slice(None))
        rows = chunk_rows(matrix)
        hidden_grad, losses, penalty = (
            torch.empty_like(hidden),
            torch.empty_like(weights),
            torch.empty_like(weights),
        )
        head_grad = torch.zeros_like(trained, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for part in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
            x, y, w = hidden[part].detach(), targets[part], weights[part]
            losses[part], partition, scale, grad = terms(x @ matrix.T, y, w, z_loss)
            penalty[part] = z_loss * partition.square()
            grad.scatter_(1, y[:, None], ((-losses[part]).exp() * scale - w)[:, None].to(grad.dtype))
            torch.mm(grad, matrix, out=hidden_grad[part])
            if head_grad is not None:
                add_product(head_grad, grad[:, ids].T, x)
        ctx.save_for_backward(hidden_grad, head_grad)
        ctx.mark_non_differentiable(losses)
        return ((losses + penalty) * weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> Any:  # type: ignore[override]
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, None if head_grad is None else head_grad.mul_(scale), None, None, None, None


def weighted_loss(hidden: Tensor, head: nn.Module, targets: Tensor, weights: Tensor, z_loss: float = 0.0) -> Any:
    """The sum of weights * (loss + z-loss) over hidden [N, D], and the N losses without z-loss."""
    trained = getattr(head, "rows", head.weight)  # with an adapter, only the rows `head.ids` are trained
    return WeightedLoss.apply(hidden, trained, head, targets, weights, z_loss)


@torch.no_grad()
def token_losses(hidden: Tensor, head: Any, targets: Tensor) -> Tensor:
    matrix = head.weight.to(hidden.dtype)
    rows = chunk_rows(matrix)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([nn.functional.cross_entropy((x @ matrix.T).float(), y, reduction="none") for x, y in chunks])
