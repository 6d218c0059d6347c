"""The fix for one overwritten tensor changes every run of its line, so all of them are judged."""

import contextlib

import pytest
import torch
from support import assert_explained, assert_repaired, found, needs_restore, text_of
from torch import nn

import safetorch

pytestmark = needs_restore
MODES = pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
)


def shifted(x):
    x += 1
    return x


def train(w, change=shifted):
    change(w.exp()).sum().backward()
    return w.grad


@MODES
def test_an_earlier_run_that_its_caller_relies_on(mode):
    def program():
        w = torch.randn(3, requires_grad=True)
        with mode():
            data = torch.ones(3)
            shifted(data)
            data.sum()
        train(w)

    assert_explained(program, "overwritten", "`data` at", "in another run of this line")


def test_the_same_counts_under_another_caller_are_judged_anew():
    def forgets():
        data = torch.ones(3)
        return shifted(data)

    def reads():
        data = torch.ones(3)
        return shifted(data) + data

    def program():
        forgets(), forgets(), reads()
        train(torch.randn(3, requires_grad=True))

    assert_explained(program, "overwritten", "in another run of this line")


@pytest.mark.parametrize("is_looped", [False, True])
def test_a_list_that_takes_the_place_of_a_callers_variable(is_looped):
    kept = []

    def keep(x):
        kept.append(x * 1)
        return kept[-1]

    def after_a_branch(x, keeps=False):
        if keeps:
            x = keep(x)
        x += 1
        return x

    def in_a_loop(x, keeps=False):
        for _ in range(1 + keeps):
            x += 1
            x = keep(x) if keeps else x
        return x

    def call(keeps):
        data = torch.ones(3)
        change(data, keeps)

    def program():
        for keeps in (False, True):
            call(keeps)
        train(torch.randn(3, requires_grad=True), change)

    change = in_a_loop if is_looped else after_a_branch
    assert_explained(program, "overwritten", "in another run of this line")


@pytest.mark.parametrize("change", [shifted, nn.ReLU(inplace=True)])
def test_a_default_device_is_named_as_the_obstacle(change):
    def program():
        with torch.device("cpu"):
            train(torch.randn(3, requires_grad=True), change)

    assert_explained(program, "overwritten", "such as set_default_device's")


@pytest.mark.parametrize("is_chained", [False, True])
def test_a_long_evaluation_through_a_layer_keeps_the_repair(is_chained):
    def program(fixed):
        act = nn.ReLU(inplace=not fixed)
        model = nn.Sequential(nn.Sigmoid(), act) if is_chained else lambda x: act(x.sigmoid())

        def predict(x):
            out = model(x)
            return out

        with torch.no_grad():
            for _ in range(300):
                predict(torch.ones(3))
        return train(torch.randn(3, requires_grad=True), predict)

    assert_repaired(program, "overwritten")


def test_another_call_of_the_same_layer():
    def program():
        act, x = nn.ReLU(inplace=True), torch.randn(3, requires_grad=True) * 1
        y = act(x) + x
        act(y.exp()).sum().backward()

    assert_explained(program, "overwritten", "`x` at", "inplace=False")


def test_another_layer_of_the_same_kind_is_no_obstacle():
    def program(fixed):
        w = torch.randn(3, requires_grad=True)
        x, first, second = w * 1, nn.ReLU(inplace=True), nn.ReLU(inplace=not fixed)
        y = first(x) + x
        second(y.exp()).sum().backward()
        return w.grad

    assert_repaired(program, "overwritten")


@MODES
def test_a_later_run_that_its_caller_relies_on_raises_before_it_writes(mode):
    with safetorch.patch(), pytest.raises(safetorch.SafeTorchError, match="`data` at"):
        train(torch.randn(3, requires_grad=True))
        with mode():
            data = torch.ones(3)
            shifted(data)
    assert data.tolist() == [1, 1, 1]


def test_a_line_whose_old_values_were_never_needed_is_left_alone():
    with safetorch.patch():
        w = torch.randn(3, requires_grad=True)
        y = w * 1
        unused, y = y.sin(), shifted(y)
        y.sum().backward()
        data = torch.ones(3)
        shifted(data)
        assert data.tolist() == [2, 2, 2] and unused.requires_grad and not found()


@MODES
def test_evaluation_between_steps_keeps_the_repairs(mode):
    def program(fixed):
        block = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.ReLU(inplace=not fixed))

        def model(x):
            rows = torch.ones(4, 2, 3)
            for t in range(1, 4):
                out = block(rows[t - 1])
                out, rows = (out.clone(), rows.clone()) if fixed else (out, rows)
                out += x
                rows[t] = out
                rows[t, 0] *= 2
            return rows.sum()

        losses = []
        for _ in range(3):
            with mode():
                losses.append(model(torch.randn(2, 3)).item())
            model(torch.randn(2, 3)).backward()
        return losses, block[0].weight.grad

    assert_repaired(program, "overwritten")


def add_to(a, b):
    a += b
    return a


def promoted():
    add_to(torch.ones(2), torch.ones(2))
    add_to(torch.ones(2), torch.ones(2).double())


def outside_the_graph():
    h = torch.ones(2, requires_grad=True) * 2
    with torch.no_grad():
        h = add_to(h, 1)


