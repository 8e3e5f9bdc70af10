import bitsandbytes.functional as bnb
import gguf
import pytest
import torch

from support import quantize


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


def test_nf4_takes_4_13_bits_a_weight():
    tensors = [value for value in vars(quantize.NF4(torch.randn(2048, 2048))).values() if torch.is_tensor(value)]
    assert 8 * sum(tensor.nbytes for tensor in tensors) / 2048**2 == pytest.approx(4.13, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_compilers_form_of_nf4_gives_the_same_values(dtype):
    matrix = quantize.NF4(torch.randn(7, 50, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(torch.compile(matrix, backend="eager", fullgraph=True)(dtype), matrix(dtype))


def test_q4_0_is_llama_cpps_grid_and_passes_gradients():
    weight = (torch.randn(64, 576, generator=torch.Generator().manual_seed(0)) * 0.05).index_fill(0, torch.tensor(3), 0)
    kind, rounded = gguf.GGMLQuantizationType.Q4_0, quantize.round_q4_0(weight.requires_grad_())
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind))
    assert (rounded == theirs).float().mean() > 0.998
    assert torch.equal(torch.from_numpy(gguf.dequantize(quantize.pack_q4_0(weight.detach()).numpy(), kind)), rounded)
    rounded.sum().backward()
    assert set(weight.grad.unique().tolist()) == {0, 1} and weight.grad.mean() > 0.98
