import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, curve, refused, rewind, run

from support import fp8, model_files


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_products_and_gradients_are_float32s_to_within_the_rounding(size):
    torch.manual_seed(0)
    x, weight, grad = size * torch.randn(2, 16, 48), torch.randn(32, 48), torch.randn(2, 16, 32) / size
    inputs = x.requires_grad_(), weight.requires_grad_()
    ours, exact = ((y, *torch.autograd.grad(y, inputs, grad)) for y in (fp8.fp8_linear(*inputs), F.linear(*inputs)))
    for value, expected in zip(ours, exact, strict=True):
        assert 0.02 < (value - expected).norm() / expected.norm() < 0.07


def test_a_matrix_of_zeros_gives_zeros_and_still_learns():
    weight = torch.zeros(16, 16, requires_grad=True)
    y = fp8.fp8_linear(torch.ones(16, 16), weight)
    y.sum().backward()
    assert torch.equal(y, torch.zeros(16, 16))
    torch.testing.assert_close(weight.grad, torch.full((16, 16), 16.0))


def test_training_follows_float32_and_leaves_an_ordinary_model(data, tmp_path):
    flags = [*TINY, "--data", data, "--ffn", 64, "--total_tokens", 30 * 448, "--milestones", 5]
    run("train", *flags, "--out_dir", tmp_path / "exact")
    run("train", *flags, "--out_dir", tmp_path / "fp8", "--fp8")
    assert curve(tmp_path / "fp8") != curve(tmp_path / "exact")
    for key in ("loss", "val_loss"):
        np.testing.assert_allclose(curve(tmp_path / "fp8", key), curve(tmp_path / "exact", key), rtol=0.01)
    assert (
        model_files.load_model(tmp_path / "fp8")[0].state_dict().keys()
        == model_files.load_model(tmp_path / "exact")[0].state_dict().keys()
    )
    run("export", tmp_path / "fp8", tmp_path / "export")
    rewind(tmp_path / "fp8", 5)
    assert "fp8: True -> False" in refused("train", *flags, "--out_dir", tmp_path / "fp8")
    assert "one is 71" in refused("train", *flags, "--out_dir", tmp_path / "odd", "--fp8", "--ffn", 71)
