"""Train, check and load the byte-level BPE.

python tokenizer.py train tokenizer.json --input PATH ... [--vocab_size N] [--mix zh=3 en=5 code=2]
python tokenizer.py check tokenizer.json --input PATH ...
"""

import json
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

import config
import sources
from config.settings import TokenizerCommand
from documents import Input, read_documents, say_unused
from errors import UserError, plain_errors
from files import digest, read_json, write_json, write_text
from mixing import shares

END_OF_TEXT, PAD, TURN_START, TURN_END = "<|endoftext|>", "<|pad|>", "<|im_start|>", "<|im_end|>"
CONTROL_TOKENS = [END_OF_TEXT, PAD, TURN_START, TURN_END]
# Qwen2's split, which llama.cpp knows by name. Digits stand alone, which helps small models with arithmetic.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
)
SAFE_CUT = re.compile(r"[A-Za-z\u4e00-\u9fa5](?=[ ，。\n])")  # SPLIT always breaks between a letter and these
WORDS = re.compile(r"[^A-Za-z]*+(?:[A-Za-z]++[^\x00-\x7f][^A-Za-z]*+)*+[A-Za-z]*+")  # and before any ASCII non-letter
KNOWN_WORDS = 300_000
LONG_RUN = re.compile(r"[\u3400-\u9fff]{24}|[^\W\d]{64}|[^\w\s]{128}|\s{128}")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class Tokenizer:
    """A `tokenizers` tokenizer with its control tokens. Text that spells a control token stays text."""

    def __init__(self, backend: Any, settings: dict[str, Any] | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self.backend, settings = backend, settings or {}
        self.size = max(backend.get_vocab().values()) + 1
        named = {key: settings.get(f"{key}_token") for key in ("bos", "eos", "pad")}
        named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
        ends = [END_OF_TEXT, "<|end_of_text|>", "</s>", named["eos"]]
        end = next((token for token in ends if token and backend.token_to_id(token) is not None), None)
        if end is None:
            raise UserError(f"the tokenizer has no token to end documents with. Add {END_OF_TEXT} to it.")
        self.end_of_text: int = backend.token_to_id(end)
        self.eos: str = named["eos"] or end
        self.bos: str | None = named["bos"]
        self.pad: str = named["pad"] or (PAD if backend.token_to_id(PAD) is not None else self.eos)
        self.start: int = backend.token_to_id(self.bos or self.eos)
        has_turns = backend.token_to_id(TURN_START) is not None and backend.token_to_id(TURN_END) is not None
        ours = CHAT_TEMPLATE if has_turns else CHAT_TEMPLATE.replace(TURN_END, self.eos)
        self.chat_template: str = settings.get("chat_template") or ours
        self.stop_ids = {self.end_of_text, backend.token_to_id(self.eos), backend.token_to_id(TURN_END)} - {None}
        self.stop_ids |= set(settings.get("stop_ids", []))
        self.prefix = [index for index in backend.encode("a").ids[:1] if index == self.start]  # a BOS that it adds
        self.known: dict[str, list[int]] = {}
        self.control_ids = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def layout(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """From what it does, not from its file, whose form changes with the library's releases."""
        probe = "It's  2024:\r\n\tdef f(x²):\n\n    return ＡＢ + 12345  # 语言模型，e\u0301 👍"
        return digest([self.backend.get_vocab(), self.backend.encode(probe, add_special_tokens=False).ids])

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each id stands for; 0 for control tokens."""
        byte_level = "ByteLevel" in json.dumps(self.layout["decoder"])
        sizes = np.zeros(self.size, np.int64)
        for token, index in self.backend.get_vocab(with_added_tokens=False).items():
            spelled = "?" if re.fullmatch("<0x..>", token) else token.replace("▁", " ")
            sizes[index] = len(token) if byte_level else len(spelled.encode())
        for index, token in self.backend.get_added_tokens_decoder().items():
            sizes[index] = 0 if token.special else len(token.content.encode())
        return sizes

    @cached_property
    def can_cut(self) -> bool:
        splits = (self.layout["pre_tokenizer"] or {}).get("pretokenizers") or [{}]
        plain = not self.layout["normalizer"] and all(token["special"] for token in self.layout["added_tokens"])
        return plain and splits[0].get("pattern") == {"Regex": SPLIT}

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_document(self, text: str) -> list[int]:
        """As the start of a document, which follows the start token."""
        return [self.start, *self.encode(text)]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Words met before are looked up, which is faster than encoding them and gives the same ids."""
        pieces = [list(chain(*map(WORDS.findall, cut(text, 1000)))) if self.can_cut else [text] for text in texts]
        new = list(set().union(*pieces).difference(self.known))
        encoded = self.backend.encode_batch_fast(new, add_special_tokens=False)
        self.known.update(zip(new, (encoding.ids for encoding in encoded), strict=True))
        ids = [list(chain.from_iterable(map(self.known.__getitem__, parts))) for parts in pieces]
        for piece in new:
            if len(piece) > 24 or len(self.known) > KNOWN_WORDS:
                del self.known[piece]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        write_text(folder / "tokenizer.json", self.backend.to_str())
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # or transformers 5 swaps in Qwen's own rules
            "model_input_names": ["input_ids", "attention_mask"],
            "bos_token": self.bos,
            "eos_token": self.eos,
            "pad_token": self.pad,
            "clean_up_tokenization_spaces": False,
            "chat_template": self.chat_template,
        }
        write_json(folder / "tokenizer_config.json", settings)


def load(name: str | Path) -> Tokenizer:
    """From a tokenizer.json, a folder that holds one, or a Hub name."""
    path = Path(name)
    path = path if path.is_file() else sources.model_folder(str(name), weights=False) / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"cannot read {path} as a Hugging Face tokenizer.json ({error}).") from None
    settings_file, template = path.with_name("tokenizer_config.json"), path.with_name("chat_template.jinja")
    settings = read_json(settings_file) if settings_file.exists() and path.name == "tokenizer.json" else {}
    if settings and template.exists():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    if settings and (generation := path.with_name("generation_config.json")).exists():
        settings["stop_ids"] = np.ravel(read_json(generation).get("eos_token_id") or []).tolist()
    if isinstance(settings.get("chat_template"), list):
        settings["chat_template"] = {row["name"]: row["template"] for row in settings["chat_template"]}["default"]
    return Tokenizer(backend, settings)


