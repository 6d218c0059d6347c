"""Tensors written after autograd saved them."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support import (
    assert_explained,
    assert_repaired,
    bits,
    found,
    needs_restore,
    run_as_script,
    text_of,
)
from torch import nn

import safetorch
from safetorch._tracking import journal, writes

WRITES = """
y += 1
y **= 2
y[1:] = 0.5
y[y > 1] = 0.5
y[[0, 2]] = 0.5
y[torch.tensor([0, 0]), :2] = 0.5
y[1:] *= 3
y[y > 1] += 1
y.index_add_(1, torch.tensor([1]), torch.ones(3, 1))
y.index_put_((torch.tensor([1]),), torch.tensor(2.0), True)
y.scatter_(0, torch.tensor([[1]]), 2.0)
y[:, 1].mul_(3)
y.t()[1:].sub_(1)
torch.clamp_(y, 0.5, 1)
torch.relu_(input=y)
y = F.leaky_relu(y, inplace=True)
y = nn.SiLU(inplace=True)(y)
y = nn.Sequential(nn.Identity(), nn.ReLU6(inplace=True))(y)
F.threshold(y, 1, 0, inplace=True)
y = F.dropout1d(y, inplace=True)
y.unsqueeze_(0)
y.t_().add_(1)
y = shifted(y)
y = y * y if fixed else y.mul_(y)
""".strip().splitlines()
TEMPLATE = """
def shifted(values):
    values += 1
    return values

def program(fixed):
    weight = torch.randn(3, 4, requires_grad=True)
    {}
    y = y.clone() if fixed else y
    {}
    (y.sum() + reader).backward()
    return y, weight.grad
"""
SAVERS_OF_Y = ["y, reader = weight.exp(), 0", "y = weight * 2; reader = y.sin().sum()"]


def compiled(source):
    exec(source, names := {"torch": torch, "nn": nn, "F": F})
    return names["program"]


@needs_restore
@pytest.mark.parametrize("saver", SAVERS_OF_Y)
@pytest.mark.parametrize("write", WRITES)
def test_each_kind_of_write(write, saver):
    assert_repaired(compiled(TEMPLATE.format(saver, write)), "overwritten")


@needs_restore
@pytest.mark.parametrize(
    "setup, write, reader",
    [
        ("skip = y", "y += 1; y = y * skip", "`skip`"),
        ("kept = [y]", "y += 1", "the list `kept`"),
        ("head = y[:1]", "y[0] = 3; y = y * head", "`head`"),
        ("pass", "y = y + nn.ReLU(inplace=True)(y)", "`y`"),
        ("pass", "y = nn.Identity()(y) + shifted(y)", "`y`"),
        ("pass", "shifted(y)", "`y`"),
        ("weight.register_hook(lambda g, y=y: g * y)", "y += 1", "a tuple"),
        ("box = nn.Module(); box.last = y", "y += 1", "an attribute of `box`"),
        ("rows = [y[0]]; reader = rows[0].sin().sum()", "y += 1", "the list `rows`"),
    ],
)
def test_other_reader_is_named_with_both_edits(setup, write, reader):
    program = compiled(TEMPLATE.format(f"{SAVERS_OF_Y[0]}; {setup}", write))
    assert_explained(
        lambda: program(False), "overwritten", f"seen by {reader}", "should see the write"
    )


@needs_restore
@pytest.mark.parametrize(
    "setup, write, why",
    [
        ("pass", "y = F.elu(y, inplace=True)", "rounds"),
        ("pass", "y = nn.SELU(inplace=True)(y)", "rounds"),
        ("row = y[1]", "y[0] = 0; row.retain_grad(); reader = row.sum()", "has a gradient hook"),
        ("row = y[1]", "y[0] = 0; y.register_hook(abs); reader = row.sum()", "has a gradient hook"),
    ],
)
def test_no_repair_where_the_fix_would_differ(setup, write, why):
    program = compiled(TEMPLATE.format(f"{SAVERS_OF_Y[0]}; {setup}", write))
    assert_explained(lambda: program(False), "overwritten", "not repaired", why)


@needs_restore
def test_hook_added_after_a_write_to_a_tensor_without_views():
    write = "y += 1; y.register_hook(lambda gradient: gradient * 3)"
    assert_repaired(compiled(TEMPLATE.format(SAVERS_OF_Y[0], write)), "overwritten")


@needs_restore
@pytest.mark.parametrize("target", ["box.h", "box.state", "states[0]"])
def test_write_through_its_one_container(target):
    source = f"""
