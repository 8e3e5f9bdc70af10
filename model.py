"""The decoder, and loading and saving it.

Parameter names and RoPE layout are those of transformers' Qwen3ForCausalLM, so there is no converter.
Shapes: B rows, T tokens, D width, H heads, K head size, V vocabulary.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import adapters
import folders
from architecture import ACTIVATIONS, Shape
from errors import UserError
from loss import token_losses, weighted_loss
from tokenizer import Tokenizer

HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # some builds lack it, as for Windows
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Packing(NamedTuple):
    """Samples that lie end to end in one row, as the variable-length kernel takes them."""

    offsets: Tensor  # [samples + 1]
    longest: int


class Cache(NamedTuple):
    """The keys and values of earlier tokens, and where those of the new ones go."""

    store: Tensor  # [layers, 2, slots, H, length, K]
    slots: Tensor  # [B, T]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy does not make the host wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in x's dtype. For the few rows of decoding, a CPU is twice as fast with the weight first."""
    if x.is_cpu and not torch.is_grad_enabled() and 1 < x.numel() // x.size(-1) <= 32:
        return (weight.to(x.dtype) @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
    return F.linear(x, weight.to(x.dtype))


class Linear(nn.Linear):
    """Computes in its input's dtype, so master weights stay float32 without autocast."""

    product = staticmethod(product)  # --fp8 replaces it

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x, self.weight)
        return y if self.bias is None else y + self.bias.to(x.dtype)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def rope_frequencies(shape: Shape) -> Tensor:
    frequencies = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2, device="cpu") / shape.head_dim)
    if scaling := shape.rope_scaling:  # Llama 3 slows the long waves, keeps the short, and blends between
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        frequencies = torch.lerp(
            frequencies / scaling["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1)
        )
    return frequencies


def rotate(x: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
    """Turns each pair (i, i + K/2). The sine comes with its first half negated."""
    cos, sin = rope
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, swapped, sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim, bias = shape.head_dim, shape.family == "qwen2"
        self.q_proj = Linear(shape.width, shape.heads * shape.head_dim, bias)
        self.k_proj = Linear(shape.width, shape.kv_heads * shape.head_dim, bias)
        self.v_proj = Linear(shape.width, shape.kv_heads * shape.head_dim, bias)
        self.o_proj = Linear(shape.heads * shape.head_dim, shape.width, False)
        norm = RMSNorm if shape.family == "qwen3" else nn.Identity
        self.q_norm, self.k_norm = norm(shape.head_dim, shape.norm_eps), norm(shape.head_dim, shape.norm_eps)

    def forward(
        self,
        x: Tensor,
        rope: tuple[Tensor, Tensor],
        mask: Tensor | None,
        packing: Packing | list[int] | None,
        cache: tuple[Tensor, Tensor, Tensor] | None,
    ) -> Tensor:
        B, T, _ = x.shape
        q = self.q_proj(x).view(B, T, -1, self.head_dim)
        k = self.k_proj(x).view(B, T, -1, self.head_dim)  # fewer heads than q: grouped-query attention
        v = self.v_proj(x).view(B, T, -1, self.head_dim)
        q, k = rotate(self.q_norm(q), rope), rotate(self.k_norm(k), rope)
        if cache is not None:
            (keys, values), slots, positions = cache
            keys[slots, :, positions] = k
            values[slots, :, positions] = v
        if packing is not None:
            y = attend_packed(q, k, v, packing)
        elif cache is not None:
            # One new token a row. The heads that share a key go in as that many queries, so it is read once.
            grouped = q.view(B, k.size(2), -1, self.head_dim).transpose(1, 2)
            y = attend(grouped, keys.transpose(1, 2), values.transpose(1, 2), mask).transpose(1, 2)
        else:
            y = attend(q, k, v, mask, fixed_shape=torch.is_grad_enabled())
        return self.o_proj(y.reshape(B, T, -1))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, fixed_shape: bool = False) -> Tensor:
    """On [B, T, H, K]. Causal unless there is a mask."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [B, H, T, K]
    group = q.size(1) // k.size(1)
    if group > 1 and q.is_cuda and not (HAS_FLASH and mask is None and q.dtype == torch.bfloat16):
        # The memory-efficient kernel takes no grouped heads, and without it torch keeps whole score matrices.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    # cuDNN is the fastest on an H100, but it plans anew for each shape, which takes far longer than the call.
    with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda and not fixed_shape else nullcontext():
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=group > 1)
    return y.transpose(1, 2)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing | list[int]) -> Tensor:
    """On [1, T, H, K], causal within each sample."""
    if not isinstance(packing, Packing):  # one call each is faster than a block mask over them all
        samples = zip(q.split(packing, 1), k.split(packing, 1), v.split(packing, 1), strict=True)
        return torch.cat([attend(*sample) for sample in samples], 1)
    from torch.nn.attention.varlen import varlen_attn  # slow to import

    offsets, longest = packing
    options: dict[str, Any] = {"window_size": (-1, 0)}  # causal
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}):  # torch 2.11 takes grouped heads without being told
        options["enable_gqa"] = True
    y: Any = varlen_attn(q[0], k[0], v[0], offsets, offsets, longest, longest, **options)
    return y[None]


def has_varlen(shape: Shape, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash attention, which takes a packed row in one call, runs here."""
    if device.type != "cuda" or dtype == torch.float32 or not HAS_FLASH:
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8 and shape.head_dim % 8 == 0 and shape.head_dim <= 256


class GatedMLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[shape.activation]
        self.gate_proj = Linear(shape.width, shape.ffn, False)
        self.up_proj = Linear(shape.width, shape.ffn, False)
        self.down_proj = Linear(shape.ffn, shape.width, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = GatedMLP(shape)

    def forward(self, x: Tensor, *context: object) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Trunk(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        # from_pretrained skips nn.Embedding's own initialisation, which loads the compiler on the meta device
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(shape.vocab, shape.width), freeze=False)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)


class Decoder(nn.Module):
    """Built without memory. Give it weights with `fill`."""

    def __init__(self, shape: Shape, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.shape, self.dtype, self.frequencies = shape, dtype, rope_frequencies(shape)
        self.recompute = False  # activation checkpointing
        with torch.device("meta"):
            self.model = Trunk(shape)
            self.lm_head = None if shape.tied else Linear(shape.width, shape.vocab, False)

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def head(self) -> nn.Module:
        return self.lm_head or self.model.embed_tokens

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        lengths: list[int] | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """[B, T] to [B, T, D]. Attention is causal, within each of `lengths`, or as `mask` allows."""
        device = tokens.device
        packing: Packing | list[int] | None = lengths
        if lengths:
            positions = to_device(torch.cat([torch.arange(length) for length in lengths])[None], device)
            if has_varlen(self.shape, device, self.dtype):
                offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
                packing = Packing(to_device(offsets, device), max(lengths))
        elif positions is None:
            positions = torch.arange(tokens.size(1), device=device)[None]
        self.frequencies = self.frequencies.to(device)
        angles = positions[:, :, None, None] * self.frequencies
        rope = torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)
        x = self.model.embed_tokens(tokens).to(self.dtype)
        for index, block in enumerate(self.model.layers):
            context = rope, mask, packing, (cache.store[index], cache.slots, positions) if cache else None
            recompute = self.recompute and torch.is_grad_enabled()
            x = checkpoint(block, x, *context, use_reentrant=False) if recompute else block(x, *context)
        return self.model.norm(x)

    def forward(
        self, tokens: Tensor, then: Callable[[Tensor, nn.Module], object] | None = None, **layout: object
    ) -> object:
        """Logits [B, T, V], or `then(hidden, head)`: under FSDP the head is whole only inside this call."""
        return (then or logits_of)(self.hidden(tokens, **layout), self.head)  # type: ignore[arg-type]

    def loss(self, tokens: Tensor, targets: Tensor, weights: Tensor, z_loss: float = 0.0) -> tuple[Tensor, Tensor]:
        """The weighted sum to minimise, and each token's plain loss [B * T]."""
        flat = targets.flatten(), weights.flatten()
        return self(tokens, lambda hidden, head: weighted_loss(hidden.flatten(0, 1), head, *flat, z_loss))

    @torch.no_grad()
    def losses(self, tokens: Tensor, targets: Tensor, at: Tensor | None = None, **layout: object) -> Tensor:
        """The loss of each target, predicted from every position or from the flat positions `at`."""

        def then(hidden: Tensor, head: nn.Module) -> Tensor:
            return token_losses(hidden.flatten(0, 1)[slice(None) if at is None else at], head, targets.flatten())

        return self(tokens, then, **layout)


def logits_of(hidden: Tensor, head: nn.Module) -> Tensor:
    return product(hidden, head.weight).float()  # type: ignore[arg-type]


def seeded(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


def initial_weights(shape: Shape, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Each tensor has its own seed, so the model is the same however it is sharded."""
    for name, parameter in Decoder(shape).named_parameters():
        weight = torch.empty(parameter.shape)
        if name == "model.norm.weight":
            # Undoes the embedding's scale in the tied head. With gains of one sign, that head would favour
            # the token just read, and score "a b" as it scores "b a".
            weight.fill_(1).div_(shape.embedding_scale)
            weight[::2] *= -1
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()  # each block starts as the identity, at any depth
        elif name.endswith("embed_tokens.weight"):
            weight.normal_(0, 0.02 * shape.embedding_scale, generator=seeded(seed, name))
        elif weight.ndim == 2:
            weight.normal_(0, 0.5 / math.sqrt(shape.width), generator=seeded(seed, name))
        else:
            weight.fill_(1)
        yield name, weight


def checked(shape: Shape, weights: Iterable[tuple[str, Tensor]], origin: object) -> Iterator[tuple[str, Tensor]]:
    """Passes on exactly the tensors that the shape calls for."""
    wanted = {name: parameter.shape for name, parameter in Decoder(shape).named_parameters()}
    tied: list[Tensor] = []
    for name, tensor in weights:
        if shape.tied and name in ("model.embed_tokens.weight", "lm_head.weight"):
            tied.append(tensor)
            if not torch.equal(tied[0], tensor):
                raise UserError(f"{origin} stores a head of its own. Set tie_word_embeddings to false in config.json.")
        if name.endswith("rotary_emb.inv_freq") or (shape.tied and name == "lm_head.weight"):
            continue  # both follow from the rest
        if wanted.pop(name, None) != tensor.shape:
            raise UserError(f"{origin}: {name} {list(tensor.shape)} does not fit config.json. Fetch it again.")
        yield name, tensor
    if wanted:
        raise UserError(f"{origin} lacks {next(iter(wanted))}. Fetch it again.")


def read_weights(found: folders.Found, as_trained: bool = True) -> Iterator[tuple[str, Tensor]]:
    """An adapter comes merged into its base: `as_trained`, with the 4-bit rounding that its training saw."""
    if not (found.adapter and found.base):
        return checked(found.shape, folders.stored(found), found.folder)
    rounding = found.method if as_trained else ""
    base = read_weights(found.base)
    if found.base.shape.tied and not found.shape.tied:
        base = adapters.untied(base)
    return adapters.merged(base, found.adapter, folders.read_adapter(found), rounding)


def load(
    name: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, adapter_base: str = ""
) -> tuple[Decoder, Tokenizer]:
    """From a model, run, checkpoint or adapter folder, or a Hub name."""
    found = folders.find(str(name), adapter_base)
    model = Decoder(found.shape, dtype)
    model.load_state_dict({key: value.to(device, dtype) for key, value in read_weights(found)}, assign=True)
    return model.eval().requires_grad_(False), found.tokenizer()


def save(folder: Path, shape: Shape, weights: Iterable[tuple[str, Tensor]], tokenizer: Tokenizer, dtype: str) -> None:
    folders.write_description(folder, shape, tokenizer, dtype)
    folders.write_weights(folder, ((name, tensor.to(getattr(torch, dtype))) for name, tensor in weights))
