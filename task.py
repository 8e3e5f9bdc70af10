"""What the training loop needs to know of a job."""

import math
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import model as models
import tokenizer as tokenizing
from adapters import Adapter
from parallel import World


@dataclass
class Step:
    """One global batch. Every rank has equally many micro-batches."""

    micro_batches: list[Any]
    units: float  # what the summed loss is divided by: target tokens, or pairs
    tokens: int
    flops: float
    phase: str


@dataclass
class Task:
    """All that differs between pretraining and the kinds of fine-tuning."""

    model: models.Decoder
    tokenizer: tokenizing.Tokenizer
    steps: int
    batch: Callable[[int], Step]
    # From a micro-batch: the sum to minimise, and [sources, 2] of summed loss and units to report.
    loss: Callable[[Any], tuple[Tensor, Tensor]]
    sources: list[str]
    validate: Callable[[], dict[str, Any]]
    describe_batch: Callable[[int], Any]
    encode_prompt: Callable[[str], list[int]]
    record: dict[str, Any]  # stored with the weights: the run's identity, and whatever it needs to resume
    eval_steps: set[int] = field(default_factory=set)
    save_steps: set[int] = field(default_factory=set)
    milestones: set[int] = field(default_factory=set)  # saved, and never pruned
    keep_best: bool = False  # save at each new lowest validation loss, and never prune that checkpoint
    adapter: Adapter | None = None  # if only an adapter is trained and saved
    origin: int = 0  # a branch's schedule starts at this step,
    origin_rate: float = 0.0  # and at this share of the peak rate

    @property
    def trained(self) -> dict[str, Any]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}


def split_rows(rows: np.ndarray, most: int, world: World) -> list[np.ndarray]:
    """This rank's micro-batches of row numbers, all of one size. -1 fills up the last."""
    own = math.ceil(len(rows) / world.size)
    count = math.ceil(own / most)
    padded = np.full(count * math.ceil(own / count), -1)
    mine = rows[world.rank :: world.size]
    padded[: len(mine)] = mine
    return np.split(padded, count)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return models.to_device(torch.from_numpy(array), device)


def read_ahead(task: Task, first: int, device: torch.device) -> Generator[Step]:
    """The batches from step `first` on, each read while the one before it trains."""
    use_own_gpu = partial(torch.cuda.set_device, device) if device.type == "cuda" else None  # a thread starts on GPU 0
    with ThreadPoolExecutor(1, initializer=use_own_gpu) as reader:
        coming = reader.submit(task.batch, first)
        for number in range(first, task.steps + 1):
            step = coming.result()
            if number < task.steps:
                coming = reader.submit(task.batch, number + 1)
            yield step
