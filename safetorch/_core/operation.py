"""One operation of the user's, as a rule sees it."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from types import FrameType, GetSetDescriptorType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from safetorch._compat.bytecode import received, variables
from safetorch._compat.layers import CALL_ENTRY, layers_in, parameters_in
from safetorch._compat.lookup import RUN_BACKWARD
from safetorch._core.operand import Aspect, Operand, Origin, Unknown
from safetorch._core.place import Place
from safetorch._core.row import Kwargs, Row, Trait
from safetorch._core.tensors import plain, tensors_in


class Surroundings(Protocol):
    """What `_source.scene` reads from the frames around an operation."""

    @property
    def frames(self) -> list[FrameType]: ...
    @property
    def inside(self) -> list[FrameType]: ...
    @property
    def place(self) -> Place: ...
    @property
    def given(self) -> list[Operand]: ...
    @property
    def parts(self) -> list[Operand]: ...
    @property
    def callee(self) -> Operand: ...
    @property
    def error_to_come(self) -> type[Exception] | None: ...
    def operand(self, value: Any, role: str) -> Operand: ...
    def evaluate(self, text: str) -> Any: ...
    def part(self, text: str) -> Operand: ...
    def is_settled(self, text: str) -> bool: ...
    def is_assigned_below(self, name: str) -> bool: ...
    def line_without_grad(self) -> Place | None: ...
    def assigns_jointly(self, tensors: Iterable[Tensor]) -> bool: ...
    def may_write_after(self, tensor: Tensor) -> bool: ...
    def discards_result(self) -> bool: ...
    def lineage(self, text: str) -> list[str]: ...
    def origins(self, one: Operand, aspect: Aspect) -> tuple[str, list[Origin]]: ...
    def inputs(self) -> list[Operand]: ...
    def origins_of_layer(self, layer: Any, running: Iterable[Any]) -> list[Origin]: ...
    def origins_of_attribute(self, owner: Any, name: str) -> list[Origin]: ...
    def failed_on(self) -> Iterator[tuple[str, Any]]: ...
    def assigned_above(self, text: str) -> list[str]: ...
    def variables(self) -> Iterator[tuple[str, Any]]: ...
    def may_read(self, tensor: Tensor) -> bool: ...


def attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    """The first few of a plain object's own, read without running its code."""
    slots = (vars(kind).get("__dict__") for kind in type(value).__mro__)
    slot = next(filter(None, slots), None)
    is_plain = type(slot) is GetSetDescriptorType and not issubclass(type(value), (type, Tensor))
    return islice(slot.__get__(value).items() if slot and is_plain else (), 64)


