"""The time of a note, and of watching for --diff: python benchmarks/other_costs.py"""

import gc
import statistics
import time

import torch
from measure import seconds
from torch import nn
from workloads import WORKLOADS

import safetorch
from safetorch._cli.diff.sites import Observer


def faults():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(200)), nn.Linear(32, 1))
    wide, bias = torch.ones(2000, 1000), torch.ones(2000)
    table, ids = nn.Embedding(10, 4), torch.arange(10**6)
    saved = {f"module.{key}": value for key, value in model.state_dict().items()}
    loss = model[:-1](torch.ones(64)).sum()
    loss.backward()
    return {
        "broadcasting": lambda: wide + bias,
        "layer 201": lambda: model(torch.ones(64)),
        "a million ids": lambda: table(ids),
        "402 keys": lambda: model.load_state_dict(saved),
        "second backward": lambda: loss.backward(),
    }


def note_seconds(fault):
    try:
        fault()
    except (RuntimeError, IndexError):
        gc.collect()  # or a full collection may fall into one note
        start = time.perf_counter()
        assert safetorch.explain()
        return time.perf_counter() - start


def python_loop():
    total = 0
    for number in range(100_000):
        total += number


def watched_ratio(step):
    observer, ratios = Observer(), []
    with safetorch.patch():
        count = max(1, round(0.02 / seconds(step, 2, "cpu")))
        for _ in range(11):
            unwatched = seconds(step, count, "cpu")
            observer.start()
            ratios.append(seconds(step, count, "cpu") / unwatched)
            observer.stop()
    return statistics.median(ratios)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, fault in faults().items():
        first, *later = (1000 * note_seconds(fault) for _ in range(12))
        print(f"note, {name}: {first:.1f} ms, then {statistics.median(later):.1f} ms")
    for work in (
        work for work in WORKLOADS if work.kind == "training" and "1,000" not in work.name
    ):
        print(f"--diff, {work.name}: {watched_ratio(work.build(torch, 'cpu')):.2f}x", flush=True)
    print(f"--diff, a Python loop: {watched_ratio(python_loop):.2f}x")
