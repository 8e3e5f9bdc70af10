"""The device, the ranks, and putting a model on them."""

import ctypes
import os
import platform
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from support.errors import UserError
from support.ranks import Ranks


@dataclass
class World(Ranks):
    device: torch.device

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


def choose_device(name: str, ranks: int = 1) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": ranks == 1 and torch.backends.mps.is_available(),
        "cpu": True,
    }
    name = next(kind for kind in present if present[kind]) if name == "auto" else name
    if not present[name]:
        raise UserError(f"this torch finds no {name} device. Use --device auto.")
    if name != "cuda":
        keep_freed_memory()
        return torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"there are more ranks than the {torch.cuda.device_count()} GPUs. Lower --nproc_per_node.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system when it is freed, and the page faults halve CPU speed."""
    if platform.libc_ver()[0] == "glibc" and not any(key.startswith("MALLOC_") for key in os.environ):
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 only where it is in the hardware: a T4, and most CPUs, emulate it slowly."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def set_deterministic(wanted: bool | None, device: torch.device) -> None:
    """Unset, it is on for a CPU, where it costs nothing."""
    deterministic = device.type == "cpu" if wanted is None else wanted
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(deterministic)


def can_compile(world: World) -> bool:
    """By trying: it takes a C++ compiler and Python's headers, or Triton."""
    from torch.fx.experimental import _config as shapes_config

    shapes_config.use_duck_shape = False  # or two sizes that are equal by chance would compile again when they differ
    reason = "torch.compile is a prototype on MPS"
    if world.device.type != "mps":
        try:
            torch.compile(lambda x: x + 1)(torch.zeros(2, device=world.device))
            return True
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = str(error).partition("\n")[0]
    world.print0(f"running eagerly, which is slower: {reason}")
    return False


def attempt_name(store: dist.Store, rank: int, size: int) -> str:
    """A name that all ranks of this start share, and no earlier start had.

    torchrun keeps its store across restarts, with the addresses of the dead ranks in it, and each node counts
    restarts for itself. So each rank posts a new token, and rank 0 answers tokens until all have acknowledged.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", token)
        name = store.get(f"answer/{token}").decode()
        store.set(f"{name}/{rank}", "")
        return name
    for other in range(1, size):
        while not store.check([f"{token}/{other}"]):
            store.set(f"answer/{store.get(f'hello/{other}').decode()}", token)
            time.sleep(0.005)
    return token


@contextmanager
def joined(device_name: str, patience: timedelta = timedelta(minutes=30)) -> Iterator[World]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    device = choose_device(device_name, size)
    if size == 1:
        yield World(device)
        return
    if device.type == "cuda" and not dist.is_nccl_available():
        raise UserError("several GPUs need NCCL, which this torch lacks, as on Windows. Use one GPU, or WSL.")
    store, rank, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(attempt_name(store, rank, size), store)
    cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        device_id=device if cuda else None,
    )
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    yield World(device, rank=rank, size=size, per_node=per_node, control=dist.new_group(None, patience, "gloo"))
    dist.destroy_process_group()


def device_mesh(world: World) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    nodes = world.size // world.per_node
    if nodes == 1:
        return init_device_mesh(world.device.type, (world.size,), mesh_dim_names=("shards",))
    return init_device_mesh(world.device.type, (nodes, world.per_node), mesh_dim_names=("nodes", "shards"))


def is_sharded(value: Tensor | nn.Module) -> bool:
    return hasattr(value, "device_mesh") or hasattr(value, "reshard")


def local(tensor: Any) -> Tensor:
    """This rank's rows of a tensor."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """torch's own float32 norm adds in order on a CPU, and is 1% off on the 1B embedding; sum() is not."""
    if tensors[0].is_cpu:
        return torch.stack([part.square().sum() for tensor in tensors for part in tensor.flatten().split(2**20)]).sum()
    return torch.stack(torch._foreach_norm(tensors)).square().sum()


def whole(tensor: Any) -> Tensor:
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


@torch.no_grad()
def fill(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Copies whole tensors into the model, each rank taking its own rows."""
    for name, tensor in weights:
        parameter: Any = model.get_parameter(name)
        if is_sharded(parameter):
            from torch.distributed.tensor import distribute_tensor

            tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
        local(parameter).copy_(local(tensor))


def average(gradients: list[Tensor], world: World) -> None:
    """For a replicated model, in one collective."""
    if world.size > 1:
        flat = world.sum(torch.cat([gradient.flatten() for gradient in gradients])).div_(world.size)
        for gradient, part in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))


def finish_gradients(model: nn.Module, world: World) -> Tensor:
    """Averages them over the ranks, unless FSDP has. Returns this rank's part of their squared norm."""
    gradients = [local(parameter.grad) for parameter in model.parameters() if parameter.requires_grad]
    if is_sharded(model):
        copies = world.size / world.per_node  # each node holds the whole gradient once
    else:
        average(gradients, world)
        copies = world.size
    return squared_norm(gradients) / copies


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP's modules still show their gathered weights."""
    for module in model.modules():
        if is_sharded(module):
            module.reshard()  # type: ignore[operator]


def sync_gradients(model: Any, last: bool) -> None:
    """Weights are gathered once a step, and gradients reduced once, however many micro-batches it has."""
    if is_sharded(model):
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        model.set_is_last_backward(last)


def peak_memory(device: torch.device) -> float:
    """In GiB; on a CPU, of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**30
    if sys.platform == "win32":
        return 0.0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