def in_inference():
    h = torch.ones(2)
    with torch.inference_mode():
        h = add_to(h, 1)


def kept_the_second_time():
    kept = []
    for step in range(2):
        h = torch.ones(2)
        if step:
            kept.append(h)
        else:
            first = h  # noqa: F841
        h = add_to(h, 1)


def overlapped_the_second_time():
    for start in (2, 0):
        whole = torch.ones(4)
        other, part = whole[start : start + 2], whole[:2]
        part = add_to(part, 1) + other


def often_beside_a_dead_variable():
    for _ in range(300):
        h = spare = torch.ones(2)  # noqa: F841
        h = add_to(h, 1)


@pytest.mark.parametrize(
    "earlier, words",
    [
        (promoted, "wider dtype"),
        (lambda: add_to(torch.ones(2), torch.ones(2).to_sparse()), "sparse operand"),
        (outside_the_graph, "leave the graph"),
        (in_inference, "under inference_mode"),
        (kept_the_second_time, "such as a list"),
        (overlapped_the_second_time, "`other` at"),
        (often_beside_a_dead_variable, "not looked at"),
        (lambda: torch.vmap(lambda row: add_to(row, 1) + row)(torch.ones(2, 2)), "be counted"),
    ],
)
def test_other_ways_in_which_the_fix_would_change_a_run(earlier, words):
    def program():
        earlier()
        train(torch.ones(2, requires_grad=True), lambda h: add_to(h, 1))

    assert_explained(program, "overwritten", words)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_layer_that_another_line_calls_for_its_write(is_first):
    act, x = nn.ReLU(inplace=True), torch.randn(3, requires_grad=True)

    def clamp():
        h = torch.randn(3)
        act(h)
        return h

    with safetorch.patch(), pytest.raises(RuntimeError) as caught:
        for step in (clamp, lambda: train(x, act))[:: 1 if is_first else -1]:
            step()
    assert "calls the layer for its write" in text_of(caught.value)


def test_a_handler_gets_the_error_after_a_partial_backward_has_hooked_the_slot(patched):
    x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    loss, handled = (shifted(x.exp()) * w).sum(), False
    torch.autograd.grad(loss, w, retain_graph=True)
    try:
        loss.backward()
    except RuntimeError:
        handled = True
    assert handled and not found()


def test_a_neighbour_in_another_run_makes_the_savers_clone_the_first_edit(patched):
    w = torch.ones(4, requires_grad=True)
    whole = w * 1
    low, high = whole[:2], whole[2:]
    low = shifted(low)
    with pytest.warns(safetorch.RepairWarning, match=r"fix: add \.clone\(\) after"):
        (high.sum() + shifted(w.exp()).sum()).backward()


def test_a_view_in_another_run_does_so_too_and_comes_too_late_after_a_repair(patched):
    w = torch.ones(2, 2, requires_grad=True)
    shifted((w * 1).view(4))
    with pytest.warns(safetorch.RepairWarning, match=r"fix: add \.clone\(\) after.* parts a view"):
        train(w)
    train(w, lambda x: add_to(x, 1))
    with pytest.raises(safetorch.SafeTorchError, match="it is a view"):
        add_to((w * 1).view(4), 1)


def scales_a_gradient():
    w = torch.ones(2, requires_grad=True)
    w.square().sum().backward()
    pending = w.sin()
    add_to(w.grad, 1)
    return pending


def hooks_a_views_node_the_second_time():
    for is_hooked in (False, True):
        row = (torch.ones(2, 2, requires_grad=True) * 2)[0]
        if is_hooked:
            row.grad_fn.register_hook(print)
        row = add_to(row, 1)


def keeps_many_views():
    h = torch.ones(2, requires_grad=True) * 2
    views = [h[:] for _ in range(300)]
    h = add_to(h, 1)
    return views


@pytest.mark.parametrize(
    "earlier, words",
    [
        (scales_a_gradient, "whose .grad it is"),
        (hooks_a_views_node_the_second_time, "hook on a view"),
        (keeps_many_views, "many views"),
    ],
)
def test_a_run_that_no_backward_accounts_for(earlier, words):
    def program():
        earlier()
        train(torch.ones(2, requires_grad=True), lambda h: add_to(h, 1))

    assert_explained(program, "overwritten", words)


def test_a_run_under_off_that_its_caller_relies_on():
    def program():
        with safetorch.off():
            data = torch.ones(3)
            shifted(data)
            data.sum()
        train(torch.randn(3, requires_grad=True))

    assert_explained(program, "overwritten", "`data` at", "in another run of this line")


def test_off_stops_no_run_and_its_own_failure_stops_no_repair(patched):
    w = torch.zeros(3, requires_grad=True)
    with safetorch.off(), pytest.raises(RuntimeError, match="modified by an inplace"):
        train(w)
    assert train(w).tolist() == [1, 1, 1]
    with safetorch.off():
        data = torch.ones(3)
        shifted(data)
    assert data.tolist() == [2, 2, 2]


def test_the_warning_says_when_other_runs_were_only_sampled(patched):
    def step(make):
        y = make()
        y += 1
        return y

    for _ in range(2):
        step(lambda: torch.ones(3))
    with pytest.warns(safetorch.RepairWarning, match="other runs of it were only sampled"):
        step(torch.zeros(3, requires_grad=True).exp).sum().backward()
