"""How likely a model finds given text: the ground for perplexity and multiple choice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import chat
import model as models
from conversations import Example, texts_of
from errors import UserError
from loss import chunk_rows
from tokenizer import Tokenizer

Request = tuple[list[int], int]  # tokens, and how many at their end to score


@dataclass
class Tree:
    """Sequences laid out in one row, a beginning that they share only once."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    branches: list[list[int]] = field(default_factory=list)  # each sequence's places in the row
    requests: list[int] = field(default_factory=list)


def trees(requests: Sequence[Request], budget: int) -> Iterator[Tree]:
    """Sorted, each sequence shares the most with the one before it."""
    tree, previous, limit = Tree(), list[int](), 0
    for number in sorted(range(len(requests)), key=lambda number: requests[number][0]):
        inputs = requests[number][0][:-1]
        shared = sum(takewhile(bool, map(int.__eq__, inputs, previous)))
        # A long shared start, such as few-shot examples, earns a longer row.
        limit = min(limit, shared) if len(tree.branches) > 1 else shared
        if tree.tokens and len(tree.tokens) + len(inputs) - shared > budget + 3 * limit:
            yield tree
            tree, shared = Tree(), 0
        start = tree.branches[-1][:shared] if shared else []
        tree.branches.append(start + list(range(len(tree.tokens), len(tree.tokens) + len(inputs) - shared)))
        tree.tokens += inputs[shared:]
        tree.positions += range(shared, len(inputs))
        tree.requests.append(number)
        previous = inputs
    if tree.tokens:
        yield tree


def score_tree(model: models.Decoder, tree: Tree, requests: Sequence[Request]) -> tuple[np.ndarray, np.ndarray]:
    """For each scored token, in order: its log-probability, and whether it was the likeliest."""
    places, wanted, mask = [], [], None
    for branch, number in zip(tree.branches, tree.requests, strict=True):
        ids, count = requests[number]
        places += branch[-count:]
        wanted += ids[-count:]
    if len(tree.branches) > 1:
        visible = np.zeros((len(tree.tokens), len(tree.tokens)), bool)
        for branch in tree.branches:
            visible[np.ix_(branch, branch)] = True
        mask = torch.from_numpy(np.tril(visible)).to(model.device)
    tokens, positions, at, targets = (
        torch.tensor(values, device=model.device) for values in ([tree.tokens], [tree.positions], places, wanted)
    )

    def then(hidden: Tensor, head: nn.Module) -> tuple[np.ndarray, np.ndarray]:
        distinct, which = at.unique(return_inverse=True)
        scores, best = torch.empty_like(at, dtype=torch.float32), torch.empty_like(at, dtype=torch.bool)
        rows = chunk_rows(head.weight)  # type: ignore[arg-type]
        for start in range(0, len(distinct), rows):
            logits = models.logits_of(hidden[0, distinct[start : start + rows]], head)
            here = (which >= start) & (which < start + rows)
            row, peak = which[here] - start, logits.amax(-1)
            below_peak = logits[row, targets[here]] - peak[row]
            scores[here] = below_peak - logits.sub_(peak[:, None]).exp_().sum(-1).log()[row]
            best[here] = below_peak == 0
        return scores.cpu().numpy(), best.cpu().numpy()

    return model(tokens, then, positions=positions, mask=mask)


