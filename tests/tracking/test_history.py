"""torch's optimizers get the unguarded in-place methods and watched fused kernels, unnoticed."""

import functools
import gc

import pytest
import torch
from support import found, seeded, text_of
from torch import nn
from torch.overrides import TorchFunctionMode

import safetorch
from safetorch._compat.autograd import SEES_SAVED_TENSORS
from safetorch._compat.memory import KEEPS_OBJECTS


def train(kind, weight, step=lambda optimizer: optimizer.step):
    weight = nn.Parameter(weight(torch.randn(3, 4)))
    optimizer = kind([weight], lr=0.1, foreach=False)
    for _ in range(3):
        weight.grad = weight.detach() * 0.5
        step(optimizer)()
    return weight


def assert_same_under_patch(*args):
    expected = seeded(*args)
    with safetorch.patch():
        assert seeded(*args) == expected
    assert not found()


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
@pytest.mark.parametrize("weight", [torch.clone, torch.t])
def test_steps_are_unchanged(kind, weight):
    assert_same_under_patch(train, getattr(torch.optim, kind), weight)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_layout_that_cannot_say_if_it_is_contiguous():
    assert_same_under_patch(train, torch.optim.SGD, torch.Tensor.to_sparse_csr)


@pytest.mark.parametrize("fused", [False, True])
def test_compiled_step(fused):
    def compiled(optimizer):
        torch.compiler.reset()
        return torch.compile(optimizer.step, backend="eager")

    assert_same_under_patch(
        train, functools.partial(torch.optim.Adam, fused=fused), torch.clone, compiled
    )


