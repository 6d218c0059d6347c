"""The edit that a repair prints can be pasted, and gives the repair's result."""

import pytest
import torch
from support import assert_explained, found, needs_restore, run_as_script, seeded
from torch import nn

import safetorch

PROGRAM = "y = x.tanh()\n{}\n{}\n{}.sum().backward()"


def gradient(*parts):
    x = torch.randn(2, 2, requires_grad=True)
    run_as_script(PROGRAM.format(*parts), x=x, nn=nn)
    return x.grad


@needs_restore
@pytest.mark.parametrize(
    "setup, write, result, edit",
    [
        ("y = [y]", "y[-1] += 1", "y[0]", "y[-1] = y[-1] + 1"),
        ("y = {'a': y}", "y['a'] *= 2", "y['a']", "y['a'] = y['a'] * 2"),
        ("y = [y]", "y[0][1] = 0", "y[0]", "y[0] = y[0].clone()"),
        ("y = [y]", "y[0][:, 1] *= 2", "y[0]", "y[0] = y[0].clone()"),
        ("k = 2", "y *= (-1) ** k", "y", "y = y * (-1) ** k"),
        ("", "y.T[0] = 0", "y", "y = y.clone()"),
        ("", "y[0] *= 2", "y", "y = y.clone()"),
    ],
)
def test_edit_of_a_write(setup, write, result, edit):
    with safetorch.patch():
        repaired = seeded(gradient, setup, write, result)
    assert edit in safetorch.report()[0]["fix"]
    fixed = f"{edit}; {write}" if "clone" in edit else edit
    assert repaired == seeded(gradient, setup, fixed, result)


@needs_restore
@pytest.mark.parametrize(
    "setup, write, words, fixed",
    [
        ("", "y.lerp_(y.sin(), 0.1)", "the new value first", "z = y.sin(); y = y.lerp(z, 0.1)"),
        (
            "y = x * 2",
            "y = 1 * y.sin() + y.relu_()",
            "a statement of its own, after the other uses of y",
            "z = y.sin(); y = y.clone(); y = z + y.relu_()",
        ),
        (
            "y = x * 2; part = y[:, :1]",
            "z = part.sin(); y[:, 1:] = z; y = y + part",
            "the same slice of a .clone()",
            "z = y.clone()[:, :1].sin(); y[:, 1:] = z; y = y + part",
        ),
        (
            "y = x * 2; skip = y; act = nn.ReLU(True)",
            "skip.add_(act(y) * 2); y = skip",
            "the new value first",
            "z = act(y) * 2; skip = skip.clone(); skip.add_(z); y = skip",
        ),
        (
            "y = x * 2; a, b = y[0], y[1]",
            "a.sigmoid_(); b.tanh_(); y = a + b",
            "run the in-place step that saved it on a .clone(), and copy_() its result back",
            "a.copy_(a.clone().sigmoid_()); b.tanh_(); y = a + b",
        ),
        (
            "y = x * 2; a, b = y[0], y[1]",
            "y.relu_(); a += 1; y = a + b",
            "run the in-place step that saved it on a .clone(), and copy_() its result back",
            "y.copy_(y.clone().relu_()); a += 1; y = a + b",
        ),
        (
            "y = x * 2; flat = y.view(4)",
            "y = y.relu_(); flat += 1; y = flat",
            "run the in-place step that saved it on a .clone(), and copy_() its result back",
            "y = y.copy_(y.clone().relu_()); flat += 1; y = flat",
        ),
        (
            "y = (y * 2)[1].detach(); z = x * y",
            "y += 1; y = z + x * y.as_strided((2,), (1,), 0)",
            "give each operation that saved it a .clone()",
            "z = x * y.clone(); y += 1; y = z + x * y.as_strided((2,), (1,), 0)",
        ),
        ("y = y, 1", "y[0][0] = 0; y = y[0]", "to a clone()", "y = y[0].clone(); y[0] = 0"),
        (
            "y = y[:, 1:]",
            "y *= 2",
            "after the operation whose result it is",
            "y = x.tanh().clone()[:, 1:]; y *= 2",
        ),
        (
            "y = x * 2",
            "y.sigmoid_().mul_(2)",
            "a statement of its own",
            "y.sigmoid_(); y = y.clone(); y.mul_(2)",
        ),
        (
            "row = y[1]",
            "y[0] = 0; row.sum()",
            "after the operation whose result it is",
            "y = y.clone(); y[0] = 0",
        ),
    ],
)
def test_edit_where_a_clone_before_the_write_would_not_do(setup, write, words, fixed):
    with safetorch.patch():
        repaired = seeded(gradient, setup, write, "y")
    assert words in safetorch.report()[0]["fix"]
    assert repaired == seeded(gradient, setup, fixed, "y")


