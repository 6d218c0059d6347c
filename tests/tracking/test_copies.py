"""The copy that stands in for a forbidden view never loses a write."""

import copy
import pickle
import sys
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import assert_repaired, bits, found, needs_restore, run_as_script

import safetorch
from safetorch._compat.memory import COUNTS_HOLDERS
from safetorch._core.tensors import Proxy

pytestmark = pytest.mark.usefixtures("patched")

EXTENSION = torch.library.Library("safetorch_tests", "FRAGMENT")
EXTENSION.define("fill(Tensor x) -> ()")
EXTENSION.impl("fill", lambda x: x.numpy().fill(9), "CPU")  # as C++ does, it moves no version

WRITES = {
    "method": lambda flat: flat.zero_(),
    "operator": lambda flat: flat.__iadd__(1),
    "item": lambda flat: flat.__setitem__(0, 9),
    "out": lambda flat: torch.ones(6, out=flat),
    "data": lambda flat: flat.data.mul_(2),
    "detach": lambda flat: flat.detach().mul_(2),
    "view of it": lambda flat: flat.view(2, 3).t()[0].fill_(9),
    "chunk": lambda flat: flat.chunk(2)[1].fill_(9),
    "iteration": lambda flat: [item.fill_(9) for item in flat],
    "numpy": lambda flat: flat.numpy().fill(9),
    "asarray": lambda flat: np.asarray(flat).fill(9),
    "copy": lambda flat: copy.copy(flat).zero_(),
    "as_subclass": lambda flat: flat.as_subclass(torch.Tensor).zero_(),
    "statistics": lambda flat: torch.nn.functional.batch_norm(
        torch.ones(2, 6), flat, torch.ones(6), training=True
    ),
    "apply_": lambda flat: flat.apply_(lambda value: value + 1),
    "init": lambda flat: torch.nn.init.normal_(flat),
    "foreach": lambda flat: torch._foreach_add_([flat], 1),
    "a transform's output": lambda flat: torch.func.vjp(lambda _: flat[:], torch.ones(2))[
        0
    ].zero_(),
    "set_ as an operator": lambda flat: torch.ops.aten.set_.source_Tensor(
        torch.ones(1), flat
    ).zero_(),
    "scales": lambda flat: torch.quantize_per_channel(
        torch.ones(6), flat, torch.zeros(6), 0, torch.quint8
    ),
    "another process": lambda flat: pickle.loads(ForkingPickler.dumps(flat)).zero_(),
    "an extension's operator": lambda flat: torch.ops.safetorch_tests.fill(flat),
}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_write_to_the_copy_raises(write, context):
    with context():
        source = torch.arange(1.0, 7).view(3, 2).t()
        with pytest.raises(safetorch.SafeTorchError, match="view-copy"):
            WRITES[write](source.view(-1))
    assert source.t().flatten().tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older collectives bypass subclasses")
def test_collective_on_the_copy_raises():
    source = torch.ones(2, 3).t()
    with pytest.raises(safetorch.SafeTorchError, match="all_reduce"):
        torch.distributed.all_reduce(source.view(-1))


@pytest.mark.parametrize("how", ["method", "data", "numpy"])
def test_read_after_the_source_changed_raises(how):
    array = np.zeros((2, 3), dtype=np.float32)
    source = torch.from_numpy(array).t()
    flat = source.view(-1)
    {"method": source.add_, "data": source.data.add_, "numpy": array.fill}[how](1)
    del source
    with pytest.raises(safetorch.SafeTorchError, match="no longer agree"):
        flat.sum()


@pytest.mark.skipif(not COUNTS_HOLDERS, reason="this torch cannot count holders")
def test_write_is_allowed_once_nothing_can_see_the_source():
    def program(fixed):
        weight = torch.randn(2, 3, requires_grad=True)
        flat = (weight * 2).t().reshape(-1) if fixed else (weight * 2).t().view(-1)
        flat.relu_().sum().backward()
        return flat, isinstance(flat, Proxy), flat.detach().numpy().tolist(), weight.grad

    safetorch.unpatch()
    assert_repaired(program, "view-copy")


def test_the_copy_passes_for_a_plain_tensor():
    source = torch.tensor([[1.0, float("nan")], [3, 4]]).t()
    flat, expected = source.view(-1), source.reshape(-1)
    assert repr(flat) == repr(expected)
    assert b"safetorch" not in pickle.dumps(flat)
    for derived in (flat * 1, copy.deepcopy(flat), pickle.loads(pickle.dumps(flat))):
        assert not isinstance(derived, Proxy) and not vars(derived)
        assert bits(derived) == bits(expected)
    assert flat.unsqueeze_(0).shape == (1, 4)


