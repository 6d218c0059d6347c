"""A row of the table, and one call of it as the rules see it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from safetorch._finding import Change, Rule
from safetorch._place import MACHINERY, outwards, owners, printable
from safetorch._switch import Switch
from safetorch._tensors import tensors_in

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# A check runs before every call. It returns None, or a rule to consult before torch runs and a
# function to call with the result, or with FAILED; either may be None.
FAILED: Any = object()
Followup = tuple[Rule | None, Callable[[Any], None] | None]
Check = Callable[[Args, Kwargs], Followup | None]

# What torch does with a tensor that outruns its storage, and so what must be checked beforehand.
NO_DATA = ""  # it does not read the tensor
BLINDLY = "blindly"  # it crashes, or reads foreign memory
WARILY = "warily"  # it refuses a released storage itself, but not a shrunken one

_ALIASES = {"input": ("self", "x", "a", "x1"), "dim": ("axis",), "other": ("x2",)}


class Row(NamedTuple):
    path: str  # as pkgutil.resolve_name takes it
    rules: tuple[Rule, ...] = ()
    parameters: str = ""  # the positional ones; a Python function's are read from its code
    check: Check | None = None
    reads: str = NO_DATA
    writes: bool = False  # it writes to its first argument
    retries: bool = True  # a failed call has had no side effect yet
    swap: bool = False  # the swap guards it too

    @property
    def name(self) -> str:
        return self.path.partition(":")[2].removesuffix(".forward")

    @property
    def takes_self(self) -> bool:
        """Is the first argument a layer, an optimizer or a storage, and so no tensor?"""
        return "." in self.path.partition(":")[2] and ":Tensor." not in self.path


class Guard(NamedTuple):
    row: Row
    original: Callable[..., Any]
    run: Callable[..., Any]
    switch: Switch


class Call:
    def __init__(
        self, guard: Guard, args: Args, kwargs: Kwargs, caller: FrameType, error: Exception | None
    ) -> None:
        self.guard, self.row = guard, guard.row
        self.args, self.kwargs, self.caller = args, kwargs, caller
        self.kind = None if error is None else type(error)
        self.message = "" if error is None else str(error)
        self.parameters: Sequence[str] = guard.row.parameters.split()
        if not self.parameters and isinstance(guard.original, FunctionType):
            code = inspect.unwrap(guard.original).__code__
            self.parameters = code.co_varnames[: code.co_argcount]
        self.arguments = dict(zip(self.parameters, args, strict=False)) | kwargs

    def _spelling(self, name: str) -> str:
        if name in self.arguments:
            return name
        return next((a for a in _ALIASES.get(name, ()) if a in self.kwargs), name)

    def get(self, name: str, default: Any = None) -> Any:
        """An argument, however it was passed."""
        return self.arguments.get(self._spelling(name), default)

    def tensor(self, name: str) -> Tensor | None:
        value = self.get(name)
        value = value.data if isinstance(value, PackedSequence) else value
        return value if isinstance(value, Tensor) else None

    def tensors(self, *names: str) -> Iterator[tuple[str, Tensor]]:
        """The tensors in the named arguments, or in all, each with its argument's name."""
        for name in names or self.arguments:
            value = self.get(name)
            for tensor in tensors_in(value.data if isinstance(value, PackedSequence) else value):
                yield name, tensor

    def read_only_tensors(self) -> Iterator[tuple[str, Tensor]]:
        written = ("out", "running_mean", "running_var", "input" if self.row.writes else "")
        return ((name, tensor) for name, tensor in self.tensors() if name not in written)

    def rerun(self, changes: Sequence[Change]) -> Any:
        """Call again with converted copies of some arguments. The caller's stay as they are."""
        # One conversion per object, because attention takes another path when query is key.
        unique = {id(change.old): change for change in changes}
        new = {key: change.convert(change.old) for key, change in unique.items()}
        args, kwargs = list(self.args), dict(self.kwargs)
        for name in {self._spelling(change.parameter) for change in changes}:
            value = _substitute(self.arguments[name], new)
            if name in kwargs:
                kwargs[name] = value
            else:
                args[self.parameters.index(name)] = value
        return self.guard.run(*args, **kwargs)

    def torch_frames(self) -> Iterator[FrameType]:
        """The frames of torch that lie between this call and whoever called into torch."""
        for frame in outwards(self.caller):
            if owners[frame.f_code.co_filename] is not MACHINERY:
                return
            yield frame

    @property
    def layer(self) -> Any:
        """The layer that this is a call of, or the one of torch's whose forward made it."""
        if self.args and isinstance(self.args[0], nn.Module):
            return self.args[0]
        for frame in self.torch_frames():
            code = frame.f_code
            if code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
                return frame.f_locals["self"]
        return None

    @property
    def title(self) -> str:
        """What the user knows this call as."""
        layer = self.layer
        return self.row.name.removeprefix("Tensor.") if layer is None else type(layer).__name__

    def title_in_model(self) -> str:
        """The title, with the layer's name in the outermost running model that holds it."""
        layer = self.layer
        if layer is None:
            return self.title
        for frame in reversed(list(outwards(sys._getframe()))):
            model = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
            if isinstance(model, nn.Module) and model is not layer:
                for name, module in model.named_modules():
                    if module is layer:
                        return printable(f"{self.title} '{name}' of {type(model).__name__}")
        return self.title


def _substitute(value: Any, new: dict[int, Any]) -> Any:
    if id(value) in new:
        return new[id(value)]
    if isinstance(value, PackedSequence):
        return value._replace(data=_substitute(value.data, new))
    if isinstance(value, (list, tuple)):
        items = [new.get(id(item), item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
