"""A handler in the calling function owns its error."""

import contextlib
import functools
import textwrap

import pytest
import torch
from support import found

import safetorch

ones = torch.ones


@pytest.mark.parametrize(
    "clause, owns",
    [
        ("except RuntimeError:", True),
        ("except:", True),
        ("except Exception as error:", True),
        ("except (KeyError, builtins.RuntimeError):", True),
        ("except KeyError:\n        pass\n    except RuntimeError:", True),
        pytest.param(f"except KeyError:\n        {'x.t(); ' * 99}\n    except:", True, id="far"),
        ("except KeyError:", False),
        ("except torch.OutOfMemoryError:", False),
        ("except safetorch.SafeTorchError:", False),
        ("finally:", False),
        ("finally:\n        try: x = 1 / 0\n        except Exception: pass", False),
        ("finally:\n        if x is not None: return", True),
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        "x.view(-1)",
        "[x.view(-1) for _ in 'a']",
        "with torch.no_grad(): x.view(-1)",
        "class Box: x.view(-1)",
    ],
)
def test_a_handler_in_the_same_function_owns_the_error(patched, clause, owns, body):
    names = {"torch": torch, "safetorch": safetorch, "builtins": __import__("builtins")}
    exec(f"def probe(x):\n    try:\n        {body}\n    {clause}\n        x = None", names)
    names["probe"](ones(2, 3).t())
    assert found() == (set() if owns else {("view-copy", "repaired")})


def test_suppress_is_a_handler_too(patched):
    x = ones(2, 3).t()
    with contextlib.suppress(KeyError, RuntimeError), torch.no_grad():
        x.view(-1)
    assert not found()
    with contextlib.suppress(KeyError):
        x.view(-1)
    assert found()


@pytest.mark.parametrize(
    "clause, owns",
    [
        ("except* RuntimeError:", True),
        ("except* KeyError:", False),
        ("except KINDS + (KeyError,):", True),
        ("except (*OTHERS, OSError):", False),
        ("except (*KINDS, OSError):", True),
        ("except kinds():", True),
    ],
)
def test_computed_handlers(patched, clause, owns):
    names = {"KINDS": (RuntimeError,), "OTHERS": (KeyError,), "kinds": lambda: RuntimeError}
    exec(f"def probe(x):\n    try:\n        x.view(-1)\n    {clause}\n        pass", names)
    names["probe"](ones(2, 3).t())
    assert found() == (set() if owns else {("view-copy", "repaired")})


@pytest.mark.parametrize(
    "block",
    [
        "with suppress(KIND) if x.dim() else nullcontext():",
        "own = None\nwith own or suppress(KIND):",
        "made = suppress(KIND)\nwith made if x.dim() else nullcontext():",
        "with (made := suppress(KIND)):",
        "quiet = partial(suppress, KIND)\nwith quiet():",
        "with ExitStack() as stack:\n    stack.enter_context(suppress(KIND))",
    ],
)
@pytest.mark.parametrize("kind", [RuntimeError, KeyError])
def test_suppress_in_other_words(patched, block, kind):
    names = vars(contextlib) | {"partial": functools.partial, "KIND": kind}
    exec("def f(x):\n" + textwrap.indent(f"{block}\n    return x.view(-1)", "    "), names)
    assert (names["f"](ones(2, 3).t()) is None) == (kind is RuntimeError)
