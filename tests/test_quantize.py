import bitsandbytes.functional as bnb
import gguf
import pytest
import torch

import quantize


@pytest.mark.parametrize("shape", [(576, 576), (192, 576), (7, 50)])
def test_nf4_matches_bitsandbytes(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.05
    weight[1] = 0
    packed, state = bnb.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    ours = quantize.NF4(weight)
    torch.testing.assert_close(quantize.scale_levels(), bnb.create_dynamic_map())
    assert (ours.packed.flatten()[: packed.numel()] == packed.flatten()).float().mean() > 0.9999
    theirs = bnb.dequantize_4bit(packed, state).view(shape)
    assert (ours(torch.float32) - theirs).norm() < 1e-3 * theirs.norm()
    torch.testing.assert_close(ours(torch.bfloat16).float(), ours(torch.float32), rtol=0.02, atol=0)
    stored = sum(value.nbytes for value in vars(ours).values() if isinstance(value, torch.Tensor))
    assert 8 * stored / weight.numel() < 4.3 or weight.numel() < 1000


def test_q4_0_is_llama_cpps_grid_and_passes_gradients():
    weight = (torch.randn(64, 576, generator=torch.Generator().manual_seed(0)) * 0.05).index_fill(0, torch.tensor(3), 0)
    kind, rounded = gguf.GGMLQuantizationType.Q4_0, quantize.round_q4_0(weight.requires_grad_())
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind))
    assert (rounded == theirs).float().mean() > 0.998
    assert torch.equal(torch.from_numpy(gguf.dequantize(quantize.pack_q4_0(weight.detach()).numpy(), kind)), rounded)
    rounded.sum().backward()
    assert set(weight.grad.unique().tolist()) == {0, 1} and weight.grad.mean() > 0.98