class Operation:
    """What was called, its arguments by role, the error and the place. It cannot call again."""

    def __init__(
        self, row: Row, arguments: Kwargs, scene: Surroundings, error: BaseException | None
    ) -> None:
        arguments = {role: plain(value) for role, value in arguments.items()}
        self.row, self.arguments, self.scene = row, arguments, scene
        self.get: Callable[..., Any] = arguments.get
        self.kind = None if error is None else type(error)
        self.message = "" if error is None else str(error)

    def __getitem__(self, role: str) -> Operand:
        return self.scene.operand(self.get(role, Unknown()), role)

    def has(self, trait: Trait) -> bool:
        return trait in self.row.traits

    def numbers(self) -> list[int]:
        """Those in torch's message."""
        return [
            int(number)
            for number in re.findall(r"(?<![\w.])-?\d+(?![\dD])|(?<=\dx)\d+", self.message[:2000])
        ]

    def sizes(self) -> list[tuple[int, ...]]:
        """The shapes that torch's message gives in brackets."""
        found = re.findall(r"\[([-\d, ]*)\]", self.message[:2000])
        return [tuple(map(int, re.findall(r"-?\d+", one))) for one in found]

    def tensor(self, role: str) -> Tensor | None:
        value = self.get(role)
        value = value.data if isinstance(value, PackedSequence) else value
        return value if isinstance(value, Tensor) else None

    def tensors(self, *roles: str) -> Iterator[tuple[str, Tensor]]:
        """The tensors in these arguments, or in all, each with its argument's role."""
        for role in roles or self.arguments:
            value = self.get(role)
            for tensor in tensors_in(value.data if isinstance(value, PackedSequence) else value):
                yield role, plain(tensor)

    def read_only_tensors(self) -> Iterator[tuple[str, Tensor]]:
        written = ("out", "running_mean", "running_var", "input" if self.has(Trait.WRITES) else "")
        return ((role, tensor) for role, tensor in self.tensors() if role not in written)

    def named(self, tensors: Iterable[tuple[str, Any]]) -> list[Operand]:
        return [self.scene.operand(tensor, role) for role, tensor in islice(tensors, 16)]

    @property
    def operands(self) -> list[Operand]:
        """Its tensors, and the arguments that may have been tensors."""
        found: list[tuple[str, Any]] = []
        for role, value in self.arguments.items():
            items = value[:16] if type(value) in (list, tuple) else [value]
            found += [(role, item) for item in items if isinstance(item, (Tensor, Unknown))]
        return self.named(found)

    @property
    def data(self) -> Operand:
        """The tensor that it works on."""
        role = next((role for role in ("input", "data", "obj") if role in self.arguments), "")
        return self[role] if role else next(iter(self.operands), self["input"])

    @cached_property
    def layer(self) -> Any:
        """The layer that this is a call of, or the one of torch's whose forward made it."""
        forwards = (frame for frame in self.scene.inside if frame.f_code.co_name == "forward")
        selves = chain([self.get("self")], (variables(frame).get("self") for frame in forwards))
        return next((one for one in selves if issubclass(type(one), nn.Module)), None)

    def models(self) -> Iterator[Any]:
        """The modules whose code is running, outermost first."""
        for frame in reversed(self.scene.frames):
            if frame.f_code.co_varnames[:1] == ("self",):
                model = variables(frame).get("self")
                if issubclass(type(model), nn.Module):
                    yield model

    @property
    def model_input(self) -> tuple[Any, list[Tensor]]:
        """The outermost running module, and the first few tensors that it was called with."""
        entries = (
            frame for frame in reversed(self.scene.frames) if frame.f_code.co_name == CALL_ENTRY
        )
        model, *given = next((received(frame)[0] for frame in entries), [None])
        return model, [one for one in given[:8] if type(one) is Tensor and not one.is_nested]

    def models_in_sight(self) -> Iterator[tuple[str, Any]]:
        """The modules that variables hold, or plain objects such as a trainer, with their names."""
        for name, value in islice(self.scene.variables(), 500):
            held = [(name, value)] if issubclass(type(value), nn.Module) else []
            held = held or [(f"{name}.{key}", one) for key, one in attributes_of(value)]
            yield from (pair for pair in held if issubclass(type(pair[1]), nn.Module))

    def weights_in_sight(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters of the first few of those, each under every name that leads to it."""
        models = islice(self.models_in_sight(), 8)
        return (pair for name, model in models for pair in parameters_in(model, name))

    @property
    def title(self) -> str:
        """What the user knows this call as. A rule that must tell calls apart asks for a trait."""
        if self.layer is None:
            name = re.sub(r"^Tensor\.|(?<=\w)\.__(init|new)__$", "", self.row.name)
            if name.startswith("_") and name not in _SPOKEN:
                return f"{self.scene.callee:name}" if self.scene.callee.text else "this operation"
            return _SPOKEN.get(name, name)
        callee = self.scene.callee
        is_named = callee.value is self.layer and callee.text and not callee.text.endswith(")")
        return type(self.layer).__name__ + (f" {callee:name}" if is_named else "")

    @cached_property
    def full_title(self) -> str:
        """The title, with the layer's name in the outermost running model that holds it."""
        for model in self.models() if self.layer is not None else ():
            path = next((path for path, part in layers_in(model) if part is self.layer), "")
            if path:
                owner, callee = type(model).__name__, self.scene.callee
                if callee.value is not self.layer:
                    named = f" {callee:name}" if callee.value is model and callee.text else ""
                    return f"{self.title} '{path}' of {owner}{named}"
                return (
                    f"{self.title} of {owner}"
                    if callee.text == f"self.{path}"
                    else f"{self.title} ('{path}' of {owner})"
                )
        return self.title


_SPOKEN = {
    "__getitem__": "indexing",
    "__setitem__": "the assignment",
    "__matmul__": "`@`",
    "__and__": "`&`",
    "__or__": "`|`",
    RUN_BACKWARD.partition(":")[2]: "backward",
}
