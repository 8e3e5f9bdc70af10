"""Muon and AdamW on plain or sharded parameters."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from config.settings import OptimConfig
from support.parallel import is_sharded, local

MUON_BATCH_ELEMENTS = 2**25  # per rank at a time; bounds the working memory


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps push the singular values of each matrix in [N, rows, columns] towards 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def orthogonalize_in_node(shards: Tensor, rows: int, node: Any) -> Tensor:
    """Each rank holds some rows of every matrix. It trades them for all rows of a few, and trades back."""
    ranks, (count, own_rows, columns) = node.size(), shards.shape
    each, padded_rows = math.ceil(count / ranks), math.ceil(rows / ranks)
    outgoing = shards.new_zeros(ranks * each, padded_rows, columns)
    outgoing[:count, :own_rows] = shards
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=node.get_group())
    mine = incoming.view(ranks, each, padded_rows, columns).transpose(0, 1).flatten(1, 2)
    mine[:, :rows] = orthogonalize(mine[:, :rows])
    outgoing = mine.view(each, ranks, padded_rows, columns).transpose(0, 1).reshape_as(outgoing).contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=node.get_group())
    return incoming[:count, :own_rows]


def orthogonalize_sharded(shards: Tensor, rows: int, mesh: Any) -> Tensor:
    """Nodes hold the same shards, so each does its part of the matrices and passes them on."""
    if mesh.ndim == 1:
        return orthogonalize_in_node(shards, rows, mesh)
    nodes = mesh["nodes"]
    each = math.ceil(len(shards) / nodes.size())
    parts = shards.new_zeros(nodes.size() * each, *shards.shape[1:])
    parts[: len(shards)] = shards
    done = orthogonalize_in_node(parts[nodes.get_local_rank() * each :][:each], rows, mesh["shards"])
    dist.all_gather(list(parts.split(each)), done.contiguous(), group=nodes.get_group())
    return parts[: len(shards)]


@dataclass
class Rates:
    """The settings of the optimizer and schedule whose defaults depend on the job, with none left unset."""

    lr: float
    embedding_scale: float
    beta1: float
    beta2: float
    momentum: float
    decay: float

    def overridden_by(self, settings: OptimConfig) -> "Rates":
        given = {name: getattr(settings, name) for name in vars(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


class Optimizer:
    """All state exists from the start and is keyed by name, so a checkpoint loads straight into it."""

    def __init__(self, parameters: dict[str, Any], settings: OptimConfig, rates: Rates, dtype: torch.dtype) -> None:
        self.parameters, self.settings, self.rates = parameters, settings, rates
        self.muon_dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self.muon_groups: dict[torch.Size, list[str]] = {}
        self.adam_groups: dict[tuple[float, float], list[str]] = {}  # by rate scale and weight decay
        self.state: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            self.state[f"momentum/{name}"] = torch.zeros_like(parameter)
            matrix, in_block = parameter.ndim == 2, ".layers." in name
            if matrix and in_block and settings.optimizer == "muon":
                self.muon_groups.setdefault(parameter.shape, []).append(name)
                continue
            self.state[f"variance/{name}"] = torch.zeros_like(parameter)
            self.state[f"steps/{name}"] = torch.zeros((), device=parameter.device)
            scale = rates.embedding_scale if matrix and not in_block else 1.0
            decay = settings.weight_decay / scale if matrix else 0.0  # all matrices shrink alike
            self.adam_groups.setdefault((scale, decay), []).append(name)

    def weights(self, names: list[str]) -> list[Tensor]:
        return [local(self.parameters[name]) for name in names]

    def gradients(self, names: list[str] | None = None) -> list[Tensor]:
        return [local(self.parameters[name].grad) for name in names or self.parameters]

    def slots(self, kind: str, names: list[str]) -> list[Tensor]:
        return [local(self.state[f"{kind}/{name}"]) for name in names]

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for (scale, decay), names in self.adam_groups.items():
            adamw(
                self.weights(names),
                self.gradients(names),
                exp_avgs=self.slots("momentum", names),
                exp_avg_sqs=self.slots("variance", names),
                max_exp_avg_sqs=[],
                state_steps=self.slots("steps", names),
                lr=lr * scale,
                beta1=self.rates.beta1,
                beta2=self.rates.beta2,
                eps=1e-8,
                weight_decay=decay,
                fused=True,
                amsgrad=False,
                maximize=False,
            )
        for shape, names in self.muon_groups.items():
            first = self.parameters[names[0]]
            mesh = first.device_mesh if is_sharded(first) else None
            count = max(1, MUON_BATCH_ELEMENTS // shape.numel()) * (mesh.size() if mesh else 1)
            for start in range(0, len(names), count):
                self.muon_step(names[start : start + count], shape, mesh, lr)

    def muon_step(self, names: list[str], shape: torch.Size, mesh: Any, lr: float) -> None:
        weights, gradients, momenta = self.weights(names), self.gradients(names), self.slots("momentum", names)
        torch._foreach_lerp_(momenta, gradients, 1 - self.rates.momentum)
        torch._foreach_lerp_(gradients, momenta, self.rates.momentum)  # Nesterov's look-ahead
        stacked = torch.stack(gradients).to(self.muon_dtype)
        updates = orthogonalize_sharded(stacked, shape[0], mesh) if mesh else orthogonalize(stacked)
        torch._foreach_mul_(weights, 1 - lr * self.settings.weight_decay)
        # This factor gives the update AdamW's usual size, so that one rate serves both.
        torch._foreach_add_(weights, list(updates), alpha=-lr * 0.2 * math.sqrt(max(shape)))
