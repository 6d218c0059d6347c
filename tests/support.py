import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import safetorch
from safetorch._compat.autograd import SEES_SAVED_TENSORS
from safetorch._compat.memory import COUNTS_HOLDERS

ROOT = Path(__file__).parent.parent
INSTALLED = os.environ.get("SAFETORCH_TEST_INSTALLED")  # child processes then use the wheel
RESTORES = SEES_SAVED_TENSORS and COUNTS_HOLDERS
needs_restore = pytest.mark.skipif(not RESTORES, reason="this torch cannot restore saved tensors")


def bits(value):
    """Plain data that is equal only when every bit is."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg().cpu()
        flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
        return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [bits(item) for item in value]
    return repr(value)


def found():
    return {(entry["rule"], entry["action"]) for entry in safetorch.report()}


def text_of(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def run_as_script(source, **given):
    """Its globals. It gets a thread of its own, since a caller could read any of them."""
    names = {"__name__": "__main__", "__file__": "script.py", **given}
    with ThreadPoolExecutor() as alone:
        alone.submit(exec, compile(source, "script.py", "exec"), names).result()
    return names


def seeded(program, *args):
    torch.manual_seed(0)
    return bits([program(*args), torch.rand(1)])


def assert_repaired(program, rule):
    """program(fixed=False) under patch() equals program(fixed=True) on plain torch."""
    expected = seeded(program, True)
    with safetorch.patch():
        assert seeded(program, True) == expected
        assert not found()
        assert seeded(program, False) == expected
        assert found() == {(rule, "repaired")}
        with safetorch.strict(), pytest.raises(safetorch.SafeTorchError, match=rule):
            seeded(program, False)


def assert_explained(program, rule, *words):
    """program() raises torch's own error, with a note from `rule`."""
    with pytest.raises(Exception) as plain:
        seeded(program)
    with safetorch.patch(), pytest.raises(plain.type) as guarded:
        seeded(program)
    assert (guarded.type, str(guarded.value)) == (plain.type, str(plain.value))
    notes = "\n".join(guarded.value.__notes__)
    for word in (f"safetorch [{rule}]", *words):
        assert word in notes
    return notes


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def python(*args, cwd=None, stdin=None, **environment):
    """Run python with the safetorch under test."""
    path = str(Path(safetorch.__file__).parent.parent)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | ({} if INSTALLED else {"PYTHONPATH": path})
    env |= environment
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, timeout=150
    )


class Complains(TorchFunctionMode):
    """Stands in for kernels that no CPU build has."""

    def __init__(self, name, message, when):
        super().__init__()
        self.name, self.message, self.when = name, message, when

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == self.name and self.when(args):
            raise RuntimeError(self.message)
        return func(*args, **(kwargs or {}))


# Where the package is not installed, its entry point is not either.
PLUGIN = (
    [] if entry_points(group="pytest11", name="safetorch") else ["-p", "safetorch._pytest_plugin"]
)
