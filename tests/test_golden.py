"""A new run's loss curve with the default recipe: initial weights, rates, schedule, data order and optimizer."""

import json
import os

import numpy as np
import pytest
from helpers import ROOT, TINY, curve, run

GOLDEN = ROOT / "tests/golden_curves.json"


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_new_run_has_the_recorded_curve(optimizer, tmp_path):
    """After a change that is meant to move it, record it again with RECORD_GOLDEN=1."""
    options = ["--total_tokens", 448 * 20, "--max_epochs", 99, "--anneal_seq_len", 112, "--optimizer", optimizer]
    run("train", *TINY, "--data", ROOT / "tests/format_1/data", "--out_dir", tmp_path, *options)
    values, recorded = curve(tmp_path, "loss", "grad_norm", "lr"), json.loads(GOLDEN.read_text())
    if "RECORD_GOLDEN" in os.environ:
        GOLDEN.write_text(json.dumps(recorded | {optimizer: np.round(values, 7).tolist()}) + "\n")
        pytest.skip("recorded")
    np.testing.assert_allclose(values, recorded[optimizer], rtol=2e-4)
