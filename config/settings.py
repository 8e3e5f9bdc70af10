"""Every setting, with its type, its default and a line of help."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Device = Literal["auto", "cpu", "cuda", "mps"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]


def setting(default: Any, help: str, least: float = 0, most: float = math.inf, required: bool = False) -> Any:
    metadata = {"help": help, "least": least, "most": most, "required": required}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Reading:
    """Reading your files"""

    text_field: list[str] = setting(["text", "content", "code"], "a record's text is the first of these it has")
    encoding: str = setting("utf-8", "encoding of the files, such as gb18030 for GBK")


@dataclass
class Corpus(Reading):
    """Preparing a corpus"""

    input: list[str] = setting([], "[NAME=]file, folder, glob or hf://datasets/ path, the preferred source first")
    exclude: list[str] = setting([], "patterns of input files to leave out, such as '*/tests/*'")
    skip: list[str] = setting([], "stages and rules to switch off, by the names in docs/data.md")
    languages: list[str] = setting(["zh", "en"], "languages to keep; code is always kept")
    min_language_score: float = setting(0.7, "least share of a text that is in those languages", most=1)
    min_bytes: int = setting(60, "shorter documents are dropped")
    max_chars: int = setting(100_000, "longer prose is split into parts", least=1000)
    blocklist: str = setting("", "file with a word or phrase a line; a document that has one is dropped")
    perplexity_model: str = setting("", "model that scores prose for max_perplexity")
    max_perplexity: float = setting(1000.0, "prose above this, under perplexity_model, is dropped", least=1)
    allow_personal: list[str] = setting([], "values or patterns never masked, such as '*@my.org'")
    dedup_threshold: float = setting(0.8, "Jaccard similarity of near duplicates", least=0.3, most=0.95)
    decontaminate: list[str] = setting([], "evaluation files; text that shares 13 words with an item is dropped")
    val_share: float = setting(0.001, "share of each source held out for validation", most=0.5)
    val_min_bytes: int = setting(200_000, "floor on that, up to a twentieth of the source")
    tokenizer: str = setting("", "use this tokenizer.json, model folder or Hub name instead of training one")
    vocab_size: int = setting(65_536, "size of the tokenizer to train, control tokens included", least=300)
    tokenizer_bytes: int = setting(300_000_000, "most text that the tokenizer is trained on", least=1000)
    shard_tokens: int = setting(100_000_000, "tokens in a shard file", least=1000)


@dataclass
class Size:
    """The model (taken from the model itself with --init or --branch)"""

    width: int = setting(2048, "size of the residual stream", least=1)
    layers: int = setting(24, "number of blocks", least=1)
    heads: int = setting(16, "attention heads", least=1)
    kv_heads: int = setting(4, "key and value heads; must divide heads", least=1)
    head_dim: int = setting(0, "size of a head; 0 for width / heads")
    ffn: int = setting(5504, "hidden size of the SwiGLU", least=1)
    rope_theta: float = setting(0.0, "RoPE base; 0 for 10,000, or for the starting model's own")


@dataclass
class Plan:
    """What pretraining reads"""

    total_tokens: int = setting(20_000_000_000, "tokens to train on, a branch's parent included", least=1)
    batch_tokens: int = setting(524_288, "tokens in an optimizer step, over all ranks", least=1)
    seq_len: int = setting(2048, "context length", least=2)
    mix: dict[str, float] = setting({}, "token shares by source or language, as web=3 zh=1; none for by size")
    anneal: float = setting(0.1, "last share of the run, on anneal_mix at anneal_seq_len", most=1)
    anneal_mix: dict[str, float] = setting({}, "token shares while annealing; none for mix")
    anneal_seq_len: int = setting(0, "context length while annealing; 0 for seq_len")
    z_loss: float = setting(1e-4, "weight of the squared log-partition, which keeps logits small")


@dataclass
class Optimization:
    """The optimizer and its schedule"""

    optimizer: Literal["muon", "adamw"] = setting("muon", "Muon on block matrices with AdamW, or AdamW alone")
    lr: float = setting(1e-3, "peak learning rate; Muon's update is scaled to AdamW's size")
    embedding_lr_scale: float = setting(1.0, "the embedding's rate as a multiple of lr")
    schedule: Literal["flat", "cosine"] = setting("flat", "from warm-up to decay; cosine falls to a tenth")
    warmup: float = setting(0.01, "first share of the run, in which the rate rises", most=1)
    decay: float = setting(0.6, "last share of the run, in which the rate falls to zero", most=1)
    weight_decay: float = setting(0.1, "on matrices; never on norms or biases")
    beta1: float = setting(0.9, "AdamW's first moment", most=0.9999)
    beta2: float = setting(0.95, "AdamW's second moment", most=0.9999)
    momentum: float = setting(0.95, "Muon's momentum", most=0.9999)
    clip: float = setting(1.0, "largest global gradient norm; 0 for no clipping")
    seed: int = setting(0, "decides the initial weights, the data order and dropout", most=2**31)
    dtype: Dtype = setting("auto", "precision of the matrix products; master weights stay float32")
    skip_steps: list[int] = setting([], "steps whose batches are not trained on", least=1)


@dataclass
class Operation:
    """Running it (these may change when a run resumes)"""

    out_dir: str = setting("", "the run folder", required=True)
    device: Device = setting("auto", "where to train")
    micro_batch: int = setting(8, "sequences in one forward pass on one rank", least=1)
    activation_checkpointing: bool = setting(False, "recompute each block in backward: less memory, slower")
    compile: bool = setting(True, "use torch.compile")
    deterministic: Literal["auto", "true", "false"] = setting("auto", "repeatable kernels; auto is on for CPU")
    log_every: int = setting(10, "steps between log lines", least=1)
    eval_every: int = setting(500, "steps between validations; 0 for only at the end")
    save_every: int = setting(1000, "steps between checkpoints; 0 for none")
    save_minutes: float = setting(30.0, "minutes between checkpoints; 0 for none")
    keep_last: int = setting(3, "recent checkpoints to keep", least=1)
    milestones: list[int] = setting([], "steps whose checkpoints are kept for good", least=1)
    max_bad_steps: int = setting(5, "this many non-finite steps in a row stop the run", least=1)
    prompts: list[str] = setting([], "sampled at each checkpoint into samples.jsonl")
    tensorboard: bool = setting(False, "also write TensorBoard events")
    accept_changes: bool = setting(False, "resume although the data or settings have changed")
    dry_run: bool = setting(False, "print what the run will take, and stop")


@dataclass
class Pretrain(Size, Plan, Optimization, Operation, Corpus):
    """One config serves prepare.py and train.py"""

    positional: ClassVar = ("config",)
    config: str = setting("", "Python file of assignments to these settings", required=True)
    data: str = setting("", "the prepared folder; for train.py also a glob of .bin shards", required=True)
    workers: int = setting(0, "processes for prepare.py; 0 for all cores")
    preview: bool = setting(False, "prepare.py: only report on a sample of each source")
    init: str = setting("", "start from this model's weights, with a new optimizer and schedule")
    branch: str = setting("", "go on from this checkpoint, with its optimizer and its place in the data")
    max_epochs: float = setting(4.0, "refuse a plan that reads a source more often than this")
    eval_tokens: int = setting(262_144, "most validation tokens from each source and language", least=1)
    gpu: str = setting("", "for --dry_run: the GPU to plan for, such as h100")
    gpus: int = setting(8, "for --dry_run: how many", least=1)
    show_step: int = setting(0, "train.py: print the text of this step's batch, and stop")


@dataclass
class Prepare(Pretrain):
    """The config file"""

    config: str = setting("config/tiny.py", "Python file of assignments to these settings")
    out_dir: str = setting("", "the run folder; only train.py uses it")


@dataclass
class TokenizerCommand(Reading):
    """Training or checking a tokenizer"""

    positional: ClassVar = ("action", "tokenizer")
    action: Literal["train", "check"] = setting("", "train or check", required=True)
    tokenizer: str = setting("", "tokenizer.json to write or check", required=True)
    input: list[str] = setting([], "[NAME=]file, folder or glob; none for the built-in sample")
    vocab_size: int = setting(65_536, "size of the tokenizer, control tokens included", least=300)
    tokenizer_bytes: int = setting(300_000_000, "most text to train or check on", least=1000)
    mix: dict[str, float] = setting({}, "shares of the sample by source or language; none for by size")


@dataclass
class Sampling:
    """Generating text"""

    max_new_tokens: int = setting(128, "most tokens to generate", least=1)
    temperature: float = setting(0.8, "0 for the likeliest token")
    top_k: int = setting(50, "draw from this many tokens; 0 for all")
    top_p: float = setting(0.95, "and of those, from the likeliest that add up to this", most=1)
    repetition_penalty: float = setting(1.0, "above 1, tokens already used become less likely", least=0.01)
    seed: int = setting(0, "the same seed gives the same text")


@dataclass
class Evaluate(Sampling, Reading):
    """Evaluating"""

    positional: ClassVar = ("mode", "models")
    mode: Literal["ppl", "sample", "curves"] = setting("", "what to do", required=True)
    models: list[str] = setting([], "one or more models", required=True)
    data: list[str] = setting([], "ppl: text files or a prepared folder; sample: a file with a prompt a line")
    json: str = setting("", "also write the results to this file")
    limit: int = setting(0, "use only the first so many documents of each source; 0 for all")
    seq_len: int = setting(0, "ppl: the window; 0 for the model's context, up to 2,048")
    prompts: list[str] = setting([], "sample: prompts to use instead of samples/prompts.txt")
    picture: str = setting("", "curves: the file to draw into")
    device: Device = setting("auto", "where to run")
    dtype: Dtype = setting("float32", "precision; auto is faster on a GPU, and shifts scores a little")


@dataclass
class Export:
    """Exporting"""

    positional: ClassVar = ("model", "out")
    model: str = setting("", "the model to export", required=True)
    out: str = setting("", "the folder to write", required=True)
    dtype: Literal["bfloat16", "float16", "float32"] = setting("bfloat16", "precision of the weights")
    overwrite: bool = setting(False, "replace an earlier export in that folder")
