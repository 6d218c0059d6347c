"""Where a small training step's overhead goes: python benchmarks/profile_guards.py

Each line patches only some rows of the table. The last keeps every row and drops every check, so
it is the price of calling through Python wrappers at all.
"""

import statistics

import torch
from measure import seconds
from workloads import WORKLOADS

import safetorch
from safetorch import _install
from safetorch._table import ROWS

AUTOGRAD = [row for row in ROWS if row.path.startswith(("torch.autograd", "torch.optim"))]
WRITES = [row for row in ROWS if row.writes]
PARTS = {
    "all guards": ROWS,
    "layers, losses and functions": [row for row in ROWS if row not in AUTOGRAD + WRITES],
    "in-place calls": WRITES,
    "backward and step": AUTOGRAD,
    "wrappers without checks": [row._replace(check=None, reads="") for row in ROWS],
}


def profile(step, rounds=41):
    count = max(1, round(0.02 / seconds(step, 5, "cpu")))
    ratios, made = {part: [] for part in PARTS}, {part: {} for part in PARTS}
    for _ in range(rounds):
        for part, rows in PARTS.items():
            _install.ROWS, _install._made = rows, made[part]
            with safetorch.patch():
                seconds(step, count, "cpu")
                guarded = seconds(step, count, "cpu")
            seconds(step, count, "cpu")
            ratios[part].append(guarded / seconds(step, count, "cpu"))
    return {part: statistics.median(values) for part, values in ratios.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for work in WORKLOADS:
        if work.name.startswith(("MLP", "GRUCell, 50")):
            print(work.name)
            for part, ratio in profile(work.build(torch, "cpu")).items():
                print(f"  {part:30}{ratio - 1:+.1%}", flush=True)