def test_shrunken_source_is_not_copied():
    source = torch.ones(4, 4).t()
    source.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="has been shrunk"):
        source.view(-1)
    assert found() == {("storage", "explained")}


@needs_restore
def test_saved_copy_does_not_mistake_a_restoration_for_a_write():
    source = torch.ones(2, 3, requires_grad=True).exp().add_(1).t()
    source.view(-1).square().sum().backward()
    assert found() == {("overwritten", "repaired"), ("view-copy", "repaired")}


class Columns(torch.utils.data.Dataset):
    table = torch.arange(24.0).view(2, 3, 4)

    def __len__(self):
        return 2

    def __getitem__(self, at):
        return self.table[at].t().view(-1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a forked worker")
def test_copies_are_collated_in_a_worker():
    loader = torch.utils.data.DataLoader(
        Columns(), 2, num_workers=1, multiprocessing_context="fork"
    )
    assert bits(list(loader)) == bits([Columns.table.mT.reshape(2, -1)])


def test_write_to_a_copy_that_a_custom_function_has_saved(patched):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

    source = (torch.ones(2, 2, requires_grad=True) + 0).t()
    flat = source.view(-1)
    squares = Square.apply(flat)
    del source
    with pytest.raises(safetorch.SafeTorchError, match="what else holds it"):
        flat += 10
    assert squares.tolist() == [1] * 4


def test_custom_function_that_returns_the_copy_keeps_the_repair():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def program(fixed):
        weight = torch.randn(2, 3, requires_grad=True)
        source = weight.exp().t()
        flat = source.reshape(-1) if fixed else source.view(-1)
        (flat.sum() + Reverse.apply(flat).square().sum()).backward()
        return weight.grad

    assert_repaired(program, "view-copy")


def test_copy_is_saved_without_its_source(patched, tmp_path):
    source = torch.arange(6.0).view(3, 2).t()
    torch.save({"flat": source.view(-1), "other": torch.ones(2)}, tmp_path / "file")
    assert torch.equal(torch.load(tmp_path / "file")["flat"], source.reshape(-1))


def test_complex_view_of_a_copy_is_tied_to_the_first_source():
    source = torch.arange(8.0).view(2, 4).t()
    pairs = torch.view_as_complex(source.view(2, 4).t())
    with pytest.raises(safetorch.SafeTorchError, match="wrote to the copy"):
        pairs.mul_(2)


def test_source_whose_storage_is_released_is_not_read():
    source = torch.ones(300, 400)
    flat = source.t().view(-1)
    source.untyped_storage().resize_(0)
    with pytest.raises(safetorch.SafeTorchError, match="has been released"):
        flat.sum()


HANDLERS = {
    "try:\n    write()\nexcept Exception:\n    pass": True,
    "try:\n    write()\nexcept RuntimeError as error:\n    assert 'memory' in str(error)": True,
    "with suppress(RuntimeError):\n    write()": True,
    "try:\n    write()\nexcept safetorch.SafeTorchError:\n    pass": False,
    "with raises(RuntimeError):\n    write()": False,
    "def f():\n    try:\n        write()\n    except Exception:\n        raise\n"
    "with raises(RuntimeError):\n    f()": False,
}


@pytest.mark.parametrize("source", HANDLERS)
def test_a_refusal_that_a_handler_may_drop_is_printed_once(source, capsys):
    for _ in range(2):
        whole = torch.ones(2, 3)
        names = {"suppress": suppress, "raises": pytest.raises, "safetorch": safetorch}
        run_as_script(source, write=whole.t().view(-1).zero_, **names)
    printed = capsys.readouterr().err
    assert printed.count("safetorch [view-copy]") == HANDLERS[source]
    assert ("the handler around script.py:2" in printed) == HANDLERS[source]


def test_a_refusal_that_numpy_drops_is_printed(capsys):
    whole = torch.ones(2, 3)
    flat = whole.t().view(-1)
    whole.mul_(2)
    np.array_equal(flat, [2] * 6)
    assert "no longer agree" in capsys.readouterr().err


def test_a_write_to_the_copy_raises_inside_off_too():
    whole = torch.ones(2, 3)
    flat = whole.t().view(-1)
    with safetorch.off(), pytest.raises(safetorch.SafeTorchError, match="wrote to the copy"):
        flat.zero_()