@torch.no_grad()
def score(model: models.Decoder, requests: Sequence[Request], progress: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Each request's summed log-probability, and whether greedy decoding would have written it."""
    totals, greedy = np.zeros(len(requests)), np.zeros(len(requests), bool)
    with tqdm(total=len(requests), desc="scoring", leave=False, disable=None if progress else True) as bar:
        for tree in trees(requests, 384 if model.device.type == "cpu" else 2048):
            scores, best = score_tree(model, tree, requests)
            starts = np.cumsum([0] + [requests[number][1] for number in tree.requests[:-1]])
            totals[tree.requests] = np.add.reduceat(scores.astype(np.float64), starts)
            greedy[tree.requests] = np.logical_and.reduceat(best, starts)
            bar.update(len(tree.requests))
    return totals, greedy


def windows(ids: list[int], length: int, done: int = 1) -> Iterator[Request]:
    """Scores every token after the first `done` once. Past the first window, each sees at least half a window."""
    while done < len(ids):
        end = min(len(ids), length + 1 if done <= length else done + max(1, length // 2))
        yield ids[max(0, end - length - 1) : end], end - done
        done = end


def document_losses(
    model: models.Decoder, tokenizer: Tokenizer, texts: Sequence[str], length: int, progress: bool = True
) -> np.ndarray:
    """[documents, 3] of nats, tokens and bytes. Each document is scored alone, after the start token."""
    encoded = tokenizer.encode_batch(texts)
    owned = [(row, window) for row, ids in enumerate(encoded) for window in windows([tokenizer.start, *ids], length)]
    scores, _ = score(model, [window for _, window in owned], progress)
    nats = -np.bincount([row for row, _ in owned], scores, len(texts))
    return np.stack([nats, [len(ids) for ids in encoded], [len(text.encode()) for text in texts]], axis=1)


def answer_losses(model: models.Decoder, tokenizer: Tokenizer, chats: Sequence[Example], length: int) -> np.ndarray:
    """As document_losses, but of the answers alone, in the model's template: what finetune.py validates on."""
    owned, sizes = [], []
    for row, example in enumerate(chats):
        try:
            samples = chat.samples_of(tokenizer, example.messages, example.tools)
        except ValueError as error:
            raise UserError(f"{example.origin} cannot be scored: {error}.") from None
        for sample in samples:
            edges = np.flatnonzero(np.diff([False, *sample.trained, False])).tolist()
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                owned += [(row, window) for window in windows(sample.ids[:end], length, start)]
        answers = [text for turn in example.messages if chat.is_trained(turn) for text in texts_of(turn)]
        sizes.append(len("".join(answers).encode()))
    scores, _ = score(model, [window for _, window in owned])
    rows, counts = [row for row, _ in owned], [count for _, (_, count) in owned]
    return np.stack([-np.bincount(rows, scores), np.bincount(rows, counts), sizes], axis=1)


def paired_difference(key: str, before: Any, after: Any, units: Any = None) -> dict[str, float | None]:
    """Of two models' sums over the same items. What makes an item hard for both cancels out of its error."""
    change = np.array(after, float) - np.array(before, float)
    units = np.ones(len(change)) if units is None else units
    return {key: float(change.sum() / units.sum()), f"{key}_stderr": ratio_error(change, units)}


def proportion(flags: Sequence[bool]) -> tuple[float, float | None]:
    """The share that are true, and its standard error."""
    return sum(flags) / len(flags), ratio_error(np.array(flags, float), np.ones(len(flags)))


def ratio_error(top: np.ndarray, bottom: np.ndarray) -> float | None:
    """The standard error of sum(top) / sum(bottom) over documents: tokens of one text are not independent."""
    if len(top) < 2:
        return None
    residuals = top - bottom * top.sum() / bottom.sum()
    return float(residuals.std(ddof=1) * math.sqrt(len(top)) / bottom.sum())


def summary(rows: np.ndarray) -> dict[str, float | None]:
    nats, tokens, size = rows.T
    loss = float(nats.sum() / tokens.sum())
    return {
        "loss": loss,
        "loss_stderr": ratio_error(nats, tokens),
        "ppl": math.exp(loss),
        "bpb": float(nats.sum() / size.sum() / math.log(2)),
        "bpb_stderr": ratio_error(nats / math.log(2), size),
        "tokens": int(tokens.sum()),
        "documents": len(rows),
    }


load_once = cache(models.load)


def perplexity_under(name: str, text: str) -> float:
    model, tokenizer = load_once(name)
    nats, tokens, _ = document_losses(model, tokenizer, [text], min(512, model.shape.max_len), progress=False)[0]
    return math.exp(nats / tokens)
