"""The user's side of an operation: their line, their names for its values, and their variables."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice, takewhile
from types import BuiltinFunctionType, FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from safetorch._compat.bytecode import received
from safetorch._compat.layers import CALL_ENTRY, layers_in
from safetorch._compat.memory import has_own_memory
from safetorch._core.operand import Aspect, Operand, Origin, Unknown
from safetorch._core.place import MACHINERY, Place, outwards, owners, place_among, printable
from safetorch._core.row import Args, Kwargs
from safetorch._core.tensors import MOST_READ, bytes_needed, lies_in, plain, tensors_in
from safetorch._source.expressions import (
    Act,
    Expression,
    Program,
    act_at,
    is_opaque,
    program,
    spelling,
)
from safetorch._source.flow import Flow
from safetorch._source.handlers import guarded_by
from safetorch._source.liveness import assigned_with
from safetorch._source.origins import Site, inputs_of, origins, origins_in, subject_of
from safetorch._source.values import Method, Scope, is_a, torch_name

_LONGEST_NAME = 80
_TARGETS: dict[str, Callable[..., Expression]] = {
    "__setattr__": lambda owner, name: ast.Attribute(owner, name.value),
    "__setitem__": ast.Subscript,
}
_MOST_CALLERS = 64


def _is_machinery(frame: FrameType) -> bool:
    return owners[frame.f_code.co_filename] is MACHINERY


def _text(steps: Program, node: Expression) -> str:
    text = "" if node is None else spelling(steps.listing.code, node)
    # In brackets, the dots for a part that cannot be spelled would read as an Ellipsis.
    parts = ast.walk(node) if "..." in text else ()
    indices = (one for part in parts if type(part) is ast.Subscript for one in ast.walk(part.slice))
    is_lost = text == "..." or any(getattr(one, "id", "") == "..." for one in indices)
    return "" if is_lost else printable(text, _LONGEST_NAME)


def _made(flow: Flow, node: Expression, at: int) -> str:
    """What was last assigned to a variable above a step; any other expression itself."""
    if type(node) is ast.Name and not is_opaque(node):
        store = flow.last_store(node.id, at)
        node = None if store is None else flow.value_at(store)
    return _text(flow.program, node)


class Scene:
    """`spots` are the frames around the operation, innermost first, each with its instruction."""

    def __init__(
        self, spots: Iterable[tuple[Scope, int]], call: tuple[Args, Kwargs] | None = None
    ) -> None:
        self._spots, self._call = spots, call

    @classmethod
    def around(cls, frame: FrameType, args: Args, kwargs: Kwargs) -> Scene:
        """The scene of a call that is under way."""
        return cls(((Scope(f), f.f_lasti) for f in outwards(frame)), (args, kwargs))

    @cached_property
    def spots(self) -> list[tuple[Scope, int]]:
        return list(self._spots)

    @cached_property
    def frames(self) -> list[FrameType]:
        return [scope.frame for scope, _ in self.spots]

    @cached_property
    def inside(self) -> list[FrameType]:
        """The frames of torch that lie between the operation and whoever called into torch."""
        return list(takewhile(_is_machinery, self.frames))

    @cached_property
    def place(self) -> Place:
        return place_among([Place(scope.frame.f_code, offset) for scope, offset in self.spots])

    @cached_property
    def _front(self) -> tuple[Scope, Program, int]:
        scope, offset = self.spots[min(len(self.inside), len(self.spots) - 1)]
        steps = program(scope.frame.f_code)
        return scope, steps, steps.listing.running(offset)

    @cached_property
    def _act(self) -> Act:
        """What the user's line asks of torch. Its operands take the values that torch received."""
        scope, steps, at = self._front
        act = steps.acts.get(at) or Act("", ())
        entry = self.inside[-1] if self.inside else None
        if entry is None and self._call is None:
            return act
        args, kwargs = self._call if entry is None and self._call else received(entry)  # type: ignore[arg-type]
        nodes, name = list(act.operands), entry.f_code.co_name if entry else act.name
        if act.callee is not None:
            callee = scope[act.callee]
            if name == CALL_ENTRY and (callee is args[0] or type(callee) is Unknown):
                nodes.insert(0, act.callee)
            elif type(callee) in (Method, MethodType) and (
                not entry or name == act.callee.attr if type(act.callee) is ast.Attribute else False
            ):
                nodes.insert(0, act.callee.value)
            elif not torch_name(callee) or (entry and torch_name(callee) != name):
                return act  # as in map(layer, batches), torch was not called from here
        elif name != act.name:
            return act
        for node, value in zip(
            takewhile(lambda n: type(n) is not ast.Starred, nodes), args, strict=False
        ):
            self._pair(node, value)
        for keyword in act.keywords.keys() & kwargs.keys():
            self._pair(act.keywords[keyword], kwargs[keyword])
        return act._replace(operands=nodes[1:] if name == CALL_ENTRY else nodes)

    def _pair(self, node: Expression, value: Any) -> None:
        if type(node) is ast.Name and type(value) is tuple and is_a(self._front[0][node], Tensor):
            return  # torch has since wrapped its own parameter
        self._front[0].known[node] = value
        if (
            type(node) in (ast.Tuple, ast.List)
            and type(value) in (tuple, list)
            and len(value) == len(node.elts)
        ):
            for item, part in zip(node.elts, value, strict=True):
                if type(item) is not ast.Starred:
                    self._pair(item, part)

    @cached_property
    def _nodes(self) -> list[Expression]:
        act = self._act
        nodes = [*act.operands, *act.keywords.values()]
        if type(act.callee) is ast.Attribute and type(self._front[0][act.callee]) in (
            Method,
            MethodType,
        ):
            nodes.insert(0, act.callee.value)
        return [node.value if type(node) is ast.Starred else node for node in dict.fromkeys(nodes)]

    def _text(self, node: Expression) -> str:
        return _text(self._front[1], node)

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self._front[0])

    def operand(self, value: Any, role: str) -> Operand:
        """A value under the name that the user's line has for it, if it has one."""
        scope, _, at = self._front
        nodes = [*self._nodes, self._act.callee] if self._act.callee else list(self._nodes)
        for node in nodes:  # and the items of displays, and the ends of slices
            if plain(scope[node]) is plain(value):
                return Operand(value, role, self._text(node), partial(_made, self._flow, node, at))
            nodes += [item for item in getattr(node, "elts", ()) if type(item) is not ast.Starred]
        items = (item for node in self._nodes for item in getattr(node, "elts", ()))
        spread = [item.value for item in items if type(item) is ast.Starred]
        for node in spread + self._nodes if is_a(value, Tensor) else ():
            holder, text = scope[node], self._text(node)
            if type(holder) is PackedSequence and holder.data is value:
                return Operand(value, role, text)
            if type(holder) in (tuple, list) and text:
                for index, item in enumerate(holder):
                    if plain(item) is value:
                        return Operand(value, role, f"{Operand(holder, role, text)}[{index}]")
        return Operand(value, role)

    @cached_property
    def given(self) -> list[Operand]:
        """All that the user's line hands to torch."""
        return [self.operand(self._front[0][node], "argument") for node in self._nodes]

    @cached_property
    def callee(self) -> Operand:
        node = self._act.callee
        return Operand(None if node is None else self._front[0][node], "callee", self._text(node))

    def evaluate(self, text: str) -> Any:
        """The value of a part of the user's line."""
        with suppress(SyntaxError, ValueError):
            return self._front[0][ast.parse(text, mode="eval").body]
        return Unknown()

    def part(self, text: str) -> Operand:
        """The same, with its name and what made it."""
        return Operand(
            self.evaluate(text), "argument", text, lambda: "".join(self.lineage(text)[1:2])
        )

    def lineage(self, text: str) -> list[str]:
        """An expression, and those that made its variables in the same function, latest first."""
        queue = [(text, self._front[2])]
        for made, before in islice(queue, 16):
            for name in dict.fromkeys(re.findall(r"(?<![\w.])[^\W\d]\w*", made)):
                if (store := self._flow.last_store(name, before)) is not None:
                    queue.append((self._text(self._flow.value_at(store)), store))
        return [made for made, _ in queue[:16]]

    @cached_property
    def _parts(self) -> dict[str, Expression]:
        nodes = list(self._nodes)
        for node in islice(nodes, 32):
            nodes += [item for item in getattr(node, "elts", ()) if type(item) is not ast.Starred]
        return {text: node for node in nodes[:32] if (text := self._text(node))}

    @property
    def parts(self) -> list[Operand]:
        """What the user's line hands to torch, with the items of its displays."""
        return [Operand(self._front[0][n], "argument", text) for text, n in self._parts.items()]

    @cached_property
    def _site(self) -> Site:
        outer = (
            spot for spot in self.spots[len(self.inside) + 1 :] if not _is_machinery(spot[0].frame)
        )
        return Site(self._flow, self._front[2], self._front[2], list(islice(outer, _MOST_CALLERS)))

    def origins(self, one: Operand, aspect: Aspect) -> tuple[str, list[Origin]]:
        """The lines that made one of the `parts`; or, if this line did, the variable behind it."""
        node, site = self._parts[one.text], self._site
        if found := origins(site, node, aspect):
            return one.text, found
        subject = subject_of(site, node)
        return self._text(subject), origins(site, subject, aspect) if subject else []

    def inputs(self) -> list[Operand]:
        """The tensors and whole numbers that the `parts` name."""
        return inputs_of(self._site, ast.Tuple(list(self._parts.values())))

    def origins_of_layer(self, layer: Any, running: Iterable[Any]) -> list[Origin]:
        """The lines that built a layer, which is in what the line calls or in a running model."""
        called = self.callee.value
        for model in [called] * is_a(called, nn.Module) + [*running]:
            path = next((path for path, part in layers_in(model) if part is layer), None)
            if model is called and path is not None and re.fullmatch(r"[\d.]*", path):
                picks = tuple(map(int, filter(None, path.split("."))))
                if self._flow.is_settled(self._act.callee) and (
                    found := origins(self._site, self._act.callee, Aspect.TYPE, picks)
                ):
                    return found
            elif path and (found := origins_in(self._site, model, path)):
                return found
        return []

    def origins_of_attribute(self, owner: Any, name: str) -> list[Origin]:
        return origins_in(self._site, owner, name)

    def failed_on(self) -> Iterator[tuple[str, Any]]:
        """The variables and the attributes of `self` that the innermost step works with."""
        scope, offset = self.spots[0]
        act = act_at(scope.frame.f_code, offset) or Act("", ())
        for whole in filter(None, [*act.operands, *act.keywords.values(), act.callee]):
            for node in ast.walk(whole):
                if type(node) is ast.Attribute and getattr(node.value, "id", "") == "self":
                    yield node.attr, scope[node]
                elif type(node) is ast.Name and not is_opaque(node):
                    yield node.id, scope[node]

    def assigned_above(self, text: str) -> list[str]:
        """What the same function assigns to an attribute or an item, above the user's line."""
        _, steps, at = self._front
        return [
            self._text(act.operands[2])
            for step, act in steps.acts.items()
            if step < at
            and act.name in _TARGETS
            and self._text(_TARGETS[act.name](*act.operands[:2])) == text
        ]

    def is_settled(self, text: str) -> bool:
        """Has this variable, or the one that holds this attribute, had one value all along?"""
        node: Expression = ast.Name(name := re.sub(r"\W.*", "", text))
        node.names = [name]
        return self._flow.is_settled(node)

    def is_assigned_below(self, name: str) -> bool:
        """In a loop, the value may then come from there, and `lineage` would be wrong about it."""
        _, steps, at = self._front
        return any(store > at for store in steps.stores.get(name, ()))

    @property
    def error_to_come(self) -> type[Exception] | None:
        """For a fault that backward would meet: its error, if this same function calls that, so
        that a `try` around both owns it."""
        return (
            RuntimeError if {"backward", "grad"} & {*self._front[0].frame.f_code.co_names} else None
        )

    def line_without_grad(self) -> Place | None:
        """The line of the user's that runs in a no_grad block, which may have ended by now."""
        for scope, offset in (
            spot for spot in self.spots[:_MOST_CALLERS] if not _is_machinery(spot[0].frame)
        ):
            for context in guarded_by(scope.frame.f_code, offset)[1]:
                kind = scope[context.func] if type(context) is ast.Call else None
                if kind is torch.enable_grad or kind is torch.set_grad_enabled:
                    return None
                if kind is torch.no_grad or (kind is torch.inference_mode and not context.args):
                    return Place(scope.frame.f_code, offset)
        return None

    def assigns_jointly(self, tensors: Iterable[Tensor]) -> bool:
        """Does the statement assign this value twice, or write to this memory in another part?"""
        scope, offset = self.spots[0]
        nodes = assigned_with(scope.frame.f_code, offset)
        storages = [one.untyped_storage() for one in tensors if has_own_memory(one)]
        return nodes is None or any(
            type(other) is Unknown or any(lies_in(other, storage) for storage in storages)
            for other in map(scope.__getitem__, nodes)
        )

    def may_write_after(self, tensor: Tensor) -> bool:
        """Does the line, once it has got this operand, make a call that may write to a tensor?"""
        scope, nodes = self._front[0], self._nodes
        if self._act.name == "__setitem__":  # the value is worked out first
            target, index, value = self._act.operands
            nodes = [value, target, index]
        holds = (any(plain(one) is tensor for one in tensors_in(scope[node])) for node in nodes)
        first = next((at for at, found in enumerate(holds) if found), len(nodes))
        for call in (one for node in nodes[first + 1 :] for one in ast.walk(node)):
            if type(call) is ast.Call:
                callee = scope[call.func]
                is_known = type(callee) in (Method, BuiltinFunctionType) or torch_name(callee)
                if not is_known or re.search(r"_\(|\b(out|inplace)=", self._text(call)):
                    return True
        return False

    def discards_result(self) -> bool:
        _, steps, at = self._front
        return steps.listing.steps[at + 1].op == "POP_TOP"

    def variables(self) -> Iterator[tuple[str, Any]]:
        """Those of every frame that is not torch's, innermost first."""
        for scope, _ in self.spots:
            if not _is_machinery(scope.frame):
                yield from (
                    (name, value) for name, value in scope.variables.items() if name.isidentifier()
                )

    def may_read(self, tensor: Tensor) -> bool:
        """May its values be looked at? After the fact, only if that is cheap and runs nothing."""
        if tensor.is_meta:
            return False
        if self._call is not None:
            return True
        return (
            has_own_memory(tensor)
            and not tensor.is_mps  # waiting for it could use up an error that is still to come
            and tensor.numel() <= MOST_READ
            and bytes_needed(tensor) <= tensor.untyped_storage().nbytes()
        )