@needs_restore
def test_edit_keeps_the_update_of_running_statistics():
    def program(fixed):
        w, statistics = torch.randn(4, requires_grad=True), torch.ones(2, 4)
        mean, variance = statistics[0], statistics[1]
        del statistics
        given = [one.clone() if fixed else one for one in (mean, variance)]
        out = nn.functional.batch_norm(torch.randn(3, 4) * w, *given, training=True)
        if fixed:
            mean.copy_(given[0])
        del given
        mean *= 0.9
        (out.sin().sum() + (w * mean).sum()).backward()
        return w.grad

    with safetorch.patch():
        assert seeded(program, False) == seeded(program, True)
    assert "copy_() that clone back after the call" in safetorch.report()[0]["fix"]


def test_cast_of_an_operand_that_a_later_call_writes():
    def program(fixed):
        memory, reading = torch.zeros(2, 2), torch.ones(1, 2).double()

        def advance():
            reading.add_(1)
            return torch.tensor([0])

        if fixed:
            row = advance()
            memory[row] = reading.float()
        else:
            memory[advance()] = reading
        return memory

    with safetorch.patch():
        assert seeded(program, False) == seeded(program, True)
    assert safetorch.report()[0]["fix"].startswith("move the line's other calls above it")


@needs_restore
def test_no_assignment_is_advised_to_a_layers_parameter():
    def program():
        layer = nn.Module()
        layer._parameters["w"] = torch.ones(2, requires_grad=True) * 2
        saver = layer.w.sin()
        layer.w.sub_(1)
        saver.sum().backward()

    assert_explained(program, "overwritten", "write to a clone() that is used from there on")


def test_memory_that_processes_share_is_not_restored():
    def program():
        x = torch.ones(2).share_memory_()
        out = nn.Linear(2, 1)(x)
        x += 1
        out.backward()

    assert_explained(program, "overwritten", "another process")


def test_state_in_a_list_is_detached_where_it_is_kept():
    cell, states = nn.GRUCell(1, 1), [torch.zeros(1)]
    with safetorch.patch():
        for _ in range(2):
            states[0] = cell(torch.ones(1), states[0])
            states[0].backward()
    assert safetorch.report()[0]["fix"].endswith("states[0] = states[0].detach()")


def test_state_that_is_remade_before_each_call_is_detached_at_its_source():
    gru, h = nn.GRU(1, 1), torch.zeros(1, 1)
    with safetorch.patch():
        for _ in range(2):
            masked = h * 1
            out, h = gru(torch.ones(2, 1), masked)
            out.sum().backward()
    assert "the state behind `masked`" in safetorch.report()[0]["fix"]


def test_tuple_that_is_being_filled_is_not_read():
    y = torch.ones(2, requires_grad=True).tanh()
    with safetorch.patch():
        first, second = tuple(map(nn.ReLU(inplace=True), [y, y]))
    assert first is second is y


def test_state_in_a_list_stays_a_list():
    cell, state = nn.LSTMCell(1, 1), [torch.zeros(1), torch.zeros(1)]
    with safetorch.patch():
        for _ in range(2):
            state = list(cell(torch.ones(1), state))
            state[0].sum().backward()
    assert safetorch.report()[0]["fix"].endswith("state = [s.detach() for s in state]")


