"""Short programs around the edges of each repair."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from support import found, run_as_script, seeded, text_of

import safetorch
from safetorch._compat.memory import KEEPS_OBJECTS

IMPORTS = """
import contextlib, copy, functools, gc, threading, numpy as np, torch.utils.checkpoint
from torch import nn
import torch.nn.functional as F
"""
_, *PARTS = re.split(
    r"(?m)^### (\S+)\n", Path(__file__).with_name("never_wrong.txt").read_text("utf-8")
)
PROGRAMS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


def gradients(value):
    if isinstance(value, torch.nn.Module):
        return [weight.grad for weight in value.parameters()]
    return list(map(gradients, value)) if type(value) in (list, tuple) else value


def run(source, side):
    """A program gives its result from main(), or in R."""
    names = run_as_script(IMPORTS + re.sub("«(.*?)¦(.*?)»", side, source, flags=re.S))
    return gradients(names["main"]() if "main" in names else names["R"])


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_equals_its_fix_or_raises(source):
    if "fused=True" in source and "chunk" in source and not KEEPS_OBJECTS:
        pytest.skip("this torch cannot tell who holds a view")
    try:
        expected = seeded(run, source, r"\2")
    except (TypeError, RuntimeError, AttributeError):
        assert not torch.__version__.startswith("2.13")
        pytest.skip("plain torch of this release cannot run it")
    as_written = expected
    if not torch.__version__.startswith("2.13"):  # another release may have no quarrel with it
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
            as_written = seeded(run, source, r"\1")
    with safetorch.patch():
        assert seeded(run, source, r"\2") == expected and not found()
        try:
            assert seeded(run, source, r"\1") == as_written
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            assert "safetorch [" in text_of(error)