def program(fixed):
    weight, box, states = torch.randn(3, requires_grad=True), nn.Module(), [None]
    box.register_buffer("state", None)
    {target} = weight.exp()
    if fixed:
        {target} = {target} + 1
    else:
        {target} += 1
    {target}.sum().backward()
    return weight.grad
"""
    assert_repaired(compiled(source), "overwritten")


@needs_restore
@pytest.mark.parametrize("through_view", [False, True])
def test_tensor_that_joins_the_graph_by_the_write(through_view):
    def program(fixed):
        layer, h = nn.Linear(3, 3), torch.ones(2, 3)
        for _ in range(3):
            read = h[:] if through_view else h
            h += layer(read.clone() if fixed else read)
        h.square().sum().backward()
        return h, h._version, layer.weight.grad

    assert_repaired(program, "overwritten")


@needs_restore
def test_lent_tensor_is_returned_when_its_node_fails(patched):
    class Failing(Scale):
        backward = staticmethod(lambda ctx, grad: len(ctx.saved_tensors) / 0)

    weight, h = torch.ones(3, requires_grad=True), torch.ones(3)
    h += Failing.apply(h, weight)
    with pytest.raises(ZeroDivisionError):
        h.sum().backward()
    assert (h.tolist(), h._version) == ([2, 2, 2], 1)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, reads):
        ctx.save_for_backward(a, b)
        ctx.reads = reads
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors if ctx.reads else (1, 1)
        return grad * b, grad * a, None


@needs_restore
@pytest.mark.parametrize("which", ["a", "b", "ab"])
def test_look_alike_tensors_in_a_custom_function(which):
    def program(fixed):
        weights = torch.randn(2, 3, requires_grad=True)
        parts = {"a": weights[0] * 2, "b": weights[1] * 2}
        for name in set("ab") - set(which):
            holder = parts[name][:]
            holder.add_(1)  # the same version as the other will have, but before the save
        product = Product.apply(*parts.values(), True)
        for name in which:
            if not fixed:
                parts[name].add_(5)
        product.sum().backward()
        return weights.grad

    assert_repaired(program, "overwritten")


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, state, weight):
        ctx.save_for_backward(state)
        return state * weight

    @staticmethod
    def backward(ctx, grad):
        return grad, ctx.saved_tensors[0]  # the saved tensor itself, not something made from it


@needs_restore
@pytest.mark.parametrize("step", [lambda h, w: Product.apply(h, w, True), Scale.apply])
def test_custom_function_on_a_state_that_starts_outside_the_graph(step):
    def program(fixed):
        weight, state = torch.rand(3, requires_grad=True), torch.ones(3)
        for _ in range(3):
            if fixed:
                state = state + step(state, weight)
            else:
                state += step(state, weight)
        state.sum().backward()
        return state, weight.grad

    if step == Scale.apply:
        assert_repaired(program, "overwritten")
    else:  # Product reads what it saved on a condition, so a warning could be a false one
        with safetorch.patch(), pytest.raises(RuntimeError, match="could tell it from its fix"):
            program(False)


@needs_restore
def test_write_inside_a_reentrant_checkpoint():
    def program(fixed):
        def block(x):
            y = x.exp()
            return y + x if fixed else y.add_(x)

        weight = torch.rand(3, requires_grad=True)
        torch.utils.checkpoint.checkpoint(block, weight, use_reentrant=True).sum().backward()
        return weight.grad

    assert_repaired(program, "overwritten")


@needs_restore
@pytest.mark.parametrize("numpy_first", [True, False])
def test_activation_that_numpy_may_have_written(numpy_first):
    def program():
        y = torch.rand(2, requires_grad=True).exp()
        writes = [lambda: y.detach().numpy().fill(0), lambda: y[0].add_(1)]
        for write in writes if numpy_first else reversed(writes):
            write()
        y.sum().backward()

    assert_explained(program, "overwritten", "NumPy")


@pytest.mark.parametrize("mode", ["repair", "strict"])
def test_silent_when_backward_does_not_need_the_values(patched, mode):
    safetorch.set_mode(mode)
    weight, other = torch.randn(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    y = weight.exp()
    y += 1
    assert bits(torch.autograd.grad((y * other).sum(), other)) == bits([y.sum(0)])
    a = weight * 2
    product = Product.apply(a, a, False)
    a += 1
    product.sum().backward()
    assert not found()


@needs_restore
@pytest.mark.parametrize("entry", ["backward", "grad", "checkpoint"])
def test_every_entry_to_backward(entry):
    def program(fixed):
        weight = torch.randn(3, requires_grad=True)
        y = weight.exp()
        z = 1
        if entry == "checkpoint":
            z = torch.utils.checkpoint.checkpoint(torch.sin, y, use_reentrant=True)
        y = y + 1 if fixed else y.add_(1)
        loss = (y * z if entry == "checkpoint" else y).sum()
        if entry == "grad":
            return torch.autograd.grad(loss, weight)
        torch.autograd.backward([loss])
        return weight.grad

    assert_repaired(program, "overwritten")


@needs_restore
def test_graphs_that_wait_for_their_backward():
    def program(fixed):
        layer = nn.Linear(3, 3)
        outputs = (layer(x).relu() for x in torch.randn(6, 3))
        for loss in [(y + 1 if fixed else y.add_(1)).sum() for y in outputs]:
            loss.backward()
        return layer.weight.grad

    assert_repaired(program, "overwritten")


@needs_restore
def test_retained_graph_refuses_a_later_second_derivative(patched):
    weight = torch.randn(3, requires_grad=True)
    loss = weight.exp().add_(weight).square().sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace operation") as caught:
        torch.autograd.grad(loss, weight, create_graph=True)
    assert "create_graph" in text_of(caught.value)


@needs_restore
def test_write_that_no_guard_sees_is_never_undone():
    def program():
        y = torch.randn(4, requires_grad=True).exp()
        y[0] = 1
        torch.ones(4, out=y.detach())
        y[1] = 1
        y.sum().backward()

    assert_explained(program, "overwritten", "not repaired")


def test_write_through_detach_is_explained():
    def program():
        chance = torch.randn(4, requires_grad=True).sigmoid()
        chance.detach().round_()
        chance.sum().backward()

    assert_explained(program, "overwritten", "round_()", "detach().clone()")


def test_manual_update_between_forward_and_backward_is_named():
    def program():
        weight = torch.randn(3, requires_grad=True)
        loss = weight.square().sum()
        with torch.no_grad():
            weight -= 1
        loss.backward()

    assert_explained(program, "stepped-parameter", "weight -= 1")


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}])
def test_optimizer_step_is_named(options):
    def program():
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(layer.parameters(), **options)
        loss = layer(layer(torch.ones(2))).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()

    assert_explained(program, "stepped-parameter", "optimizer.step()")


def test_handler_around_backward_keeps_its_error(patched):
    y = torch.randn(3, requires_grad=True).exp().add_(1)
    try:
        y.sum().backward()
    except RuntimeError as error:
        outcome = type(error)
    assert outcome is RuntimeError
    assert not found()


@needs_restore
def test_past_the_budget_it_explains(monkeypatch):
    monkeypatch.setattr(writes, "BUDGET", 2000)
    assert_explained(
        lambda: torch.randn(1000, requires_grad=True).exp().add_(1).sum().backward(),
        "overwritten",
        "budget",
    )


@needs_restore
def test_healthy_residual_step_copies_nothing(patched):
    conv, norm, head = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Linear(5, 5)
    optimizer = torch.optim.Adam([*conv.parameters(), *head.parameters()])
    for x in torch.randn(2, 3, 2, 5):
        out = norm(conv(x))
        out += x
        out = head(F.relu(out, inplace=True))  # a view of the matrix product
        out *= 2
        assert not journal.restorable
        out.sum().backward()
        conv.weight.grad.mul_(0.5)
        optimizer.step()
        assert not journal.restorable


@needs_restore
@pytest.mark.parametrize("ending", ["backward", "dropped"])
def test_kept_values_die_with_their_graph(patched, ending):
    gc.disable()
    try:
        y = torch.randn(100, requires_grad=True).exp().add_(1)
        kept = weakref.ref(journal.journal_of(y).undoable[0].old.untyped_storage())
        if ending == "backward":
            y.sum().backward()
        else:
            del y
        assert kept() is None
        assert journal.tally.kept_bytes == 0
    finally:
        gc.enable()


@needs_restore
@pytest.mark.parametrize("dim", [0, 1])
def test_filling_a_buffer_keeps_only_the_rows(patched, dim):
    def kept(rows):
        layer, path = nn.Linear(8, 8), torch.ones(rows, 8, 8).movedim(0, dim).contiguous()
        for t in range(rows - 1):
            path.movedim(dim, 0)[t + 1] = layer(path.select(dim, t)).tanh()
        total = journal.tally.kept_bytes
        path.sum().backward()
        assert layer.weight.grad.isfinite().all()
        return total

    assert kept(400) <= 10.5 * kept(40)


ON_VIEWS = {
    "y = F.dropout(F.relu(y, True), inplace=True)": "y = F.dropout(F.relu(y))",
    "y = y.relu_().add_(1)": "y = y.relu() + 1",
    "y[:1].sigmoid_(); y[1:].exp_()": "y = torch.cat([y[:1].sigmoid(), y[1:].exp()])",
    "y[0].div_(y[1])": "y = torch.stack([y[0] / y[1], y[1]])",
    "z = y.sum(0); y.mul_(other=z); z += 1; y = y + z": "z = y.sum(0); y = y * z + (z + 1)",
}


@needs_restore
@pytest.mark.parametrize("write", ON_VIEWS)
def test_tensor_saved_by_a_write_to_a_view(write):
    source = f"""
