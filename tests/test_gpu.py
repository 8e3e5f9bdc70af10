import numpy as np
import pytest
import torch
from helpers import TINY, curve, run, shell
from test_parallel import rewind

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.fixture
def flags(data, tmp_path):
    flags = [*TINY, "--data", data, "--width", 256, "--ffn", 512, "--lr", 1e-3, "--micro_batch", 2, "--prompts", "def"]
    run("train", *flags, "--out_dir", tmp_path / "cpu")
    return [*flags, "--device", "cuda", "--out_dir", tmp_path / "gpu", "--milestones", 5]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05), ("float16", 0.05)])
def test_the_compiled_gpu_path_follows_the_cpu_and_resumes(dtype, tolerance, flags, tmp_path):
    if dtype == "bfloat16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU emulates bfloat16")
    shell("train", *flags, "--dtype", dtype, "--compile", "true")
    rewind(tmp_path / "gpu", 5)
    assert "from step 5" in shell("train", *flags, "--dtype", dtype)
    np.testing.assert_allclose(curve(tmp_path / "gpu"), curve(tmp_path / "cpu"), rtol=tolerance)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_follow_the_cpu(flags, tmp_path):
    shell("train", *flags, "--dtype", "auto", "--compile", "true", ranks=2)
    np.testing.assert_allclose(curve(tmp_path / "gpu"), curve(tmp_path / "cpu"), rtol=0.05)