def test_saved_tensor_that_backward_never_reads_needs_no_edit():
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h, w: ctx.save_for_backward(h) or h * w)
        backward = staticmethod(lambda ctx, gradient: (None, gradient))

    w, h = torch.ones(1, requires_grad=True), torch.ones(1)
    with safetorch.patch():
        h += Straight.apply(h, w)
        h.backward()
    assert w.grad == 1 and not found()


@needs_restore
def test_function_is_not_taken_for_the_tensor_that_it_writes():
    th, y = torch, torch.ones(2, requires_grad=True).exp()
    with safetorch.patch():
        y = th.relu_(y)
        y.sum().backward()
    assert safetorch.report()[0]["fix"] == "write to a clone() that is used from there on"


@needs_restore
def test_write_to_a_view_leads_with_the_edit_that_rounds_alike():
    def program(fixed):
        bias, y = torch.randn(64, requires_grad=True), nn.Linear(4, 64)(torch.randn(48, 4))
        y = y.view(6, 8, 64)
        penalty = (y.clone() if fixed else y).pow(2).mean()
        y += bias
        (nn.Conv1d(64, 5, 3)(y.transpose(1, 2)).pow(2).sum() + penalty).backward()
        return bias.grad

    with safetorch.patch():
        assert seeded(program, False) == seeded(program, True)
    assert safetorch.report()[0]["fix"].startswith("give each operation that saved it a .clone()")


@pytest.mark.parametrize(
    "before, state", [("box.h = kept[0]", "box.h"), ("states = list(kept)", "states[0]")]
)
def test_state_that_is_fetched_anew_is_detached_where_it_is_kept(before, state):
    names = {"cell": nn.GRUCell(1, 1), "kept": [torch.zeros(1)], "box": nn.Module(), "torch": torch}
    step = f"{before}; kept[0] = cell(torch.ones(1), {state}); kept[0].backward()"
    with safetorch.patch():
        exec(f"for _ in range(2): {step}", names)
    assert f"the state behind `{state}`" in safetorch.report()[0]["fix"]


def test_two_repairs_on_one_line_give_both_edits():
    cell, x, a, b = nn.GRUCell(1, 1), torch.ones(1), None, None
    with safetorch.patch():
        for _ in range(2):
            a, b = cell(x, a), cell(x, b)
            (a + b).backward()
    (entry,) = safetorch.report()
    assert entry["fix"].count("also") == 1 and "`a`" in entry["fix"] and "`b`" in entry["fix"]


@needs_restore
def test_write_to_an_argument_says_that_callers_may_rely_on_it():
    def shift(values):
        values += 1
        return values

    with safetorch.patch(), pytest.warns(safetorch.RepairWarning, match="another caller relies"):
        shift(torch.ones(1, requires_grad=True).exp()).backward()


def test_state_that_is_stored_later_or_reset_is_told_when_to_detach():
    cell, h = nn.GRUCell(1, 1), None
    with safetorch.patch():
        for step in range(3):
            new = cell(torch.ones(1), h)
            new.backward()
            h = new
            if step == 2:
                h = None
    fix = safetorch.report()[0]["fix"]
    assert fix.endswith("once the new state is stored, unless it is None, h = h.detach()")


@needs_restore
def test_edit_keeps_the_parentheses_of_a_test():
    y, k = torch.ones(1, requires_grad=True).exp(), 2
    with safetorch.patch():
        y *= 1 + (k in (1, 2))
        y.backward()
    assert safetorch.report()[0]["fix"].endswith("y = y * (1 + (k in (1, 2)))")


def test_state_that_is_kept_under_another_name_is_detached_there():
    cell, last = nn.GRUCell(1, 1), None
    with safetorch.patch():
        for _ in range(2):
            h = last
            if h is None:
                h = torch.zeros(1)
            h = cell(torch.ones(1), h)
            last = h
            h.backward()
    assert "the state behind `h`" in safetorch.report()[0]["fix"]


