"""Projects what each GPU sends in one step of a config, by running the step on fake tensors and fake ranks.

python bench/traffic.py [CONFIG] [--gpus 8 64]
"""

import argparse
from collections import Counter

import torch
import torch.distributed as dist
from common import ROOT
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import config
import train
from config.settings import Pretrain
from model import Decoder
from support import model_config, parallel
from support.markup import table
from support.optim import Optimizer

PER_NODE = 8
# What a rank sends in a ring of n, in units of (n - 1) / n of the whole tensor; and which argument that tensor is.
KINDS = {
    "_allgather_base_": ("gather weights", 1, 0),
    "_reduce_scatter_base_": ("reduce gradients", 1, 1),
    "allreduce_": ("reduce gradients across nodes", 2, 0),
    "alltoall_base_": ("trade Muon's matrices", 1, 0),
    "allgather_": ("gather Muon's updates across nodes", 1, 0),
}


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.sent = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            name, passes, place = KINDS[operator.overloadpacket.__name__]
            ranks = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject))).size()
            size = sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(args[place]))
            self.calls[name] += 1
            self.sent[name] += passes * size * (ranks - 1) / ranks
        return operator(*args, **kwargs or {})


def project(settings, gpus):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
    model = Decoder(model_config.new_shape(settings, settings.vocab_size, settings.seq_len), torch.bfloat16)
    train.shard_model(model, parallel.World(torch.device("cpu"), size=gpus, per_node=min(gpus, PER_NODE)))
    with FakeTensorMode(allow_non_fake_inputs=True), Traffic() as traffic:
        optimizer = Optimizer(
            dict(model.to_empty(device="cpu").named_parameters()),
            settings,
            train.default_rates(settings, settings.width),
            model.dtype,
        )
        ids = torch.zeros(1, 8, dtype=torch.long)
        model.loss(model.hidden_states(ids)[0], ids[0], torch.ones(8))[0].backward()
        with FlopCounterMode(display=False) as muon:
            optimizer.step(0.0)
    dist.destroy_process_group()
    share = muon.get_total_flops() / (model.shape.flops_per_token(settings.seq_len) * settings.batch_tokens / gpus)
    print(f"\n{gpus} GPUs, projected for each: Muon adds {share:.1%} to the step's FLOPs")
    print(table(["", "calls", "GB sent"], [[k, n, f"{traffic.sent[k] / 1e9:.2f}"] for k, n in traffic.calls.items()]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", default=str(ROOT / "config/1b.py"))
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64])
    args = parser.parse_args()
    for count in args.gpus:
        project(config.parse(Pretrain, "", [args.config]), count)