def test_a_mode_sees_the_same_calls():
    class Calls(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def names():
        cell, mode = nn.GRUCell(2, 2), Calls()
        mode.names = []
        with mode:
            train(torch.optim.Adam, torch.clone)
            cell(input=torch.ones(2))
        return mode.names

    assert_same_under_patch(names)


def with_a_hooked_view(weight, optimizer):
    turned = weight.t()
    turned.register_hook(lambda gradient: gradient * torch.eye(2))
    for _ in range(3):
        (torch.ones(2) @ turned).sum().backward()
        optimizer.step()


def with_kept_rows(weight, optimizer):
    first, second = weight
    logged = weight.norm(), weight.detach()
    for _ in range(3):
        (first * second).sum().backward()
        optimizer.step()
    return logged


def skipped_by_a_scaler(weight, optimizer):
    scaler, later = torch.amp.GradScaler("cpu"), weight.square().sum()
    scaler.scale((weight * 1e35).sum()).backward()
    scaler.step(optimizer)
    weight.grad = None
    later.backward()


def skipped_by_a_subclass(weight, optimizer):
    class Waits(torch.optim.Adam):
        def step(self):
            return None

    later = weight.square().sum()
    weight.sum().backward()
    Waits([weight], fused=True).step()
    later.backward()


def with_rows_of_a_tied_twin(weight, optimizer):
    top, _ = nn.Parameter(weight.detach()).unbind()
    weight.grad = torch.ones(2, 2)
    optimizer.step()
    top.sum().backward()


def with_a_view_from_when_it_was_frozen(weight, optimizer):
    row = weight.requires_grad_(False)[0]
    weight.grad = torch.ones(2, 2)
    optimizer.step()
    (row * weight.requires_grad_()).sum().backward()


@pytest.mark.skipif(not KEEPS_OBJECTS, reason="this torch cannot tell who holds a view")
@pytest.mark.parametrize(
    "use",
    [
        with_a_hooked_view,
        with_kept_rows,
        with_rows_of_a_tied_twin,
        with_a_view_from_when_it_was_frozen,
        skipped_by_a_scaler,
        skipped_by_a_subclass,
    ],
)
def test_fused_step_that_spoils_no_graph_is_unnoticed(use):
    def program():
        weight = nn.Parameter(torch.randn(2, 2))
        use(weight, torch.optim.Adam([weight], fused=True))
        return weight, weight.grad

    assert_same_under_patch(program)


SAVES = {
    "a new view": lambda weight, row, x: x @ weight.t(),
    "the kept view": lambda weight, row, x: x * row,
    "the weight": lambda weight, row, x: x * weight,
    "an alias": lambda weight, row, x: x * weight.detach(),
    "a write to a view": lambda weight, row, x: (x + 1)[:].mul_(weight),
}


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("saved", SAVES.values(), ids=SAVES)
def test_fused_step_stops_an_older_graph_beside_a_kept_view(patched, saved, is_hooked):
    weight = nn.Parameter(torch.randn(2, 2))
    row, optimizer = weight[0], torch.optim.Adam([weight], fused=True)
    if is_hooked:
        row.register_hook(torch.neg)
    weight.sum().backward()
    optimizer.step()
    later = saved(weight, row, torch.ones(2, 2, requires_grad=True)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
        (later + weight.square().sum()).backward()
    assert "[stepped-parameter]" in text_of(caught.value) or not SEES_SAVED_TENSORS


@pytest.mark.skipif(not KEEPS_OBJECTS, reason="this torch cannot tell who holds a view")
def test_fused_step_leaves_views_alone_that_an_unused_graph_holds():
    def program():
        weight, x = nn.Parameter(torch.randn(2, 2)), torch.ones(2, requires_grad=True)
        (top, low), optimizer = weight.unbind(), torch.optim.SGD([weight], fused=True)
        logged, older = [], x.exp()
        for _ in range(3):
            logged.append(top * low)
            (top * low * older).sum().backward(retain_graph=True)
            optimizer.step()
        return weight, x.grad

    assert_same_under_patch(program)


@pytest.mark.skipif(not KEEPS_OBJECTS, reason="this torch cannot tell who holds a view")
def test_fused_step_of_a_weight_that_is_a_view_itself():
    def program():
        weight = torch.randn(6).view(2, 3).requires_grad_()
        turned, optimizer = weight.t(), torch.optim.SGD([weight], fused=True)
        for _ in range(3):
            turned.square().sum().backward()
            optimizer.step()
        return weight

    assert_same_under_patch(program)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_fused_step_stops_a_graph_of_a_frozen_weight_or_one_with_new_data(patched, is_frozen):
    weight = nn.Parameter(torch.ones(2, 2), requires_grad=not is_frozen)
    row, optimizer = weight[0], torch.optim.SGD([weight], fused=True)
    loss = (torch.ones(2, requires_grad=True) * weight).sum()
    weight.grad = torch.ones(2, 2)
    optimizer.step()
    if not is_frozen:
        weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert row.shape == (2,)


def test_fused_step_inside_a_function_that_then_saves_the_weight():
    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, goal):
            z = torch.zeros(1, 3).view(3).requires_grad_()
            z.grad = -goal
            torch.optim.SGD([z], lr=1, fused=True).step()
            ctx.save_for_backward(z)
            return z**2

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    def program():
        goal = torch.randn(3, requires_grad=True)
        return torch.autograd.grad(Solve.apply(goal).sum(), goal)

    assert_same_under_patch(program)


@pytest.mark.skipif(not KEEPS_OBJECTS, reason="this torch cannot tell who holds a view")
@pytest.mark.parametrize("holder", [torch.Tensor.detach, lambda w: nn.functional.linear(w + 1, w)])
def test_fused_step_finds_an_old_view_that_has_taken_another_holders_place(holder):
    def program():
        weight = nn.Parameter(torch.randn(3, 3))
        weight.grad, optimizer = torch.ones(3, 3), torch.optim.SGD([weight], fused=True)
        held = holder(weight)
        optimizer.step()
        held = weight.t()
        gc.collect()
        earlier = (held * 3).sum()
        optimizer.step()
        return torch.autograd.grad(earlier + held.sum(), held)

    assert_same_under_patch(program)
