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
from config.settings import TokenizerCommand
from support import sources
from support.documents import Input, read_documents, say_unused
from support.errors import UserError, plain_errors
from support.files import digest, read_json, write_json, write_text
from support.language import identify_language
from support.markup import table
from support.mixing import shares
from support.templates import PLAIN_CHATML, own_template

END_OF_TEXT, PAD, TURN_START, TURN_END = "<|endoftext|>", "<|pad|>", "<|im_start|>", "<|im_end|>"
CONTROL_TOKENS = [END_OF_TEXT, PAD, TURN_START, TURN_END]
# Qwen2's split, which llama.cpp knows by name. Digits stand alone, which helps small models with arithmetic.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
)
SPLIT_NAMES = {SPLIT: "qwen2", SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|"): "llama-bpe"}  # as llama.cpp has them
SAFE_CUT = re.compile(r"[A-Za-z\u4e00-\u9fa5](?=[ ，。\n])")  # SPLIT always breaks between a letter and these
BULK_CACHE_TOKENS = 10_000_000  # gigatoken remembers every piece that it meets, so it is made anew after this many
LONG_RUN = re.compile(r"[\u3400-\u9fff]{24}|[^\W\d]{64}|[^\w\s]{128}|\s{128}")
SAMPLING_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Tokenizer:
    """A `tokenizers` tokenizer with its control tokens. Text that spells a control token stays text."""

    def __init__(self, backend: Any, settings: dict[str, Any] | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self.backend, settings = backend, settings or {}
        self.size = max(backend.get_vocab().values()) + 1
        added = backend.get_added_tokens_decoder()
        self.added_ids = set(added)
        self.control_ids = {index for index, token in added.items() if token.special}
        for token in added.values():
            if token.special and token.normalized:  # as in early Llama 2 files, where </s> is missed after a word
                backend.add_special_tokens([tokenizers.AddedToken(token.content, normalized=False, special=True)])

        named = {key: settings.get(f"{key}_token") for key in ("bos", "eos", "pad")}
        named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
        usual = [END_OF_TEXT, "<|end_of_text|>", "</s>"]
        # Added tokens first: Qwen's vocabulary has </s> as ordinary text.
        ends = [*(token for token in usual if backend.token_to_id(token) in added), named["eos"], *usual]
        end = next((token for token in ends if token and backend.token_to_id(token) is not None), None)
        if end is None:
            raise UserError(f"the tokenizer has no token to end documents with. Add {END_OF_TEXT} to it.")
        self.end_of_text: int = backend.token_to_id(end)
        self.eos: str = named["eos"] or end
        self.bos: str | None = named["bos"]
        self.pad: str = named["pad"] or (PAD if backend.token_to_id(PAD) is not None else self.eos)
        self.start: int = backend.token_to_id(self.bos or end)
        self.prefix = [index for index in backend.encode("a").ids[:1] if index == self.start]  # a BOS that it adds

        has_turns = backend.token_to_id(TURN_START) is not None and backend.token_to_id(TURN_END) is not None
        self.own_turn_end = TURN_END if has_turns else self.eos
        self.chat_template: str = settings.get("chat_template") or self.own_template()
        generation = settings.get("generation", {})
        self.sampling_defaults = {key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None}
        self.stop_ids = {self.end_of_text, backend.token_to_id(self.eos), backend.token_to_id(TURN_END)} - {None}
        self.stop_ids |= set(np.ravel(generation.get("eos_token_id") or []).tolist())

    def own_template(self, thinks: bool = False) -> str:
        return own_template(self.own_turn_end, bool(self.prefix and self.bos), thinks)

    @property
    def has_own_template(self) -> bool:
        """Whether its template is onebee's, of any release."""
        plain = PLAIN_CHATML.replace(TURN_END, self.own_turn_end)
        return self.chat_template in (plain, self.own_template(), self.own_template(thinks=True))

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
    def split_name(self) -> str | None:
        """If it is a byte-level BPE that splits text as ours and Qwen's do, or as Llama 3's does."""
        steps = (self.layout["pre_tokenizer"] or {}).get("pretokenizers", [])
        if self.layout["model"]["type"] != "BPE" or [step["type"] for step in steps] != ["Split", "ByteLevel"]:
            return None
        return None if steps[1]["add_prefix_space"] else SPLIT_NAMES.get(steps[0]["pattern"].get("Regex"))

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_document(self, text: str) -> list[int]:
        """As the start of a document, which follows the start token."""
        return [self.start, *self.encode(text)]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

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


class BulkEncoder:
    """The same ids ten times as fast, with gigatoken, for the kinds of tokenizer on which the tests compare the two."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.supported = tokenizer.split_name and tokenizer.layout["normalizer"] in (None, {"type": "NFC"})
        self.encoder: Any = None
        self.encoded = 0

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not self.supported:
            return [np.array(ids, np.uint32) for ids in self.tokenizer.encode_batch(texts)]
        if self.encoder is None or self.encoded > BULK_CACHE_TOKENS:
            import gigatoken

            layout = self.tokenizer.layout
            plain = [token for token in layout["added_tokens"] if not token["special"]]  # control tokens stay text
            self.encoder = gigatoken.Tokenizer.from_json(json.dumps(layout | {"added_tokens": plain}))
            self.encoded = 0
        arrays = [self.encoder.encode(text) for text in texts]
        self.encoded += sum(map(len, arrays))
        return arrays


def load_tokenizer(name: str | Path) -> Tokenizer:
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
        settings["generation"] = read_json(generation)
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


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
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
    for location, stream, text in documents:
        ids = tokenizer.encode(text)
        if tokenizer.decode(ids) != text:
            raise UserError(f"{location} does not come back exactly: this tokenizer changes or drops text.")
        row = totals.setdefault(stream.split("/")[1], np.zeros(4, np.int64))
        row += 1, len(ids), len(text), len(text.encode())
    rows = []
    for lang, row in sorted(totals.items(), key=lambda item: -item[1][1]):
        count, tokens, chars, size = row.tolist()
        rows.append([lang, count, tokens, f"{chars / tokens:.2f}", f"{size / tokens:.2f}"])
    print(table(["language", "documents", "tokens", "chars/token", "bytes/token"], rows))
    print(f"round trip exact on all {sum(row[0] for row in totals.values()):,} documents")


def labelled(inputs: list[Input], settings: TokenizerCommand, unused: set[str]) -> Iterator[tuple[str, str, str]]:
    """Yields (file and line, source/language, text), the text as it is in the file."""
    for file in inputs:
        for raw in read_documents(file, settings, unused=unused):
            if text := raw.document.text:
                yield raw.location, f"{file.source}/{identify_language(raw)}", text


def main() -> None:
    settings = config.parse(TokenizerCommand, __doc__)
    target, rng = Path(settings.tokenizer), random.Random(0)
    if settings.action == "train" and target.exists():
        raise UserError(f"{target} exists, and shards made with it need it. Name a new file.")
    loaded = load_tokenizer(settings.tokenizer) if settings.action == "check" else None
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
        tokenizer = train_bpe(sample, settings.vocab_size)
    write_text(target, tokenizer.backend.to_str())
    print(f"wrote {target}: {tokenizer.size:,} tokens")


if __name__ == "__main__":
    with plain_errors():
        main()
