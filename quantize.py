"""Four-bit weights: NF4 for QLoRA's frozen base, and llama.cpp's Q4_0 grid for 4-bit-aware tuning."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver

NF4_BLOCK, SCALE_BLOCK, Q4_BLOCK = 64, 256, 32


@cache
def nf4_levels() -> Tensor:
    """Quantiles of a normal distribution, seven below zero and eight above, as the QLoRA paper defines them."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, count).double()) for count in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float()


@cache
def scale_levels() -> Tensor:
    """bitsandbytes' 8-bit code: seven decades, each with twice the levels of the one below."""
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    positive = torch.cat([10.0 ** (decade - 6) * (e[:-1] + e[1:]) / 2 for decade, e in enumerate(edges)])
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])


def to_levels(values: Tensor, block: int, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The index of the nearest level for each value of each block, and each block's largest magnitude."""
    blocks = F.pad(values.flatten().float(), (0, -values.numel() % block)).view(-1, block)
    scales = blocks.abs().amax(1)
    edges = ((levels[:-1] + levels[1:]) / 2).to(values.device)
    return torch.bucketize(blocks / scales.clamp(min=1e-30)[:, None], edges, out_int32=True).to(torch.uint8), scales


class NF4(nn.Module):
    """A matrix at 4.13 bits a weight: 4-bit levels in blocks of 64, whose scales are quantised to 8 bits in turn."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        codes, scales = to_levels(weight, NF4_BLOCK, nf4_levels())
        self.shape, self.packed, self.offset = weight.shape, codes[:, ::2] << 4 | codes[:, 1::2], scales.mean()
        self.scale_codes, self.scale_scales = to_levels(scales - self.offset, SCALE_BLOCK, scale_levels())

    def forward(self, dtype: torch.dtype) -> Tensor:
        pairs, levels = lookup_tables(self.packed.device, dtype)
        scales = (levels[self.scale_codes.int()] * self.scale_scales[:, None]).flatten()[
            : len(self.packed)
        ] + self.offset
        blocks = pairs.index_select(0, self.packed.flatten().int()).view(dtype).view(-1, NF4_BLOCK)
        return blocks.mul_(scales[:, None].to(dtype)).flatten()[: self.shape.numel()].view(self.shape)


@cache
def lookup_tables(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A byte's two levels as one wide integer, so that a single lookup unpacks both."""
    pairs = torch.cartesian_prod(nf4_levels(), nf4_levels()).to(dtype)
    return pairs.view(torch.int64 if dtype == torch.float32 else torch.int32)[:, 0].to(device), scale_levels().to(
        device
    )


def fits_q4_0(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.size(1) % Q4_BLOCK == 0


def q4_0_scales(blocks: Tensor) -> Tensor:
    """Signed, so that each block's largest magnitude lands on level -8; stored as float16."""
    low, high = blocks.detach().aminmax(dim=1)
    return (torch.where(high > -low, high, low) / -8).half().float()


@cache
def fake_quantizer() -> FakeQuantize:
    grid = {"quant_min": -8, "quant_max": 7, "dtype": torch.qint8, "qscheme": torch.per_channel_symmetric}
    quantizer = FakeQuantize(PerChannelMinMaxObserver, **grid)  # type: ignore[arg-type]
    quantizer.disable_observer()  # the scales are Q4_0's, not an observer's
    return quantizer


def round_q4_0(weight: Tensor) -> Tensor:
    """The float32 values that a Q4_0 file would hold. Gradients pass straight through the rounding."""
    if not fits_q4_0(weight):
        return weight.float()
    blocks = weight.float().reshape(-1, Q4_BLOCK)
    scales, quantizer = q4_0_scales(blocks), fake_quantizer()
    signs = torch.where(scales < 0, -1.0, 1.0)[:, None]  # FakeQuantize takes only positive scales
    quantizer.scale = torch.where(scales == 0, 1.0, scales.abs())
    quantizer.zero_point = torch.zeros_like(scales, dtype=torch.int32)
    return (quantizer(blocks * signs) * signs).view_as(weight)


def pack_q4_0(weight: Tensor) -> Tensor:
    """[rows, bytes] in llama.cpp's layout: per block a scale, then levels 0-15 in low nibbles and 16-31 in high."""
    scales = q4_0_scales(weight.float().reshape(-1, Q4_BLOCK))[:, None]
    levels = ((round_q4_0(weight).view(-1, Q4_BLOCK) / scales).nan_to_num().round() + 8).to(torch.uint8)
    return torch.cat([scales.half().view(torch.uint8), levels[:, :16] | levels[:, 16:] << 4], 1).view(len(weight), -1)
