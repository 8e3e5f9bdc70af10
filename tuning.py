"""Fine-tuning as a task for the loop: its rows, packed batches, and the SFT and DPO losses."""

import heapq
import math
import random
from dataclasses import dataclass, replace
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
from conversations import Example, Notes
from errors import UserError
from loss import token_losses, weighted_loss
from model import Decoder
from parallel import World
from support import chat_rows
from task import Step, Task, on_device
from tokenizer import Tokenizer


@dataclass
class Row:
    origin: str
    samples: list[Sample]  # a chat, or its turns if the template splits it; for DPO, chosen then rejected
    weight: float = 1.0  # how often an epoch has it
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
    notes: str

    def epoch(self, number: int, seed: int) -> list[Row]:
        """In its order. Rows of a fractional weight take turns, so that none is wasted."""
        rows = []
        for weight in dict.fromkeys(row.weight for row in self.train):
            group = [row for row in self.train if row.weight == weight]
            if weight != 1:
                random.Random(seed).shuffle(group)
            count = max(1, round(weight * len(group)))
            rows += [group[place % len(group)] for place in range(number * count, (number + 1) * count)]
        return [rows[place] for place in np.random.RandomState([seed, number]).permutation(len(rows))]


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


def encoded(examples: list[Example], tokenizer: Tokenizer, seq_len: int, notes: Notes) -> list[Row]:
    rows = []
    for example in examples:
        try:
            samples = chat.samples_of(tokenizer, example.messages, example.tools, seq_len)
            if example.rejected:
                samples += chat.samples_of(tokenizer, example.rejected, example.tools, seq_len)
            if example.rejected and samples[0] == samples[1]:
                raise ValueError("the chat template renders chosen and rejected alike")
        except ValueError as error:
            notes.leave_out(example.origin, str(error))
        else:
            rows.append(Row(example.origin, samples, example.weight))
    return rows


def choose_template(tokenizer: Tokenizer, examples: list[Example]) -> None:
    """A model's template stays, unless it is onebee's own and the chats need more than it has."""
    if not tokenizer.has_own_template:
        return
    answers = [turn for example in examples for turn in example.messages if chat.is_trained(turn)]
    features = {name for example in examples for name in chat.features_of(example.messages, example.tools)}
    if "reasoning" in features or any(chat.split_reasoning(turn["content"])[0] for turn in answers):
        tokenizer.chat_template = tokenizer.own_template(thinks=True)
    elif features & {"tools", "tool calls"} and tokenizer.chat_template != tokenizer.own_template(thinks=True):
        tokenizer.chat_template = tokenizer.own_template()


def read_chats(paths: list[str], weights: list[float], settings: Finetune, notes: Notes) -> list[Example]:
    if weights and len(weights) != len(paths):
        raise UserError(f"--weights has {len(weights)} numbers for {len(paths)} paths in --data. Give one for each.")
    read = []
    for group, weight in zip([[path] for path in paths] if weights else [paths], weights or [1.0], strict=True):
        examples = conversations.read_examples(group, settings.encoding, notes, settings.columns)
        read += [replace(example, weight=weight) for example in examples if weight]
    if not read:
        raise UserError(f"{', '.join(paths)} holds no rows to train on. Give files of chats.\n{notes}".strip())
    examples = chat_rows.distinct(read)
    notes.said.append(f"{len(read):,} rows read; {len(read) - len(examples):,} exact duplicates removed")
    return chat_rows.screen(examples, settings.mask_personal, settings.allow_personal, notes)


def split_chats(settings: Finetune, notes: Notes) -> tuple[list[Example], list[Example]]:
    examples = read_chats(settings.data, settings.weights, settings, notes)
    copies = chat_rows.near_copies(examples)
    if len(near := np.flatnonzero(copies != np.arange(len(copies)))):
        verdict = "dropped" if settings.drop_near_duplicates else "kept (see --drop_near_duplicates)"
        copy, original = examples[near[0]].origin, examples[copies[near[0]]].origin
        notes.said.append(f"{len(near):,} near duplicates {verdict}, such as {copy} of {original}")
    if settings.drop_near_duplicates:
        examples = [examples[row] for row in np.unique(copies)]
        copies = np.arange(len(examples))
    if not settings.val_data:
        return chat_rows.split(examples, copies, settings.val_share)
    val = read_chats(settings.val_data, [], settings, notes)
    return chat_rows.apart_from(examples, val, notes), val


def read_rows(settings: Finetune, tokenizer: Tokenizer, seq_len: int, new_run: bool = True) -> Rows:
    notes = Notes()
    train, val = split_chats(settings, notes)
    kinds = {bool(example.rejected): example.origin for example in train + val}
    if len(kinds) > 1:
        raise UserError(f"{kinds[True]} is a preference pair and {kinds[False]} a plain chat. Train on one kind.")
    if new_run:
        choose_template(tokenizer, train)
    rows = Rows(encoded(train, tokenizer, seq_len, notes), encoded(val, tokenizer, seq_len, notes), True in kinds, "")
    if not rows.train or (settings.val_data and not rows.val):
        raise UserError(f"no row is left to {'validate' if rows.train else 'train'} on.\n{notes}")
    epoch = rows.epoch(0, settings.seed)
    rows.notes = (
        f"{notes}\n{len(rows.train):,} rows to train on and {len(rows.val):,} to validate on; an epoch is "
        f"{len(epoch):,} rows and {sum(row.tokens for row in epoch):,} tokens, "
        f"{sum(row.answer_tokens for row in epoch):,} of them answers"
    )
    return rows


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
    before = record["stage"].get("epoch_rows", record["stage"]["rows"]), record["identity"]["batch_size"]
    if before == (count, batch_size):
        return start
    epoch, row, _ = batch_span(step + 1, start, *before)
    return Place(step, epoch, row * count // before[0])


def task_of(
    model: Decoder, tokenizer: Tokenizer, rows: Rows, settings: Finetune, world: World, start: Place | None = None
) -> Task:
    start, count, shape = start or Place(), len(rows.epoch(0, settings.seed)), model.shape
    per_epoch = math.ceil(count / settings.batch_size)
    epoch_end = start.step + math.ceil((count - start.row) / settings.batch_size)
    origin = epoch_end - (start.epoch + 1) * per_epoch  # where a run at this batch size would have begun
    steps = max(start.step, origin + max(1, round(settings.epochs * per_epoch)))
    passes = 6 if settings.method in ("full", "qat") else 4  # a frozen matrix needs no gradient of its own

    @lru_cache(1)
    def order(epoch: int) -> list[Row]:
        return rows.epoch(epoch, settings.seed)

    def rows_at(number: int) -> list[Row]:
        epoch, first, end = batch_span(number, start, count, settings.batch_size)
        return order(epoch)[first:end]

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
        keep_best=True,
    )
