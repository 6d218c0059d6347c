"""The swap and patch(): what they change, and that nothing else can tell."""

import copy
import importlib
import inspect
import pickle
import pkgutil
import pydoc
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import bits, found, python
from torch import nn

import safetorch


def state_of_torch():
    owners = [
        torch,
        F,
        torch._C._nn,
        torch._VF,
        torch.Tensor,
        torch.UntypedStorage,
        nn.LSTM,
        torch.autograd,
    ]
    return [
        {
            name: (id(v), getattr(v, "__code__", None), dict(vars(v)))
            if type(v) is type(copy.copy)
            else id(v)
            for name, v in vars(owner).items()
        }
        for owner in owners
    ]


def test_patch_is_idempotent_silent_and_exactly_reversible():
    safetorch.patch(), safetorch.unpatch()  # lets torch finish its lazy imports
    before = state_of_torch()
    with warnings.catch_warnings(action="error"):
        with safetorch.patch():
            during = state_of_torch()
            with safetorch.patch():
                assert state_of_torch() == during != before
            assert safetorch.is_patched()
        safetorch.unpatch()
    assert not safetorch.is_patched()
    assert state_of_torch() == before


def test_guard_taken_during_a_patch_is_inert_after_it():
    with safetorch.patch():
        patched_stack, swapped_stack = torch.stack, safetorch.stack
    with pytest.raises(TypeError):
        patched_stack(iter([torch.ones(1)]))
    assert swapped_stack(iter([torch.ones(1)])).shape == (1, 1)


def test_references_taken_before_patch_are_guarded_and_pickle():
    loss, layer = F.cross_entropy, nn.GRU(1, 1)
    signature, pickled = inspect.signature(loss), pickle.dumps([loss, layer.__class__])
    safetorch.patch()
    loss(torch.ones(1, 2), torch.ones(1))
    layer(torch.ones(1, 1).double())
    assert found() == {("target-dtype", "repaired"), ("input-dtype", "repaired")}
    assert pickle.dumps([loss, layer.__class__]) == pickled
    assert inspect.signature(loss) == signature


def test_builtin_taken_before_patch_pickles():
    linear = F.linear
    safetorch.patch()
    data = pickle.dumps(linear)
    assert b"safetorch" not in data and pickle.loads(data) == linear


def test_attribute_of_a_tensor_still_hides_a_method(patched):
    image = torch.ones(1)
    image.mean = 0.5
    assert image.mean == 0.5


def test_compiled_function_survives_patch_and_unpatch():
    conv = nn.Conv1d(2, 2, 1)

    def forward(x):
        return torch.stack([F.mse_loss(conv(x), x)])

    x, compiled = torch.randn(1, 2, 3), torch.compile(forward, fullgraph=True, backend="eager")
    for switch in (safetorch.unpatch, safetorch.patch, safetorch.unpatch):
        switch()
        assert bits(compiled(x)) == bits(forward(x))


@pytest.mark.parametrize("way", ["patch", "swap"])
def test_compiled_graph_holds_torchs_own_functions(way):
    graphs, module = [], safetorch if way == "swap" else torch
    original = torch.stack
    if way == "patch":
        safetorch.patch()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    torch.compile(lambda x: module.stack([x, x]), backend=backend, fullgraph=True)(torch.ones(1))
    assert any(node.target is original for node in graphs[0].graph.nodes)


class Tagged(torch.Tensor):
    def view(self, *shape):
        return super().view(*shape) * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.Tensor.add_(x * 1, 1),
        lambda x: [method(-1) for method in (x.view, x.reshape)],
        lambda x: getattr(torch.Tensor, "mean")(x) + hasattr(x, "gather"),  # noqa: B009
        lambda x: (x * 1).__iadd__(1),
        pytest.param(
            lambda x: x.as_subclass(Tagged).view(-1) + 0,
            marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="old dynamo cannot"),
        ),
    ],
)
def test_method_forms_compile_to_the_same_graphs(function):
    def graphs():
        torch.compiler.reset()
        seen = []
        backend = lambda graph, _: seen.append(len(graph.graph.nodes)) or graph  # noqa: E731
        return bits(torch.compile(function, backend=backend)(torch.ones(2, 2))), seen

    expected = graphs()
    safetorch.patch()
    assert graphs() == expected


def test_dynamo_that_first_runs_under_patch_learns_torchs_own_functions():
    script = """
import safetorch, torch
original, targets = torch.stack, []
def backend(graph, inputs):
    targets.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
    return graph
for switch in (safetorch.patch, safetorch.unpatch):
    switch()
    torch.compiler.reset()
    torch.compile(lambda x: torch.stack([x, x]), backend=backend, fullgraph=True)(torch.ones(1))
    convert = lambda x: torch.from_numpy(x.numpy())
    torch.compile(convert, backend="eager", fullgraph=True)(torch.ones(1))
print([target is original for target in targets])
"""
    done = python("-c", script)
    assert done.stdout == "[True, True]\n", done.stderr


