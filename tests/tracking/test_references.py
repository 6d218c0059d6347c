"""Every reference to an overwritten tensor is counted: a call's own, and no others."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_explained, assert_repaired, needs_restore
from torch import nn

import safetorch

pytestmark = needs_restore
TEMPLATE = """
def shift(values, by=1):
    values = values.clone() if FIXED else values
    hidden = [values] * HIDDEN
    values += by
    return values

def twice(values):
    values = shift(values)
    return shift(values)

def wrapped(*args, **kwargs):
    return shift(*args, **kwargs)

class Shift(nn.Module):
    def forward(self, values, by=1):
        return shift(values, by)

class Plain:
    def __call__(self, values, by=1):
        return shift(values, by)
    method = __call__

def program(fixed):
    global FIXED
    FIXED, weight = fixed, torch.randn(3, 4, requires_grad=True)
    layer, plain, box = Shift(), Plain(), nn.Module()
    y = weight.exp()
    {}
    y.sum().backward()
    return y, weight.grad
"""
CALLS = """
y = shift(y)
y = shift(values=y)
y = shift(y, by=2)
y = shift(y.tanh())
y = twice(y)
y = wrapped(y)
y = wrapped(y, by=2)
y = wrapped(values=y)
y = layer(y)
y = layer(y.tanh())
y = layer(y, by=2)
y = layer(values=y)
y = layer(values=y.tanh(), by=2)
y = layer.forward(y)
y = layer.__call__(y)
y = Shift()(y)
y = nn.Sequential(nn.Tanh(), layer)(y)
y = nn.Sequential(nn.Identity(), nn.Sequential(layer))(y)
y = plain(y)
y = plain(y, by=2)
y = plain.method(y)
step = partial(shift); y = step(y, by=2)
step = partial(layer); y = step(values=y)
step = partial(layer, by=2); y = step(y)
step = partial(shift); y = step(y)
step = partial(shift, by=2); y = step(y)
y = torch.cat([weight.tanh(), layer(y.tanh())])
y = sum(layer(part.tanh()) for part in [weight, weight])
y = torch.stack([layer(part.tanh()) for part in [weight, weight]])
y = y.clone() if fixed else y; y[0][1] += 1
y = y.clone() if fixed else y; y.view(-1)[2:] *= 3
y = y.clone() if fixed else y; torch.Tensor.add_(y, 1)
y = y.clone() if fixed else y; y.add_(weight, alpha=2)
y = y.clone() if fixed else y; torch.clamp_(y, min=1)
box.h = y.clone() if fixed else y; del y; box.h[0] += 1; y = box.h
""".strip().splitlines()
UNREADABLE = """
y = getattr(layer, "__call__")(y)
y = next(iter([plain.method]))(y, by=2)
y = next(iter([layer]))(y)
y = next(map(layer, [y.tanh()]))
hidden = [y] * HIDDEN; y = getattr(y, "mul_")(2)
""".strip().splitlines()
HOLDERS = """
skips = [y]; y = skips.pop() * shift(y)
skips = [y]; del y; y = torch.cat([skips[0], layer(skips.pop())])
box.h = y; del y; y = box.h * layer(vars(box).pop("h"))
y = (lambda t: t)(y) * layer(y)
kept = (y,); y = shift(*(lambda: kept)())
kept = (y,); y = layer(*next(iter([kept])))
step = partial(shift, values=y); del y; y = step()
step = partial(lambda by, values: shift(values, by), values=y); del y; y = step(2)
step = partial(shift, y); del y; y = step(by=2)
step = lambda by, values=y: shift(values, by); del y; y = step(*[2])
kept = [y, y]; y = (lambda t, **rest: shift(t, **{}))(y, other=y)
todo = {0: partial(wrapped, y)}; del y; y = todo.get(0)(*[2][:])
kept = np.empty(1, object); kept[0] = y; y = shift(y)
future = torch.futures.Future(); future.set_result(y); y = shift(y)
capsule = torch.utils.dlpack.to_dlpack(y); y = shift(y)
kept = y.untyped_storage(); y = shift(y)
other = weight * 1; other.grad = y; y = shift(y)
""".strip().splitlines()


def compiled(line, hidden=0):
    names = {
        "torch": torch,
        "nn": nn,
        "F": F,
        "np": np,
        "partial": functools.partial,
        "HIDDEN": hidden,
    }
    exec(TEMPLATE.format(line), names)
    return names["program"]


@pytest.mark.parametrize("line", CALLS)
def test_references_of_the_calls_themselves_are_no_holders(line):
    assert_repaired(compiled(line), "overwritten")


@pytest.mark.parametrize("hidden", [1, 2, 3])
@pytest.mark.parametrize("line", [line for line in CALLS if "fixed" not in line] + UNREADABLE)
def test_no_call_is_counted_so_high_that_it_hides_a_holder(line, hidden):
    with safetorch.patch(), pytest.raises(RuntimeError, match="not repaired"):
        compiled(line, hidden)(False)


@pytest.mark.parametrize("line", HOLDERS)
def test_holder_that_the_collector_does_not_list(line):
    assert_explained(lambda: compiled(line)(False), "overwritten", "not repaired")


def test_holder_in_a_saved_tensor_hook_of_a_graph_out_of_sight():
    def program():
        y, box = torch.randn(3, requires_grad=True).exp(), nn.Module()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            box.loss = y.sin().sum()
        y += 1
        y.sum().backward()

    assert_explained(program, "overwritten", "something unnamed")


def test_holder_that_comes_in_a_later_step():
    program = compiled("kept = np.empty(1, object); kept[0] = y if LATE else 0; y = layer(y)")
    program.__globals__["LATE"] = False
    assert_repaired(program, "overwritten")
    program.__globals__["LATE"] = True
    assert_explained(lambda: program(False), "overwritten", "something unnamed")


def test_other_graph_in_a_variable_is_no_obstacle():
    def program(fixed):
        weight = torch.randn(3, requires_grad=True)
        y = weight + 1
        logged, loss = y.cos().mean(), y.sin().sum()
        (y.clone() if fixed else y).add_(1)
        loss.backward()
        return logged, weight.grad

    assert_repaired(program, "overwritten")
