import math
import random
from collections import Counter

import numpy as np
import pytest

import train
from config.settings import DataConfig
from support.errors import UserError
from support.mixing import shares
from support.phases import Cursor, cut_at, epochs_by_source
from support.shards import Stream
from support.start import Start


def match_streams(**sizes):
    return {f"{name}/en": Stream([], [size], "<u2", name) for name, size in sizes.items()}


def plan(settings, seed, streams, past=(), step=0):
    return train.plan_phases(
        settings, seed, streams, Start(past=list(past), last_read=past[-1] if past else None, step=step)
    )


def times_read(phases, streams):
    counts = {name: np.zeros(stream.tokens, int) for name, stream in streams.items()}
    for phase in phases:
        for step in range(phase.start + 1, phase.end + 1):
            rows = train.sample_rows(phase, step, streams)
            assert len(rows) == phase.rows
            for name, start in rows:
                counts[name][np.arange(start, start + phase.seq_len) % streams[name].tokens] += 1
    return counts


@pytest.mark.parametrize("seed", range(20))
def test_no_token_is_read_twice_through_annealing_and_branching(seed):
    rng = random.Random(seed)
    streams = match_streams(**{name: rng.randint(20_000, 60_000) for name in "abc"})
    total = sum(stream.tokens for stream in streams.values())
    settings = DataConfig(total_tokens=int(0.8 * total), batch_tokens=256, seq_len=16, anneal=0.3, anneal_seq_len=32)
    phases = plan(settings, seed, streams)
    step = rng.randint(1, phases[0].end)
    branch = plan(DataConfig(int(0.7 * total), 384, 32), seed + 1, streams, cut_at(phases, step), step)
    for planned in (phases, branch):
        assert {counts.max() for counts in times_read(planned, streams).values()} == {1}


@pytest.mark.parametrize("size", [17, 100, 1000, 16 * 32 * 5, 9999])
def test_later_epochs_spread_evenly(size):
    streams = match_streams(a=size)
    phases = plan(DataConfig(total_tokens=3 * size, batch_tokens=16, seq_len=16, anneal=0), 0, streams)
    counts = times_read(phases, streams)["a/en"]
    assert counts.max() <= 4
    assert counts.sum() == 16 * math.ceil(3 * size / 16)
    assert (counts == 0).sum() < (16 if size <= 100 else 1)  # an epoch leaves out a rest shorter than a row


def test_the_mix_is_met_at_every_step_and_switches_for_annealing():
    streams = match_streams(a=10**6, b=10**5, c=10**5)
    settings = DataConfig(16 * 7 * 100, 16 * 7, 16, mix={"a": 1, "b": 2.5, "c": 0.5}, anneal_mix={"c": 1})
    main, anneal = plan(settings, 0, streams)
    assert (main.end, anneal.end) == (90, 100) and list(anneal.weights) == ["c/en"]
    seen = Counter()
    for step in range(1, 91):
        seen.update(name for name, _ in train.sample_rows(main, step, streams))
        assert all(abs(seen[f"{name}/en"] - 7 * step * weight / 4) <= 1 for name, weight in settings.mix.items())
    assert epochs_by_source([main, anneal], streams)["b"] == pytest.approx(90 * 112 * 0.625 / 1e5, rel=0.01)


def test_the_seed_decides_the_order():
    streams = match_streams(a=10**11)
    first, same, other = (train.sample_rows(plan(DataConfig(), seed, streams)[0], 9, streams) for seed in (0, 0, 1))
    assert first == same != other and max(start for _, start in first) > 9 * 10**10


def test_mix_keys_name_sources_or_languages():
    sizes = {"web/en": 30, "web/zh": 10, "wiki/zh": 30, "git/code": 5}
    assert shares({"zh": 1, "git": 1}, sizes) == {"web/zh": 0.125, "wiki/zh": 0.375, "git/code": 0.5}
    assert shares({"w*/zh": 1}, sizes) == {"web/zh": 0.25, "wiki/zh": 0.75}
    with pytest.raises(UserError, match="Did you mean wiki"):
        shares({"wikki": 1}, sizes)


def test_reads_cross_shards_and_wrap(tmp_path):
    for name, part in zip("abc", np.split(np.arange(10, dtype="<u2"), [4, 5]), strict=True):
        part.tofile(tmp_path / name)
    stream = Stream([tmp_path / name for name in "abc"], [4, 1, 5], "<u2", "")
    assert stream.read(3, 9).tolist() == [3, 4, 5, 6, 7, 8, 9, 0, 1]
    rows = train.validation_rows(stream, 4, 100)
    assert [token for row in rows for token in row[1:]] == list(range(1, 10))


def test_a_32k_context_goes_on_in_the_same_epoch():
    cursor = train.advance(Cursor(0, 0, 0, 0, 0, 2048), int(0.8e9 / 2048), 2048, 10**9)
    assert train.advance(cursor, int(0.1e9 / 32_768), 32_768, 10**9).epoch == cursor.epoch