@needs_restore
@pytest.mark.parametrize("clones", [False, True])
def test_max_norm_after_the_weight_was_used(patched, clones):
    table, w = nn.Embedding(3, 2, max_norm=0.1), torch.ones(2, 2, requires_grad=True)
    weight = table.weight.clone() if clones else table.weight
    loss = (weight @ w).sum() + table(torch.tensor([1])).sum()
    if clones:
        loss.backward()
        assert table.weight.grad.tolist() == [[2, 2], [3, 3], [2, 2]]
    else:
        with pytest.raises(RuntimeError) as caught:
            loss.backward()
        assert "give the earlier step weight.clone()" in safetorch.explain(caught.value)


@needs_restore
@pytest.mark.parametrize("name", ["bernoulli_", "cumsum_", "ge_"])
def test_write_that_differs_out_of_place_is_told_only_to_clone(name):
    def program(fixed):
        weight, y = torch.ones(8, requires_grad=True), torch.ones(8, dtype=torch.uint8)
        saved = y * weight
        if fixed:
            y = y.clone()
        if name == "bernoulli_":
            y.bernoulli_()
        elif name == "cumsum_":
            y.cumsum_(0)
        else:
            y.ge_(1)
        (saved + y * weight).sum().backward()
        return weight.grad

    with safetorch.patch():
        assert seeded(program, False) == seeded(program, True)
    (entry,) = safetorch.report()
    assert "y = y.clone()" in entry["fix"] and "out of place" not in entry["fix"]


def test_state_that_a_helper_resets_is_detached_unless_it_is_none():
    def forget(model):
        model.h = None

    model = nn.GRUCell(1, 1)
    forget(model)
    with safetorch.patch():
        for _ in range(2):
            model.h = model(torch.ones(1), model.h)
            model.h.backward()
    assert safetorch.report()[0]["fix"].endswith("unless it is None, model.h = model.h.detach()")


@needs_restore
def test_power_under_autocast_is_told_to_clone():
    def program(fixed):
        w = torch.randn(3, requires_grad=True)
        with torch.autocast("cpu"):
            d = w.bfloat16().exp()
            d = d.clone() if fixed else d
            d **= 2
        d.sum().backward()
        return w.grad

    with safetorch.patch():
        assert seeded(program, False) == seeded(program, True)
    assert safetorch.report()[0]["fix"] == "put d = d.clone() before the write"


@needs_restore
def test_clone_for_a_saver_that_updates_the_tensor_is_copied_back():
    def program(fixed):
        x, mean = torch.randn(2, 3, requires_grad=True), torch.zeros(1, 3)[0]
        given = mean.clone() if fixed else mean
        out = nn.functional.batch_norm(x + 3, given, torch.ones(3), training=True)
        if fixed:
            mean.copy_(given)
        del given
        out = out.sin() + x * (mean.clone() if fixed else mean)
        mean += 1
        (out + x * mean).sum().backward()
        return x.grad

    with safetorch.patch():
        repaired = seeded(program, False)
    assert "copy_() the clone back after one that updates it" in safetorch.report()[0]["fix"]
    assert repaired == seeded(program, True)


def test_state_with_a_kept_graph_is_not_detached_right_after_a_reset():
    def program(fixed):
        cell, start = nn.GRUCell(1, 1), nn.Parameter(torch.ones(1))
        optimizer, h = torch.optim.SGD([*cell.parameters(), start], 0.5), start.clone()
        for step in range(4):
            h = cell(torch.ones(1), cell(torch.ones(1), h))
            loss = h.sum()
            if step == 1:
                h = start.clone()
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            optimizer.step()
            if fixed and step != 1:
                h = h.detach()
        return start

    with safetorch.patch():
        repaired = seeded(program, False)
    assert "unless it has just been reset" in safetorch.report()[0]["fix"]
    assert repaired == seeded(program, True)
