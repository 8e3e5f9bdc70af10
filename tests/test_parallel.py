import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, command, curve, rewind, run, shell

from support import model_files, parallel


@pytest.fixture
def flags(data, tmp_path):
    return [*TINY, "--data", data, "--out_dir", tmp_path / "run", "--clip", 0.5, "--prompts", "def"]


def assert_as_one_process(flags, tmp_path, tolerance=1e-4):
    run("train", *flags, "--out_dir", tmp_path / "one")
    for keys in (("loss", "grad_norm", "step"), ("val_loss", "val_bpb")):
        np.testing.assert_allclose(curve(tmp_path / "run", *keys), curve(tmp_path / "one", *keys), atol=tolerance)
    weights = (model_files.load_model(tmp_path / name)[0].state_dict() for name in ("run", "one"))
    torch.testing.assert_close(*weights, atol=10 * tolerance, rtol=0)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_three_ranks_give_the_one_process_curve(optimizer, flags, tmp_path):
    flags += ["--optimizer", optimizer, "--micro_batch", 2, "--eval_every", 3]
    shell("train", *flags, ranks=3)
    assert_as_one_process(flags, tmp_path)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_two_ranks_then_one_then_three(optimizer, flags, tmp_path):
    flags += ["--optimizer", optimizer, "--milestones", 3, 6, "--activation_checkpointing"]
    shell("train", *flags, ranks=2)
    assert_as_one_process(flags, tmp_path)
    rewind(tmp_path / "run", 3)
    run("train", *flags, "--micro_batch", 2)
    rewind(tmp_path / "run", 6)
    assert "from step 6" in shell("train", *flags, "--micro_batch", 1, ranks=3)
    assert_as_one_process(flags, tmp_path)


def test_two_nodes_of_two_ranks(flags, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launcher = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    flags += ["--micro_batch", 1]
    nodes = [
        subprocess.Popen(command("train", *flags, ranks=2, launcher=[*launcher, f"--node_rank={n}"])) for n in (0, 1)
    ]
    assert [node.wait(280) for node in nodes] == [0, 0]
    assert_as_one_process(flags, tmp_path)


def test_ranks_agree_on_a_new_name_in_a_store_with_old_keys():
    store, names = torch.distributed.HashStore(), []
    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            names.append(set(pool.map(lambda rank: parallel.attempt_name(store, rank, 3), range(3))))
    assert [len(agreed) for agreed in names] == [1, 1, 1] and len(set().union(*names)) == 3


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
@pytest.mark.parametrize("kind", [signal.SIGKILL, signal.SIGTERM])
def test_one_rank_is_killed_or_told_to_stop(kind, flags, tmp_path):
    flags += ["--total_tokens", 448 * 24, "--save_every", 2, "--micro_batch", 1, "--lr", 1e-3]
    argv = command("train", *flags, ranks=2, launcher=["--standalone", "--max-restarts=1"])
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if line.startswith("step 5/"))
        os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-1]), kind)
        rest = job.communicate(timeout=280)[0]
    assert job.returncode == 0 and ("going on from" if kind == signal.SIGKILL else "stopped after") in rest
    run("train", *flags)
    assert_as_one_process(flags, tmp_path)


COUNTING = """
import collections, json, os, torch, train
from support import optim
calls, update, orthogonalize = collections.Counter(), train.train_step, optim.orthogonalize
optim.orthogonalize = lambda stack: calls.update(matrices=len(stack)) or orthogonalize(stack)

def counted(*arguments):
    calls.clear()
    with torch.profiler.profile() as profile:
        result = update(*arguments)
    calls.update(event.name for event in profile.events() if event.name.startswith("c10d::"))
    return result

train.train_step = counted
train.main()
open(f"calls{os.environ['RANK']}.json", "w").write(json.dumps(calls))
"""


def test_a_step_has_the_fewest_collectives_and_each_rank_does_its_part_of_muon(flags, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    flags += ["--total_tokens", 2 * 448, "--micro_batch", 1]  # four micro-batches a rank
    shell(tmp_path / "counting", *flags, ranks=2, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    units, shapes, matrices = 3, 4, 14  # two blocks, and the embedding with the last norm
    for rank in range(2):
        assert json.loads((tmp_path / f"calls{rank}.json").read_text()) == {
            "c10d::_allgather_base_": units,
            "c10d::_reduce_scatter_base_": units,
            "c10d::alltoall_base_": 2 * shapes,
            "c10d::allreduce_": 1 + 4,  # the loss with the norm, and a vote on stopping before each micro-batch
            "matrices": matrices // 2,
        }