def program(fixed):
    weight = torch.randn(6, 4, requires_grad=True)
    y = (weight * 2).view(2, 3, 4)
    if fixed:
        {ON_VIEWS[write]}
    else:
        {write}
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    return y, weight.grad
"""
    assert_repaired(compiled(source), "overwritten")


@needs_restore
def test_two_graphs_that_saved_one_tensor():
    def program(fixed):
        weight = torch.randn(3, requires_grad=True)
        y = weight + 1
        losses = y.sin().sum(), y.cos().sum()
        (y.clone() if fixed else y).add_(1)
        for loss in losses:
            loss.backward()
        return weight.grad

    assert_repaired(program, "overwritten")


@pytest.mark.parametrize("refill", ["numpy", "data"])
def test_buffer_refilled_without_a_version_is_not_restored(refill):
    def program():
        layer, batch = nn.Linear(2, 1), torch.ones(2)
        loss = layer(batch).sum()
        batch.numpy().fill(5) if refill == "numpy" else batch.data.fill_(5)
        batch /= 2
        loss.backward()

    assert_explained(program, "overwritten", "not repaired")


@needs_restore
def test_in_place_layer_is_told_from_its_neighbours(patched):
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(True), nn.Dropout(inplace=True))
    with pytest.warns(safetorch.RepairWarning, match="the write is dropout_"):
        net(torch.ones(2, 2)).sum().backward()


@needs_restore
def test_advice_for_a_write_whose_own_right_side_saved_the_tensor():
    def program(fixed):
        cell, h = nn.Linear(4, 4), torch.ones(3, 2, 4)
        for t in (1, 2):
            if fixed:
                new = cell(h[t - 1])
                h = h.clone()
                h[t] = new
            else:
                h[t] = cell(h[t - 1])
        h.sum().backward()
        return cell.weight.grad

    assert_repaired(program, "overwritten")
    assert "the new value first, then put h = h.clone()" in safetorch.report()[0]["fix"]


@needs_restore
def test_alias_that_a_script_reads_through_globals():
    source = (
        "h1 = torch.ones(2, requires_grad=True).exp(); h2 = h1; h2 += 1\n"
        "sum(globals()[name].sum() for name in ('h1', 'h2')).backward()"
    )
    assert_explained(lambda: run_as_script(source, torch=torch), "overwritten", "seen by `h1`")


@needs_restore
def test_old_values_are_for_a_backward_alone(patched):
    shift, h = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True) * 2
    saver = h.sin()
    h += shift
    torch.autograd.grad((h + saver).sum(), shift, retain_graph=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="modified by an inplace"):
        saver.grad_fn._saved_self  # noqa: B018
    assert not found()


@needs_restore
def test_view_that_a_write_has_saved_is_lent_once_the_program_has_dropped_it():
    def program(fixed):
        layer, x = nn.Linear(3, 3), torch.randn(2, 2, 3)
        gate, y = layer(x), layer(x)
        y *= gate.clone() if fixed else gate
        gate += 1
        loss = (gate + y).sum()
        del gate
        loss.backward()
        return layer.weight.grad

    assert_repaired(program, "overwritten")