def cut(text: str, size: int) -> Iterator[str]:
    start = 0
    while match := SAFE_CUT.search(text, start + size):
        yield text[start : match.end()]
        start = match.end()
    yield text[start:]


def sampling_rates(sizes: dict[str, int], mix: dict[str, float], limit: int) -> dict[str, float]:
    """How often to take each stream's text, for a sample of at most `limit` bytes in the mix's proportions."""
    total = min(limit, sum(sizes.values()))
    return {stream: share * total / sizes[stream] for stream, share in shares(mix, sizes).items()}


def draw(text: str, rate: float, rng: random.Random) -> list[str]:
    return [piece for piece in cut(text, 2000) for _ in range(int(rate + rng.random()))]


def bounded(text: str) -> Iterator[str]:
    """The trainer's memory grows with the length of unbroken pieces, and Chinese has no spaces."""
    start = 0
    for match in LONG_RUN.finditer(text):
        yield text[start : match.end()]
        start = match.end()
    yield text[start:]


def train(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())  # no normalizer: any text must come back exactly
    split = pre_tokenizers.Split(tokenizers.Regex(SPLIT), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(chain.from_iterable(map(bounded, texts)), trainer)
    if backend.get_vocab_size() < vocab_size:
        print(f"the text is enough for only {backend.get_vocab_size():,} of the {vocab_size:,} tokens asked for")
    return Tokenizer(backend)


def check(tokenizer: Tokenizer, documents: Iterable[tuple[str, str, str]]) -> None:
    totals: dict[str, np.ndarray] = {}
    for origin, stream, text in documents:
        ids = tokenizer.encode(text)
        if tokenizer.decode(ids) != text:
            raise UserError(f"{origin} does not come back exactly: this tokenizer changes or drops text.")
        row = totals.setdefault(stream.split("/")[1], np.zeros(4, np.int64))
        row += 1, len(ids), len(text), len(text.encode())
    print(f"{'language':<10}{'documents':>10}{'tokens':>12}{'chars/token':>13}{'bytes/token':>13}")
    for lang, (count, tokens, chars, size) in sorted(totals.items(), key=lambda item: -item[1][1]):
        print(f"{lang:<10}{count:>10,}{tokens:>12,}{chars / tokens:>13.2f}{size / tokens:>13.2f}")
    print(f"round trip exact on all {sum(row[0] for row in totals.values()):,} documents")


def labelled(inputs: list[Input], settings: TokenizerCommand, unused: set[str]) -> Iterator[tuple[str, str, str]]:
    """Yields (file and line, source/language, text), the text as it is in the file."""
    from filters import label_of

    for file in inputs:
        for raw in read_documents(file, settings, unused=unused):
            if text := raw.document.text:
                yield raw.origin, f"{file.source}/{label_of(raw)}", text


def main() -> None:
    settings = config.parse(TokenizerCommand, __doc__)
    target, rng = Path(settings.tokenizer), random.Random(0)
    if settings.action == "train" and target.exists():
        raise UserError(f"{target} exists, and shards made with it need it. Name a new file.")
    loaded = load(settings.tokenizer) if settings.action == "check" else None
    with tempfile.TemporaryDirectory() as scratch:
        inputs = sources.find(settings.input) if settings.input else sources.built_in(Path(scratch))
        sizes, unused = Counter[str](), set[str]()
        for _, stream, text in labelled(inputs, settings, unused):
            sizes[stream] += len(text.encode())
        say_unused("--input", unused)
        if not sizes:
            raise UserError(f"{', '.join(settings.input)} holds no text.")
        rates = sampling_rates(sizes, settings.mix, settings.tokenizer_bytes)
        documents = labelled(inputs, settings, unused)
        if loaded:
            check(loaded, (row for row in documents if rng.random() < rates.get(row[1], 0)))
            return
        sample = (piece for _, stream, text in documents for piece in draw(text, rates.get(stream, 0), rng))
        tokenizer = train(sample, settings.vocab_size)
    write_text(target, tokenizer.backend.to_str())
    print(f"wrote {target}: {tokenizer.size:,} tokens")


if __name__ == "__main__":
    with plain_errors():
        main()
