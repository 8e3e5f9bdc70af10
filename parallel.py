"""The device, the ranks, and putting a model on them."""

import ctypes
import math
import os
import platform
import shutil
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from errors import UserError


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    per_node: int = 1
    control: Any = None  # a gloo group: agreeing on a flag over it does not stall a GPU

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self.control)
        return bool(votes)

    def from_first(self, work: Any) -> Any:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        box: list[Any] = [None]
        try:
            box = [work()] if self.rank == 0 else box
        except (UserError, OSError) as error:
            box = [error]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.control)
        if isinstance(box[0], Exception):
            raise box[0]
        return box[0]

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)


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


def compiler_missing(device: torch.device) -> str:
    """What torch.compile lacks here, if anything."""
    if device.type == "mps":
        return "torch.compile is a prototype on MPS"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev) are missing"
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        found = has_triton() and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        return "" if found else "Triton or a C compiler is missing"
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    return "" if shutil.which(compiler) else f"no C++ compiler ({compiler}) was found"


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
    yield World(
        device, rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), dist.new_group(None, patience, "gloo")
    )
    dist.destroy_process_group()


def shard(model: Any, world: World) -> None:
    """FSDP2: sharded within a node, replicated across nodes. A tied embedding, norm and head form one unit."""
    if world.size == 1:
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layout = {"nodes": world.size // world.per_node, "shards": world.per_node}
    layout = layout if layout["nodes"] > 1 else {"shards": world.size}
    mesh = init_device_mesh(world.device.type, tuple(layout.values()), mesh_dim_names=tuple(layout))
    policy = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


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
            mesh = parameter.device_mesh["shards"]
            rows = math.ceil(len(tensor) / mesh.size())
            tensor = tensor[mesh.get_local_rank() * rows :][:rows]
        local(parameter).copy_(tensor)


def average(gradients: list[Tensor], world: World) -> None:
    """For a replicated model, in one collective."""
    if world.size > 1:
        flat = world.sum(torch.cat([gradient.flatten() for gradient in gradients])).div_(world.size)
        for gradient, part in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))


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
