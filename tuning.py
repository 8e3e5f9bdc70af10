"""Fine-tuning as a task for the loop: its rows, packed batches, and the SFT and DPO losses."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import chat
import conversations
from chat import Sample
from config.settings import Finetune
from conversations import Example
from errors import UserError
from loss import token_losses, weighted_loss
from model import Decoder
from parallel import World
from task import Step, Task, on_device
from tokenizer import Tokenizer


@dataclass
class Row:
    origin: str
    samples: list[Sample]  # a chat, or its turns if the template splits it; for DPO, chosen then rejected
    reference: float = 0.0  # DPO: the starting model's log-probability of chosen less that of rejected

    @property
    def tokens(self) -> int:
        return sum(len(sample.ids) - 1 for sample in self.samples)

    @property
    def answer_tokens(self) -> int:
        return sum(sum(sample.trained) for sample in self.samples)


@dataclass
class Rows:
    train: list[Row]
    val: list[Row]
    pairs: bool
    notes: list[str]


@dataclass
class Packed:
    """Samples end to end in one row, with no padding and no attention across them."""

    tokens: Tensor  # [1, T]
    lengths: list[int]
    at: Tensor  # the positions that predict an answer token
    targets: Tensor
    answer_lengths: list[int]
    references: Tensor
    weight: float  # 0 if it only keeps this rank in step with the others


def encoded(examples: list[Example], tokenizer: Tokenizer, seq_len: int, skipped: dict[str, list[str]]) -> list[Row]:
    rows = []
    for example in examples:
        try:
            samples = [
                s
                for side in filter(None, (example.messages, example.rejected))
                for s in chat.samples_of(tokenizer, side)
            ]
        except ValueError as error:
            skipped.setdefault(str(error), []).append(example.origin)
            continue
        if max(len(sample.ids) for sample in samples) > seq_len:
            skipped.setdefault(f"longer than --seq_len {seq_len}, and answers are never cut", []).append(example.origin)
        else:
            rows.append(Row(example.origin, samples))
    return rows


def read_rows(settings: Finetune, tokenizer: Tokenizer, seq_len: int) -> Rows:
    notes: list[str] = []
    read, counts = conversations.read_examples(settings.data, settings.encoding, notes), Counter[str]()
    masked = (
        [conversations.masked(e, settings.allow_personal, counts) for e in read] if settings.mask_personal else read
    )
    examples = conversations.distinct(masked)
    notes.append(f"{len(read):,} rows read; {len(read) - len(examples):,} exact duplicates removed")
    notes += [f"replaced by stand-ins: {', '.join(f'{count} {kind}' for kind, count in counts.items())}"] * bool(counts)
    copies = conversations.near_copies(examples)
    if len(near := np.flatnonzero(copies != np.arange(len(copies)))):
        fate = "dropped" if settings.drop_near_duplicates else "kept (see --drop_near_duplicates)"
        copy, original = examples[near[0]].origin, examples[copies[near[0]]].origin
        notes.append(f"{len(near):,} near duplicates {fate}, such as {copy} of {original}")
    if settings.drop_near_duplicates:
        examples = [examples[row] for row in np.unique(copies)]
        copies = np.arange(len(examples))
    skipped: dict[str, list[str]] = {}
    train, val = (
        encoded(side, tokenizer, seq_len, skipped) for side in conversations.split(examples, copies, settings.val_share)
    )
    notes += [f"{len(origins):,} rows left out, such as {origins[0]}: {reason}" for reason, origins in skipped.items()]
    if not train:
        raise UserError(f"no row is left to train on. {notes[-1]}.")
    notes.append(
        f"{len(train):,} rows to train on and {len(val):,} to validate on; an epoch is "
        f"{sum(row.tokens for row in train):,} tokens, {sum(row.answer_tokens for row in train):,} of them answers"
    )
    return Rows(train, val, bool(read[0].rejected), notes)


def spread(groups: list[Row], capacity: int, ranks: int) -> list[list[Row]]:
    """Evenly filled bins, equally many for each rank. Only a group that is larger than a bin overfills one."""
    count = ranks * math.ceil(sum(min(capacity, group.tokens) for group in groups) / capacity / ranks)
    while True:
        bins, loads = [list[Row]() for _ in range(count)], [(0, index) for index in range(count)]
        for group in sorted(groups, key=lambda group: -group.tokens):
            load, emptiest = loads[0]
            bins[emptiest].append(group)
            heapq.heapreplace(loads, (load + group.tokens, emptiest))
        if all(load <= capacity or len(bins[index]) == 1 for load, index in loads):
            return bins
        count += ranks * max(1, count // ranks // 10)


def pack(rows: list[Row], pairs: bool, device: torch.device) -> Packed:
    filler = [Sample([0, 0], [False, True])] * (2 if pairs else 1)
    samples = [sample for row in rows for sample in row.samples] or filler
    inputs, following = (
        np.array(list(chain.from_iterable(s.ids[part] for s in samples))) for part in (slice(-1), slice(1, None))
    )
    at = np.flatnonzero(list(chain.from_iterable(sample.trained[1:] for sample in samples)))
    references = np.array([row.reference for row in rows] or [0.0], np.float32)
    tokens, places, targets, reference = (on_device(a, device) for a in (inputs[None], at, following[at], references))
    lengths, answers = [len(sample.ids) - 1 for sample in samples], [sum(sample.trained) for sample in samples]
    return Packed(tokens, lengths, places, targets, answers, reference, float(bool(rows)))


def own_bins(rows: list[Row], pairs: bool, capacity: int, world: World) -> list[list[Row]]:
    groups = rows if pairs else [Row(row.origin, [sample]) for row in rows for sample in row.samples]
    return spread(groups, capacity, world.size)[world.rank :: world.size]


def advantages(nats: Tensor, packed: Packed) -> Tensor:
    """For each pair, the log-probability of the chosen answer less that of the rejected."""
    totals = torch.stack([part.sum() for part in nats.split(packed.answer_lengths)])
    return totals[1::2] - totals[::2]


def loss_of(model: Decoder, packed: Packed, beta: float | None) -> tuple[Tensor, Tensor]:
    """With `beta`, DPO. The head runs on answer tokens only."""

    def then(hidden: Tensor, head: nn.Module) -> tuple[Tensor, Tensor]:
        hidden, weights = hidden[0, packed.at], torch.full_like(packed.targets, packed.weight, dtype=torch.float32)
        if beta is None:
            objective, losses = weighted_loss(hidden, head, packed.targets, weights)
        else:
            # DPO's gradient is that of each answer's plain loss, weighted by how wrongly the pair is ranked.
            margins = beta * (advantages(token_losses(hidden, head, packed.targets), packed) - packed.references)
            pull, losses = beta * torch.sigmoid(-margins), -F.logsigmoid(margins)
            signed = zip(torch.stack([pull, -pull], 1).flatten(), packed.answer_lengths, strict=True)
            weights = weights * torch.cat([value.expand(count) for value, count in signed])
            objective, _ = weighted_loss(hidden, head, packed.targets, weights)
        return objective, packed.weight * torch.stack([losses.sum(), losses.new_full((), len(losses))])[None]

    return model(packed.tokens, then, lengths=packed.lengths)


def answer_losses(model: Decoder, packed: Packed) -> Tensor:
    return model.losses(packed.tokens, packed.targets, packed.at, lengths=packed.lengths)


def pair_advantages(model: Decoder, rows: list[Row], capacity: int, world: World) -> Tensor:
    values, place = torch.zeros(len(rows), device=world.device), {id(row): index for index, row in enumerate(rows)}
    bins = own_bins(rows, True, capacity, world)
    for members in tqdm(bins, desc="scoring pairs", leave=False, disable=True if world.rank else None):
        packed = pack(members, True, world.device)
        values[[place[id(row)] for row in members]] = advantages(answer_losses(model, packed), packed)[: len(members)]
    return world.sum(values)


def validate(model: Decoder, rows: Rows, beta: float, capacity: int, world: World) -> dict[str, Any]:
    if not rows.val:
        return {}
    if rows.pairs:
        references = torch.tensor([row.reference for row in rows.val])
        margins = beta * (pair_advantages(model, rows.val, capacity, world).cpu() - references)
        return {"val_loss": -F.logsigmoid(margins).mean().item(), "val_accuracy": (margins > 0).float().mean().item()}
    batches = (pack(members, False, world.device) for members in own_bins(rows.val, False, capacity, world))
    total = world.sum(torch.stack([packed.weight * answer_losses(model, packed).sum() for packed in batches]).sum())
    return {"val_loss": total.item() / sum(row.answer_tokens for row in rows.val)}


class Place(NamedTuple):
    """After so many steps, the rows of an epoch's order before `row` have been trained on."""

    step: int = 0
    epoch: int = 0
    row: int = 0


