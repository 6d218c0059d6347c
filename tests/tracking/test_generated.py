"""Generated programs. Each equals its hand fix bit for bit, or raises with an explanation.

SAFETORCH_TEST_EXAMPLES sets how many of each kind are run. Small whole numbers in float64 keep the
arithmetic exact, so the order of a sum cannot hide or fake a difference.
"""

import os
import re
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RESTORES, seeded, text_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetorch

EXAMPLES = int(os.environ.get("SAFETORCH_TEST_EXAMPLES", 150))
FEWEST = min(EXAMPLES, 150) / 20  # repairs, lest a run show nothing


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, on_ctx):
        ctx.x = x if on_ctx else None
        ctx.save_for_backward(None if on_ctx else x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * (ctx.saved_tensors[0] if ctx.x is None else ctx.x), None


def shift(values):
    values += 1
    return values


def offloaded(x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        return x * w


NAMES = {
    "torch": torch,
    "types": types,
    "checkpoint": checkpoint,
    "Saves": Saves,
    "shift": shift,
    "offloaded": offloaded,
}


def statements(choices, most):
    line = st.tuples(st.sampled_from(choices), st.sampled_from("aab"), st.sampled_from("abc"))
    return st.lists(line, min_size=2, max_size=most)


def outcome(source, nn=nn):
    exec(source, names := NAMES | {"nn": nn})
    try:
        return seeded(names["program"])
    except RuntimeError as error:
        return error.with_traceback(None) if safetorch.explain(error) else pytest.fail(source)


def repairs(lines_of, build, swaps=False):
    """Run programs with guards. `build(lines, mended)` applies the hand fix at those lines."""
    programs = []

    @settings(max_examples=EXAMPLES)
    @given(lines_of)
    def collect(lines):
        programs.append(lines)

    collect()
    plain = [outcome(build(lines, ())) for lines in programs]
    with safetorch.patch(guards=not swaps):
        guarded = []
        for lines in programs:
            safetorch.report(clear=True)
            got = outcome(build(lines, ()), safetorch.nn if swaps else nn)
            guarded.append((got, safetorch.report()))
    count = 0
    for lines, expected, (got, report) in zip(programs, plain, guarded, strict=True):
        source = build(lines, ())
        if not isinstance(expected, Exception):
            assert (got, report) == (expected, []), source
        elif isinstance(got, Exception):
            assert "safetorch [" in text_of(got), source
        else:
            assert got == outcome(build(lines, {entry["line"] for entry in report})), source
            count += 1
    return count


def builder(head, tail):
    """A choice is a statement, or a pair of a statement and its hand fix."""

    def build(lines, mended):
        body = list(head)
        for choice, x, y in lines:
            forms = choice if isinstance(choice, tuple) else (choice, choice)
            body.append(forms[len(body) + 2 in mended].format(x=x, y=y))
        return "\n    ".join(["def program():", *body, *tail])

    return build


START = [
    "w = (torch.arange(4.0).double().view(2, 2) - 1).requires_grad_()",
    "a, b, c, kept, box, loss = (w * 1).relu(), w * 2, w * 3, [], types.SimpleNamespace(v=0), 0",
]
END = [
    "loss = loss + a.sum() * 3 + sum(k.sum() for k in kept) + (w * box.v).sum()",
    "loss.backward()",
    "return loss, w.grad",
]
WRITES = [
    ("{x} += 1", "{x} = {x} + 1"),
    ("{x} *= w", "{x} = {x} * w"),
    ("{x} -= {y}", "{x} = {x} - {y}"),
    ("{x}[0] = 5", "{x} = {x}.clone(); {x}[0] = 5"),
    ("{x}[{x} > 0] = 1", "{x} = {x}.clone(); {x}[{x} > 0] = 1"),
    ("{x}[:, 1].mul_(2)", "{x} = {x}.clone(); {x}[:, 1].mul_(2)"),
    ("{x} = nn.ReLU(True)({x})", "{x} = nn.ReLU()({x})"),
    ("c = {x} + nn.ReLU(True)({x})", "c = {x} + nn.ReLU()({x})"),
    ("{y} = {x}.add_(2)", "{y} = {x}.add(2)"),
]
READERS = [
    "{y} = {x}",
    "{y} = {x}.t()",
    "{y} = {x}.abs()",
    "{y} = {x}.relu()",
    "loss = loss + ({x} * w).sum()",
    "loss = loss + ({x}[1] * w).sum()",
    "loss = loss + {y}.sum()",
    "loss = loss + ({x}.data * w).sum()",
    "loss = loss + ({x}.detach() * w).sum()",
    "loss = loss + Saves.apply({x}, False).sum()",
    "loss = loss + Saves.apply({x}, True).sum()",
    "loss = loss + offloaded({x}, w).sum()",
    "loss = loss + checkpoint(torch.square, input={x}, use_reentrant=False).sum()",
    "loss = loss + checkpoint(torch.square, {x}, use_reentrant=True).sum()",
    "kept.append({x})",
    "kept.append({x}[0]); loss = loss + (kept[-1] * w).sum()",
    "loss = loss + sum(k.sum() for k in kept); kept.clear()",
    "box.v = {x}.detach()",
    "w.register_hook(lambda g, seen={x}: g + seen.detach())",
    "torch.mul({x}.data, 2, out={x}.data)",
]


def test_writes():
    count = repairs(statements(WRITES * 3 + READERS, 6), builder(START, END))
    assert count > EXAMPLES / 10 or not RESTORES


def test_writes_round_as_when_each_saved_tensor_is_cloned():
    """With inexact numbers. That hand fix leaves the graph, and so every sum, as it is written."""
    build = builder(["w = torch.randn(2, 2, requires_grad=True)", START[1]], END)
    # That fix would also reach what torch's version check does not.
    unhooked = [line for line in READERS if not re.search(r"checkpoint|offloaded|\.data", line)]

    def cloning(lines, mended):
        hooks = "torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)"
        wrapper = f"\nbare = program\ndef program():\n    with {hooks}:\n        return bare()"
        return build(lines, ()) + wrapper * bool(mended)

    assert repairs(statements(WRITES * 3 + unhooked, 6), cloning) > FEWEST or not RESTORES


def test_view_copies():
    """The fix makes the source contiguous where it is made, so that the view shares its memory."""
    uses = [
        "{x} = {x}.t()",
        "{y} = {x}.view(4).view(2, 2)",
        "{y} = {x}.t().view(4).view(2, 2).t()",
        "{x} += 1",
        "{x}[0].zero_()",
        "{x}.data.mul_(2)",
        "torch.autograd.Variable({x}).add_(1)",
        "c = torch.zeros(2, 2).double(); c.data = {x}; c.add_(1)",
        "c = torch.zeros(2, 2).double().set_({x}); c.add_(1)",
        "torch.vmap(lambda row: row.add_(1))({x})",
        "torch.add({y}, 1, out={x})",
        "{x}.numpy().fill(7)",
        "{y} = {x} * 2",
        "total = total + {x} * w",
        "total = total + Saves.apply({x} * w, False)",
        "{x} = {x}.clone()",
    ]
    head = [
        "w = torch.ones(2, 2).double().requires_grad_()",
        "c = torch.arange(4.0).double().view(2, 2).t()",
        "a, b, total = c.view(4).view(2, 2), c * 2, w * 1",
    ]
    tail = ["total.sum().backward()", "return a * 1, b * 1, total, w.grad"]
    build = builder(head, tail)

    def aliased(lines, mended):
        source = build(lines, ())
        return source.replace(".view(4).view(2, 2)", "[...]") if mended else source

    with safetorch.strict("overwritten"):  # which this hand fix does not cover
        assert repairs(statements(uses, 4), aliased) > FEWEST


def test_carried_states():
    """The fix detaches the state that an earlier batch's backward has spent, right after it."""
    between = [
        "h = h * 0.5",
        "h = h.clone()",
        "h = bridge(h)",
        "h = checkpoint(bridge, h, use_reentrant=True)",
        "h = checkpoint(bridge, h, use_reentrant=False)",
        "h = Saves.apply(h, False)",
        "h = cell(x, h)",
        "h = cell(x, h)",
        "ahead = cell(x, h)",
        "torch.autograd.grad(h.sum(), x)",
        ("h.sum().backward()", "h.sum().backward(); h = h.detach().requires_grad_()"),
        (
            "h.sum().backward(); step()",
            "h.sum().backward(); step(); h = h.detach().requires_grad_()",
        ),
    ]
    head = [
        "cell, bridge, x = nn.GRUCell(2, 2), nn.Linear(2, 2), torch.ones(2, requires_grad=True)",
        "weights = [*cell.parameters(), *bridge.parameters()]",
        "step, h = torch.optim.SGD(weights, lr=0.5, fused=True).step, cell(x)",
    ]
    build = builder(head, ["cell(x, h).sum().backward()", "return [w.grad for w in weights]"])

    def detached(lines, mended):
        source = build(lines, range(99) if mended else ())
        return source.replace("sum(), x)", "sum(), x, retain_graph=True)") if mended else source

    assert repairs(statements(between, 4), detached) > FEWEST


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("keeps", [False, True])
def test_states_among_updates(swaps, keeps):
    """Only a training step is followed by a detach. The other writes leave a program faulty."""
    train = f"h = cell(x, h); zero(); h.sum().backward(retain_graph={keeps}); step(); zero()"
    between = [
        *[(train, train + "; h = h.detach()")] * 4,
        "h = cell(x, h)",
        "h = h * 0.5",
        "scale(cell); h = cell(x, h)",
        "scale(other)",
        "look(cell(x).sum(), x)",
        "look(h.sum() + x.sum(), x, retain_graph=True)",
        "other(x).sum().backward(retain_graph=True)",
    ]
    head = [
        "cell, other, x = nn.GRUCell(2, 2), nn.Linear(2, 2), torch.ones(2, requires_grad=True)",
        "optimizer, look = torch.optim.SGD(cell.parameters(), lr=0.5), torch.autograd.grad",
        "step, zero, h = optimizer.step, optimizer.zero_grad, cell(x)",
        "scale = torch.no_grad()(lambda layer: [w.mul_(0.9) for w in layer.parameters()])",
    ]
    build = builder(head, ["cell(x, h).sum().backward()", "return cell.weight_hh.grad"])
    count = repairs(
        statements(between, 5),
        lambda lines, mended: build(lines, range(99) if mended else ()),
        swaps,
    )
    assert count > FEWEST
