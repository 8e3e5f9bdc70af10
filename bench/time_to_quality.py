"""The time that train.py needs to reach a peer's final validation bits per byte. DATA is a prepared folder.

python bench/time_to_quality.py sweep DATA --width 192 --lr 3e-3                  finds each peer's best rate
python bench/time_to_quality.py race DATA --width 192 --peer trainer --lr 3e-3    on other text, three seeds
"""

import argparse
from functools import cache

from trainers import Job, run

from support.markup import table

HEADS = {96: (3, 1), 192: (6, 2), 384: (6, 2)}
STEPS, ROWS, LENGTH = 500, 8, 256
RUNGS = [25, 35, 50, 70, 100, 125, 150, 175, 200, 250, 300, 400, 500]  # onebee's steps, each a run with its own decay


def values(args, seed=0, steps=STEPS):
    heads, kv_heads = HEADS[args.width]
    shape = {"width": args.width, "layers": 4, "heads": heads, "kv_heads": kv_heads, "ffn": args.width * 8 // 3}
    batch = {"seq_len": LENGTH, "micro_batch": ROWS, "batch_tokens": ROWS * LENGTH}
    rest = {"data": args.data, "total_tokens": steps * ROWS * LENGTH, "eval_tokens": 8192, "seed": seed}
    return shape | batch | rest | {"device": "cpu"}


def shown(label, job):
    result = run(job)
    print(
        f"{label}: loss {result.loss:.3f}, {result.bpb:.4f} bits per byte, {result.seconds:.1f} s, "
        f"and {sum(result.steps) - result.seconds:.0f} s to start and compile",
        flush=True,
    )
    return result


def sweep(args, peer):
    """Doubles and halves the rate until the best one has a worse one on either side."""
    bpb = cache(lambda lr: shown(f"{peer} at {lr:g}", Job(peer, values(args), lr=lr)).bpb)
    lr = args.lr
    while better := next((other for other in (lr * 2, lr / 2) if bpb(other) < bpb(lr)), None):
        lr = better
    return [peer, f"{lr:g}", f"{bpb(lr):.4f}"]


def race(args, seed):
    """The plain recipe runs in float32 here: on a CPU without bfloat16, that is three times its speed as taught."""
    ours = cache(lambda steps: shown(f"seed {seed}, onebee, {steps} steps", Job("onebee", values(args, seed, steps))))
    peers = {
        "plain": Job("plain", values(args, seed), tuned=False, allocator="default"),
        args.peer: Job(args.peer, values(args, seed), lr=args.lr),
    }
    for (name, job), first in zip(peers.items(), args.first, strict=True):
        theirs = shown(f"seed {seed}, {name}", job)
        steps = next((steps for steps in RUNGS if steps >= first and ours(steps).bpb <= theirs.bpb), None)
        yield name, theirs, steps, ours(steps or RUNGS[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["sweep", "race"])
    parser.add_argument("data")
    parser.add_argument("--width", type=int, choices=HEADS, default=192)
    parser.add_argument("--peer", choices=["trainer", "litgpt"], default="trainer")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--first", type=int, nargs=2, default=[0, 0], help="fewest steps to try against each")
    args = parser.parse_args()
    if args.mode == "sweep":
        return print(table(["", "best rate", "bits per byte"], [sweep(args, peer) for peer in ("trainer", "litgpt")]))
    rows = []
    for seed in args.seeds:
        for name, theirs, steps, ours in race(args, seed):
            shares = (ours.seconds / theirs.seconds, sum(ours.steps) / sum(theirs.steps))
            reached = [steps, *(f"{share:.2f}" for share in shares)] if steps else ["not reached", "", ""]
            rows.append([f"{name}, seed {seed}", f"{theirs.bpb:.3f}", *reached])
    print(table(["peer", "its bits per byte", "onebee's steps", "share of its time", "with start and compiling"], rows))


if __name__ == "__main__":
    main()
