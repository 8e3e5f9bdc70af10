"""Writes a model as a Hugging Face folder, then reloads it and compares the logits.

python export.py MODEL OUT [--dtype bfloat16|float16|float32]

MODEL is a model, run or checkpoint folder, or a Hub name.
"""

import config
from config.settings import Export

if __name__ == "__main__":
    config.precheck(Export, __doc__)

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

import folders
import model as models
import tokenizer as tokenizing
from architecture import Shape
from errors import UserError, plain_errors
from files import new_folder

PROBE = "语言模型读一段文字，猜下一个词。A model has 1,024 rows.\ndef add(a, b):\n    return a + b\n"


def probe_logits(shape: Shape, weights: Iterable[tuple[str, Tensor]], ids: list[int]) -> Tensor:
    """In float32, whatever the weights are stored in."""
    model = models.Decoder(shape)
    model.load_state_dict(dict(weights), assign=True)
    with torch.no_grad():
        return model(torch.tensor([ids[: shape.max_len]]))


def verify(found: folders.Found, folder: Path, dtype: torch.dtype) -> None:
    ids = tokenizing.load(found.folder).encode_document(PROBE)
    expected = probe_logits(found.shape, ((name, tensor.to(dtype)) for name, tensor in models.read_weights(found)), ids)
    if not expected.isfinite().all():
        raise UserError(
            f"{found.folder} gives logits that are not finite in {dtype}. Try another checkpoint or --dtype."
        )
    written = folders.find(str(folder))
    actual = probe_logits(written.shape, models.read_weights(written), tokenizing.load(folder).encode_document(PROBE))
    if actual.shape != expected.shape or not torch.allclose(actual, expected, atol=1e-4):
        raise UserError("the written model gives other logits than its source, so it was removed. Check the disk.")


def check_target(out: Path, found: folders.Found, overwrite: bool) -> None:
    if not out.exists() or not any(out.iterdir()):
        return
    if not overwrite:
        raise UserError(f"{out} is not empty. Name a new folder, or replace an earlier export with --overwrite.")
    written = (".json", ".safetensors", ".gguf", ".md", ".png")
    foreign = [path for path in out.iterdir() if path.suffix not in written or path.name == "training.json"]
    if foreign or not (out / "config.json").exists() or found.folder.resolve() == out.resolve():
        raise UserError(f"{out} is not just an earlier export, so it is not replaced. Name a new folder.")


def main() -> None:
    settings = config.parse(Export, __doc__)
    found, out = folders.find(settings.model), Path(settings.out)
    check_target(out, found, settings.overwrite)
    with new_folder(out) as folder:
        models.save(folder, found.shape, models.read_weights(found), tokenizing.load(found.folder), settings.dtype)
        verify(found, folder, getattr(torch, settings.dtype))
    print(f"wrote {out} from {found.folder}: {found.shape.parameters:,} parameters in {settings.dtype}, logits checked")


if __name__ == "__main__":
    with plain_errors():
        main()
