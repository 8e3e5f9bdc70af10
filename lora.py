"""Puts a frozen base and a trainable adapter together: LoRA, QLoRA and 4-bit-aware layers."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import adapters
from adapters import Adapter
from errors import UserError
from model import Decoder, Linear, seeded
from quantize import NF4, round_q4_0


class FrozenProduct(torch.autograd.Function):
    """x @ W.T, where W is made again in backward, so that no widened copy is kept in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Adapted") -> Tensor:
        ctx.layer = layer
        return F.linear(x, layer.dense(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad @ ctx.layer.dense(grad.dtype), None


class Adapted(nn.Module):
    """A frozen matrix, plus B @ A if it is a target. Parameter names are PEFT's."""

    def __init__(self, weight: Tensor, bias: Any, adapter: Adapter | None, method: str) -> None:
        super().__init__()
        self.adapter, self.rounds = adapter, method == "qat" and adapter is not None
        self.bias: nn.Parameter | None = bias
        self.frozen = round_q4_0(weight) if method == "qat" and not adapter else weight
        self.nf4 = None
        if method == "qlora":
            self.nf4, self.frozen = NF4(weight), weight.new_empty(0)
        if adapter:
            self.lora_A = Linear(weight.size(1), adapter.rank, False, device=weight.device)
            self.lora_B = Linear(adapter.rank, weight.size(0), False, device=weight.device)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.frozen.to(dtype) if self.nf4 is None else self.nf4(dtype)

    def frozen_product(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler would see through FrozenProduct, and keep W after all
            return F.linear(x, checkpoint(self.dense, x.dtype, use_reentrant=False))
        return FrozenProduct.apply(x, self)

    def forward(self, x: Tensor) -> Tensor:
        if self.adapter and self.rounds:
            weight = adapters.summed(self.frozen, self.lora_A.weight, self.lora_B.weight, self.adapter.scale)
            y = F.linear(x, round_q4_0(weight).to(x.dtype))
        else:
            y = self.frozen_product(x)
            if self.adapter:
                narrow = self.lora_A(F.dropout(x, self.adapter.dropout, self.training))
                up = self.lora_B.weight.to(x.dtype).T
                y = torch.addmm(y.flatten(0, -2), narrow.flatten(0, -2), up, alpha=self.adapter.scale).view_as(y)
        return y if self.bias is None else y + self.bias.to(x.dtype)


class Rows(nn.Module):
    """A frozen embedding or head with a few trained rows. A base has never seen its chat tokens, and a low-rank
    change to the blocks cannot teach it rows that are all alike."""

    def __init__(self, weight: Tensor, ids: list[int], rounds: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.ids, self.round = (
            torch.tensor(ids, device=weight.device).long(),
            round_q4_0 if rounds else lambda rows: rows,
        )
        self.frozen = self.round(weight).to(dtype, copy=True)
        self.token_adapter = nn.Module()
        self.token_adapter.trainable_tokens_delta = nn.Parameter(weight[self.ids].float(), requires_grad=bool(ids))

    @property
    def rows(self) -> Tensor:
        return (
            self.round(self.token_adapter.get_parameter("trainable_tokens_delta")) if len(self.ids) else self.frozen[:0]
        )

    @property
    def weight(self) -> Tensor:
        """Carries no gradient; `rows` does."""
        return self.frozen.index_copy_(0, self.ids, self.rows.detach().to(self.frozen.dtype))

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.weight)
        if not len(self.ids):  # with a gradient, so that the first block is compiled as the others are
            return x.requires_grad_(torch.is_grad_enabled())
        rows = self.rows
        one_hot = (tokens[..., None] == self.ids).to(rows.dtype)  # [B, T, rows]
        return x + one_hot @ (rows - rows.detach())  # adds nothing, and carries the rows' gradient


def attach(
    model: Decoder,
    weights: Iterable[tuple[str, Tensor]],
    adapter: Adapter,
    method: str,
    device: torch.device,
    seed: int,
    earlier: dict[str, Tensor],
) -> None:
    """Fills an empty model, quantising each matrix as it arrives. `earlier` is an adapter to go on from."""
    if any(map(adapters.changes_a_table, earlier)):
        raise UserError("an adapter of the embedding or head is not trained further. Export it, and tune the export.")
    model.requires_grad_(False)
    for name, weight in weights:
        path, _, kind = name.rpartition(".")
        module, weight = model.get_submodule(path), weight.to(device)
        if weight.ndim == 1:
            setattr(module, kind, nn.Parameter(weight.float(), requires_grad=False))
        elif path in (adapters.EMBEDDING, adapters.HEAD):
            model.set_submodule(path, Rows(weight, adapter.rows.get(path, []), method == "qat", model.dtype))
        else:
            target = path + adapters.A in earlier if earlier else path.rpartition(".")[2] in adapter.targets
            narrower = method == "lora" and model.dtype.itemsize <= weight.itemsize
            stored = weight.to(model.dtype) if narrower else weight
            model.set_submodule(path, Adapted(stored, module.bias, adapter if target else None, method))
    trained, unused = {name: p for name, p in model.named_parameters() if p.requires_grad}, dict(earlier)
    for name, parameter in trained.items():
        if name in earlier and earlier[name].shape == parameter.shape:
            parameter.data.copy_(unused.pop(name))
        elif name in earlier and name.endswith(adapters.ROWS):  # new data has brought more tokens
            parameter.data[: len(earlier[name])] = unused.pop(name)
        elif name.endswith(adapters.B):
            parameter.data.zero_()
        elif name.endswith(adapters.A):
            bound = parameter.size(1) ** -0.5
            parameter.data.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=seeded(seed, name)))
    if unused:
        raise UserError(f"the adapter's {next(iter(unused))} does not fit the base. Check --adapter_base.")
