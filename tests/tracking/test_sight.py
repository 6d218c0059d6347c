"""Code that could tell a repair from its fix without holding a reference, in helpers too."""

import sys

import pytest
import torch
from support import assert_explained, assert_repaired, needs_restore
from torch import nn
from torch.autograd import grad as torch_grad

import safetorch


def callers_variable(name):
    return sys._getframe(1).f_locals[name]


def saved_result(node):
    return node._raw_saved_result.data


def key_of(tensor):
    return id(tensor)


def widen(tensor):
    tensor.data = torch.zeros(1, *tensor.shape)


def read_through_the_frame():
    y = before = torch.ones(3, requires_grad=True).exp()  # noqa: F841
    y += 1
    (y + callers_variable("before")).sum().backward()


def read_from_the_node():
    y = torch.ones(3, requires_grad=True).exp()
    node = y.grad_fn
    y += 1
    (y * saved_result(node)).sum().backward()


def keyed_at_once():
    y = torch.ones(3, requires_grad=True).exp()
    scales = {y.data_ptr(): 2}
    y += 1
    (y * scales.get(y.data_ptr(), 1)).sum().backward()


def keyed_by_a_helper():
    y = torch.ones(3, requires_grad=True).exp()
    scales = {key_of(y): 2}
    y += 1
    (y * scales.get(key_of(y), 1)).sum().backward()


def reshaped_by_a_helper():
    y = before = torch.ones(3, requires_grad=True).exp()
    y += 1
    y.sum().backward()
    widen(y)
    return before.shape


@needs_restore
@pytest.mark.parametrize(
    "program, words",
    [
        (read_through_the_frame, "`before` at"),
        (read_from_the_node, "saved tensors directly"),
        (keyed_at_once, "id() or data_ptr()"),
        (keyed_by_a_helper, "id() or data_ptr()"),
        (reshaped_by_a_helper, "`before` at"),
    ],
)
def test_a_reader_in_sight_stops_the_repair(program, words):
    assert_explained(program, "overwritten", words)


@needs_restore
def test_evaluation_mode_and_ids_of_weights_are_no_readers():
    def program(fixed):
        layer = nn.Linear(2, 2).eval()
        groups = {id(weight): weight for weight in layer.parameters()}
        y = unused = layer(torch.ones(2)).exp()  # noqa: F841
        if fixed:
            y = y + 1
        else:
            y += 1
        y.sum().backward()
        return [weight.grad for weight in groups.values()]

    assert_repaired(program, "overwritten")


def by_type(value):
    return value * 2 if type(value) is torch.Tensor else value


def by_legacy_type(value):
    return value * 2 if isinstance(value, torch.FloatTensor) else value


@pytest.mark.parametrize(
    "program",
    [
        lambda: by_type(torch.ones(2, 3).t().view(-1)),
        lambda: by_legacy_type(torch.ones(2, 3).t().view(-1)),
    ],
)
def test_a_test_of_the_exact_type_stops_a_views_copy(program):
    assert_explained(program, "view-copy", "exact type")


def test_a_type_that_is_shown_or_compared_with_other_classes_is_no_obstacle():
    def program(fixed):
        layer, source = nn.Linear(6, 1), torch.ones(2, 3).t()
        is_linear = type(layer) is nn.Linear
        title = f"{type(source)}"
        kind = layer.__class__.__name__
        bases = len(type(layer).__mro__)
        return (
            is_linear,
            title,
            kind,
            bases,
            layer(source.reshape(-1) if fixed else source.view(-1)),
        )

    assert_repaired(program, "view-copy")


def test_gradient_asked_for_under_another_name_keeps_the_state_attached():
    cell, x = safetorch.nn.GRUCell(2, 2), torch.ones(2)
    state = cell(x)
    state.sum().backward()
    assert torch_grad(cell(x, state).sum(), state, allow_unused=True)[0].any()