def test_the_swap_changes_nothing_in_torch():
    script = """
import torch, types
shadowed = torch.nn.parallel.data_parallel
before = [dict(vars(m)) for m in (torch, torch.nn, torch.nn.functional, torch.Tensor)]
import safetorch.nn.functional, safetorch.nn.parallel.data_parallel, safetorch.optim.lr_scheduler
from safetorch import *
from safetorch.nn import *
from builtins import all
from safetorch.nn.modules.rnn import GRU as Deep
assert GRU is Deep is safetorch.nn.GRU is not torch.nn.GRU and stack is safetorch.stack
assert torch.nn.parallel.data_parallel is shadowed
for old, m in zip(before, (torch, torch.nn, torch.nn.functional, torch.Tensor)):
    assert old.keys() == vars(m).keys() and all(vars(m)[k] is v for k, v in old.items()), m
"""
    assert python("-W", "error::UserWarning:safetorch", "-c", script).returncode == 0


@pytest.mark.parametrize(
    "name",
    [
        "optim",
        "utils.data.dataloader",
        "_C",
        "_C._nn",
        "backends.cudnn",
        "nn.init",
        "distributions.normal",
        "linalg",
    ],
)
def test_other_modules_are_torchs_own(name):
    assert importlib.import_module(f"safetorch.{name}") is sys.modules[f"torch.{name}"]


def test_missing_names_fail_as_in_torch():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("safetorch.nn.no_such_module")
    assert not hasattr(safetorch, "no_such_name")


def test_no_name_of_ours_shadows_one_of_torchs():
    ours = {module.name for module in pkgutil.iter_modules(safetorch.__path__)} - {
        "__main__",
        "nn",
        "optim",
        "utils",
    }
    ours |= {name for name in safetorch._mirror._own_dict(safetorch) if name[:2] != "__"}
    theirs = {*dir(torch), *(module.name for module in pkgutil.iter_modules(torch.__path__))}
    assert "patch" in ours and not ours & theirs
    assert safetorch.__version__ is torch.__version__


def test_replacing_a_guarded_name_through_the_swap_and_putting_it_back():
    original = F.linear
    with mock.patch.object(safetorch.nn.functional, "linear", lambda *_: 7):
        assert nn.Linear(1, 1)(0) == safetorch.nn.functional.linear() == 7
    assert F.linear is original


def test_swapped_layer_copies_with_its_guard_and_saves_without():
    class Mine(safetorch.nn.GRU):
        pass

    layer = safetorch.nn.GRU(1, 1)
    copy.deepcopy(layer)(torch.ones(1, 1).double())
    assert found() == {("input-dtype", "repaired")}
    assert type(pickle.loads(pickle.dumps(layer))) is nn.GRU
    assert pickle.loads(pickle.dumps(safetorch.nn.GRU)) is nn.GRU
    assert isinstance(nn.GRU(1, 1), safetorch.nn.GRU) and not isinstance(layer, Mine)
    assert Mine != nn.GRU == safetorch.nn.GRU


@pytest.mark.filterwarnings("ignore")
def test_swapped_cell_can_be_quantized():
    small = torch.ao.quantization.quantize_dynamic(nn.Sequential(safetorch.nn.GRUCell(4, 4)))
    assert "quantized" in type(small[0]).__module__


def test_help_and_dir_show_torch():
    assert "Concatenates a sequence" in pydoc.render_doc(safetorch.stack)
    assert "long short-term memory" in pydoc.render_doc(safetorch.nn.LSTM)
    assert safetorch.nn.LSTM.forward.__doc__ == nn.LSTM.forward.__doc__
    assert set(dir(torch)) < set(dir(safetorch)) and set(dir(F)) <= set(
        dir(safetorch.nn.functional)
    )


@pytest.mark.parametrize(
    "line, advice",
    [
        ("from torch import nn", "from safetorch import nn"),
        ("import torch.nn.functional as F", "from safetorch.nn import functional as F"),
        ("from torch.nn import LSTM", "from safetorch.nn import LSTM"),
        ("from torch import optim", None),
        ("from safetorch import nn", None),
    ],
)
def test_half_swapped_file_is_told_once(line, advice):
    source = f"import safetorch as torch\ntorch.ones(1)\n{line}\ntorch.zeros(1)\ntorch.rand(1)"
    with warnings.catch_warnings(record=True, action="always") as caught:
        exec(compile(source, line, "exec"), {})
    assert [advice in str(warning.message) for warning in caught] == [True] * bool(advice)


def test_half_swap_is_told_at_exit_if_no_name_was_read(tmp_path):
    files = {
        "layers": "import torch.nn as nn",
        "rebound": "import torch.utils.data",
        "whole": "from safetorch import nn",
    }
    for name, line in files.items():
        (tmp_path / f"{name}.py").write_text(f"import safetorch as torch\n{line}\n")
    told = python("-c", "import layers, rebound, whole", cwd=tmp_path).stderr
    assert "layers.py:1: UserWarning" in told and "from safetorch import nn" in told
    assert "rebound.py:1: UserWarning" in told and "binds plain torch again" in told
    assert "whole.py" not in told


def test_patch_loads_no_dynamo():
    script = "import sys, safetorch; safetorch.patch(); print('torch._dynamo' in sys.modules)"
    assert python("-c", script).stdout == "False\n"


def test_missing_private_apis_cost_features_and_never_the_import():
    script = """
import torch, warnings
del torch._C._storage_Use_Count, torch._C._autograd._get_sequence_nr, torch._C._DisableTorchDispatch
del torch._C._autograd.SavedTensor.register_hooks, torch._C._get_dispatch_mode
import safetorch
safetorch.patch()
print(torch.nn.GRU(1, 1)(torch.ones(1, 1).double())[0].dtype)
torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()
"""
    done = python("-c", script)
    assert done.stdout == "torch.float32\n"
    assert "safetorch [overwritten] this line" in done.stderr
