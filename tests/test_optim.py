import pytest
import torch

from config.settings import OptimConfig
from support.optim import Optimizer, Rates, orthogonalize
from train import lr_multiplier

SHAPES = {"model.embed_tokens.weight": (50, 16), "model.norm.weight": (16,)}
SHAPES |= {"model.layers.0.tall": (40, 16), "model.layers.1.tall": (40, 16), "model.layers.0.wide": (16, 40)}


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_updates_match_torchs_optimizers(kind):
    torch.manual_seed(0)
    start = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    ours, theirs = ({name: torch.nn.Parameter(value.clone()) for name, value in start.items()} for _ in range(2))
    settings = OptimConfig(optimizer=kind)
    rates = Rates(lr=0.01, embedding_scale=2, beta1=0.9, beta2=0.95, momentum=0.95, decay=0)
    optimizer = Optimizer(ours, settings, rates, torch.bfloat16)  # torch's Muon always works in bfloat16
    embedding, norm, *matrices = theirs.values()
    groups = [{"params": [embedding], "lr": 0.02, "weight_decay": 0.05}, {"params": [norm], "weight_decay": 0}]
    references = [
        torch.optim.AdamW(groups, 0.01, (0.9, 0.95)),
        torch.optim.Muon(matrices, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
        if kind == "muon"
        else torch.optim.AdamW(matrices, 0.01, (0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(5):
        for name in SHAPES:
            ours[name].grad = torch.randn(SHAPES[name])
            theirs[name].grad = ours[name].grad.clone()
        optimizer.step(0.01)
        for reference in references:
            reference.step()
    for name, before in start.items():
        error = (ours[name] - theirs[name]).norm() / (theirs[name] - before).norm()
        assert error < (0.02 if kind == "muon" and "layers" in name else 1e-4)


def test_orthogonalising_evens_out_the_singular_values():
    values = torch.linalg.svdvals(orthogonalize(torch.randn(3, 64, 16) * torch.linspace(0.1, 1, 16)))
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize(("schedule", "before_decay"), [("flat", 1.0), ("cosine", 0.1)])
def test_the_schedule_rises_holds_and_falls_but_wastes_no_step(schedule, before_decay):
    settings = OptimConfig(schedule=schedule, warmup=0.1)
    rates = [lr_multiplier(step, 100, settings, decay=0.2) for step in range(1, 101)]
    assert (rates[0], rates[9], rates[79], rates[99]) == pytest.approx((0.1, 1, before_decay, before_decay / 21))
    assert rates[9:] == sorted(rates[9:], reverse=True) and lr_multiplier(1, 1, OptimConfig(), decay=0.6) > 0
