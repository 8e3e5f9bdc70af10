import os
import random

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run two at a time
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest  # noqa: E402
from helpers import NAMES, TINY, read_jsonl, run, sample_documents, write_jsonl  # noqa: E402


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    for source, texts in sample_documents().items():
        write_jsonl(folder / f"{source}.jsonl", [{"text": text} for text in texts])
    return folder


@pytest.fixture(scope="session")
def data(raw, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared") / "data"
    run("prepare", "--input", raw, "--data", folder, "--vocab_size", 700, "--workers", 1, "--shard_tokens", 20_000)
    return folder


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run of 40 steps with a checkpoint every 10."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    flags = ["--total_tokens", 40 * 448, "--save_every", 10, "--keep_last", 9, "--rope_theta", 50_000]
    run("train", *TINY, "--data", data, "--out_dir", folder, *flags)
    return folder


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    rng = random.Random(0)
    asked = [" ".join(rng.choices(NAMES, k=rng.randint(2, 8))) for _ in range(60)]
    rows = [{"question": text, "answer": f"The {text.split()[0]}" + " is" * rng.randint(0, 5)} for text in asked]
    return write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.fixture(scope="session")
def pairs(chats):
    rows = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "No."} for row in read_jsonl(chats)]
    return write_jsonl(chats.with_name("pairs.jsonl"), rows)


@pytest.fixture
def tuning_flags(trained, chats, tmp_path):
    options = (
        "--epochs 2 --rank 4 --alpha 8 --lr 3e-3 --log_every 1 --dtype float32 --device cpu --val_share 0.1".split()
    )
    return ["--base", trained, "--data", chats, "--out_dir", tmp_path / "run", *options]
