"""The programs in cases/, under patch() and under the swap, in both modes."""

import contextlib
import itertools
import re
import sys
import types
import warnings

import pytest
import torch
from support import RESTORES, ROOT, bits, text_of

import safetorch

SERIAL = itertools.count()
CASES = sorted((ROOT / "tests" / "cases").glob("*/*.py"))


def load(path, swap=False):
    source = path.read_text()
    if swap:
        source = re.sub(r"(?m)^import torch$", "import safetorch as torch", source)
        source = re.sub(r"(?m)^import torch(\.[\w.]+ as )", r"import safetorch\1", source)
        source = re.sub(r"(?m)^from torch\b(?=[. ])", "from safetorch", source)
    name = f"{path.stem}_{next(SERIAL)}"  # dynamo remembers modules by name
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, str(path), "exec"), vars(module))
    return module


def run(path, fixed, swap=False):
    """The result or the error, and the text of the repair warnings."""
    safetorch.report(clear=True)
    if "torch._dynamo" in sys.modules and ("compile" in path.name or "export" in path.name):
        torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            module = load(path, swap)
            torch.manual_seed(0)
            outcome = bits(module.main(fixed))
        except Exception as error:
            outcome = error
    repairs = [w for w in caught if w.category is safetorch.RepairWarning]
    return outcome, "\n".join(f"{w.filename}:{w.lineno}: {w.message}" for w in repairs)


def assert_names_the_fault(path, case, text):
    lines = enumerate(path.read_text().splitlines(), 1)
    places = [rf"{path.name}:{number}\b" for number, line in lines if line.endswith("# fault")]
    for pattern in places + getattr(case, "MENTIONS", []):
        assert re.search(pattern, text, re.I), text


@pytest.mark.parametrize("way", ["patch", "swap"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_case(path, way):
    oracle, _ = run(path, fixed=True)
    if isinstance(oracle, Exception):
        assert not torch.__version__.startswith("2.13"), oracle
        pytest.skip("plain torch of this release cannot run it")
    case, swap = load(path), way == "swap"
    survivable = case.EXPECT != "untouched" and not re.search("crash|silent", case.ERROR)
    plain = run(path, fixed=False)[0] if survivable else None
    if not swap:
        safetorch.patch()
    for mode in (contextlib.nullcontext, safetorch.strict):
        with mode():
            assert run(path, fixed=True, swap=swap) == (oracle, "")
    if case.EXPECT == "untouched" or (survivable and not isinstance(plain, Exception)):
        return
    outcome, repairs = run(path, fixed=False, swap=swap)
    failed = isinstance(outcome, Exception)
    expect = case.EXPECT
    if expect == "repair" and path.parent.name == "autograd" and not RESTORES:
        expect = "explain"
    if swap and not case.SWAP:
        assert failed or outcome == oracle
    elif expect == "never-wrong":
        assert "safetorch" in text_of(outcome) if failed else outcome == oracle
    elif expect == "explain":
        assert_names_the_fault(path, case, text_of(outcome))
        if survivable:
            assert (type(outcome), str(outcome)) == (type(plain), str(plain))
    else:
        assert outcome == oracle
        assert_names_the_fault(path, case, repairs)
        with safetorch.strict():
            error, _ = run(path, fixed=False, swap=swap)
        assert isinstance(error, safetorch.SafeTorchError)
        assert plain is None or isinstance(error, type(plain))
        assert_names_the_fault(path, case, str(error))
