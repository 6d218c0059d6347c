"""Write the stubs that let editors see torch through the swap: python tests/generate_stubs.py

Type checkers cannot follow a module's __getattr__, and `from torch import *` misses whatever torch
adds to __all__ at run time, so the names are spelled out. With --check, only compare.
"""

import importlib
import keyword
import sys
import textwrap
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "safetorch"
HEADER = """\
# Written by tests/generate_stubs.py. Other releases of torch lack some of these names.
# mypy: ignore-errors
# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
"""
STUBS = {
    "torch": "_torch_names.pyi",
    "torch.nn": "nn/__init__.pyi",
    "torch.nn.functional": "nn/functional.pyi",
    "torch.optim": "optim/__init__.pyi",
    "torch.optim.lr_scheduler": "optim/lr_scheduler.pyi",
    "torch.utils": "utils/__init__.pyi",
    "torch.utils.data": "utils/data.pyi",
}


def stub(module_name):
    names = []
    for name, value in sorted(vars(importlib.import_module(module_name)).items()):
        home = getattr(value, "__name__" if type(value) is type(sys) else "__module__", None)
        is_torchs = home is None or home.startswith("torch")
        if is_torchs and not keyword.iskeyword(name) and (name[0] != "_" or name == "__version__"):
            names.append(name)
    # A submodule with a stub of its own is ours; naming torch's here would hide that.
    own = [name for name in names if f"{module_name}.{name}" in STUBS and module_name != "torch"]
    pairs = ", ".join(f"{name}\0as\0{name}" for name in names if name not in own)
    body = textwrap.fill(
        pairs, 100, initial_indent="    ", subsequent_indent="    ", break_long_words=False
    )
    lines = [f"from . import {name} as {name}\n" for name in own]
    lines.append(f"from {module_name} import (\n{body}\n)\n".replace("\0", " "))
    return HEADER + "".join(lines)


if __name__ == "__main__":
    for module_name, file in STUBS.items():
        path, text = PACKAGE / file, stub(module_name)
        if "--check" not in sys.argv:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date")
