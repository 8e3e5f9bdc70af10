import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run two at a time
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest  # noqa: E402
from helpers import TINY, run, sample_documents, write_jsonl  # noqa: E402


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