def batch_span(number: int, start: Place, count: int, batch_size: int) -> tuple[int, int, int]:
    """The epoch of a step after `start`, and its first row and end in that epoch's order. Batches are even."""
    epoch, first, index = start.epoch, start.row, number - start.step - 1
    batches = math.ceil((count - first) / batch_size)
    if index >= batches:
        index, batches = index - batches, math.ceil(count / batch_size)
        epoch, first, index = epoch + 1 + index // batches, 0, index % batches
    size, longer = divmod(count - first, batches)
    return epoch, first + index * size + min(index, longer), first + (index + 1) * size + min(index + 1, longer)


def place_of(record: dict[str, Any], count: int, batch_size: int) -> Place:
    """Where batches are cut from when a run resumes: anew from where it stopped, if they have changed."""
    start, step = Place(*record.get("place", ())), record["progress"]["step"]
    before = record["stage"]["rows"], record["identity"]["batch_size"]
    if before == (count, batch_size):
        return start
    epoch, row, _ = batch_span(step + 1, start, *before)
    return Place(step, epoch, row * count // before[0])


def task_of(
    model: Decoder, tokenizer: Tokenizer, rows: Rows, settings: Finetune, world: World, start: Place | None = None
) -> Task:
    start, count, shape = start or Place(), len(rows.train), model.shape
    per_epoch = math.ceil(count / settings.batch_size)
    epoch_end = start.step + math.ceil((count - start.row) / settings.batch_size)
    origin = epoch_end - (start.epoch + 1) * per_epoch  # where a run at this batch size would have begun
    steps = max(start.step, origin + max(1, round(settings.epochs * per_epoch)))
    passes = 6 if settings.method in ("full", "qat") else 4  # a frozen matrix needs no gradient of its own

    @lru_cache(1)
    def order(epoch: int) -> np.ndarray:
        return np.random.RandomState([settings.seed, epoch]).permutation(count)

    def rows_at(number: int) -> list[Row]:
        epoch, first, end = batch_span(number, start, count, settings.batch_size)
        return [rows.train[index] for index in order(epoch)[first:end]]

    def batch(number: int) -> Step:
        chosen = rows_at(number)
        bins = own_bins(chosen, rows.pairs, settings.micro_tokens, world)
        tokens, answers = sum(row.tokens for row in chosen), sum(row.answer_tokens for row in chosen)
        flops = passes * (shape.block_matrices * tokens + shape.vocab * shape.width * answers)
        micro_batches = [pack(members, rows.pairs, world.device) for members in bins]
        return Step(
            micro_batches, len(chosen) if rows.pairs else answers, tokens, flops, "dpo" if rows.pairs else "sft"
        )

    epoch_ends = set(range(epoch_end, steps, per_epoch))
    return Task(
        model,
        tokenizer,
        steps,
        batch,
        loss=lambda packed: loss_of(model, packed, settings.dpo_beta if rows.pairs else None),
        sources=["all"],
        validate=lambda: validate(model, rows, settings.dpo_beta, settings.micro_tokens, world),
        describe_batch=lambda number: [row.origin for row in rows_at(number)],
        encode_prompt=lambda text: chat.prompt_ids(tokenizer, [{"role": "user", "content": text}]),
        record={"place": start},
        origin=origin,
        eval_steps=epoch_ends,
        save_steps=epoch_ends,
    )
