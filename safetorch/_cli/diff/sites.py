"""Watching every execution of every call site, since an edit must be right for all of them."""

import importlib
import inspect
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from safetorch._cli.diff import aliases
from safetorch._compat.bytecode import by_identity
from safetorch._compat.disguise import is_detour
from safetorch._compat.layers import CALL_ENTRY, CALL_WITH_HOOKS, has_forward_hooks
from safetorch._compat.lookup import COMPILER
from safetorch._compat.memory import has_own_memory, unobserved
from safetorch._compat.tracing import SOURCE_READERS
from safetorch._core.failures import own_failure
from safetorch._core.finding import Finding
from safetorch._core.place import MACHINERY, USER, Place, outwards, owners
from safetorch._core.report import REPAIRED
from safetorch._core.row import Args, Kwargs, Trait
from safetorch._engine.call import Call, guards_by_code
from safetorch._rules.casts import method
from safetorch._rules.stack_items import AS_LIST, AS_TENSORS

Position = tuple[Any, ...]  # first line, last line, first column, last column
Path = tuple[int | str, ...]  # an argument (from the end, or by keyword), then an item of it
NONE, TUPLE, PACKED, DTYPE, ALLOCATED = "None", "tuple", "packed", "dtype", "allocated"
FUNCTIONAL = "functional"  # one with inplace=, of which only the first argument is recorded
_real = cache(os.path.realpath)  # one file can be imported under two spellings of its path


class Site:
    """All that is known of one expression in the user's source."""

    def __init__(self) -> None:
        self.executions = 0  # as a call that was understood
        self.codes: dict[int, CodeType] = {}  # that it has run in
        self.starts: list[tuple[Position, int]] = []  # where lines began in those, and how often
        self.callees: set[str] = set()  # row names, "layer", or "" for anything else
        self.parameters: set[tuple[str, ...]] = set()  # of callees that bind them by name
        self.counts: set[int] = set()  # of positional arguments
        # How often each argument had which traits. Most traits are edits that would do nothing.
        self.traits: defaultdict[Path, Counter[frozenset[str]]] = defaultdict(Counter)
        self.converted: Counter[tuple[Path, str]] = Counter()  # repairs, by argument and edit
        self.writes: set[aliases.Verdict] = set()
        self.findings: dict[str, tuple[Finding, Place]] = {}  # by rule
        self.requests: set[tuple[str, Path, str]] = set()  # rule, argument, edit
        self.uncertain: dict[str, str] = {}  # rules for which no edit would do, and why
        self.runs_python = False  # it calls code that is not torch's
        self.layer_writes = False  # a layer that it calls writes to one of the arguments
        self.has_torch = True  # is `torch` a global name there

    def allows(self, path: Path, code: str, but: str = "") -> bool:
        """Did every execution either get this very repair, or have no need of it?"""
        affected = sum(n for traits, n in self.traits[path].items() if not traits & {code, but})
        return affected == self.converted[path, code]

    def always(self, path: Path, *wanted: str) -> bool:
        return all(traits.intersection(wanted) for traits in self.traits[path])

    def ever(self, path: Path, wanted: str) -> bool:
        return any(wanted in traits for traits in self.traits[path])


def _traits(value: Any) -> frozenset[str]:
    if isinstance(value, PackedSequence):
        return _traits(value.data) | {PACKED}
    if isinstance(value, (list, tuple)):
        is_ready = all(isinstance(item, Tensor) for item in value)
        return frozenset({TUPLE, AS_LIST, *[AS_TENSORS] * is_ready})
    if not isinstance(value, Tensor):
        return frozenset({NONE} if value is None else {DTYPE} if type(value) is torch.dtype else ())
    traits = {"{}" + method(value.dtype), f"{{}}.to({str(value.device)!r})", "{}.clone()"}
    if value.is_cpu:
        traits.add("{}.cpu()")
    if not (value.requires_grad and torch.is_grad_enabled()):
        traits.add("{}.detach()")
    if has_own_memory(value) and value.is_contiguous():
        traits.add("{}.contiguous()")
        if value.untyped_storage().nbytes() == value.nbytes:
            traits.add(ALLOCATED)
    return frozenset(traits)


def _memory(value: Any) -> object:
    """Equal for a contiguous tensor and each reshaped view of all of it."""
    if not (isinstance(value, Tensor) and has_own_memory(value)):
        return None
    return (value.data_ptr(), value.numel(), value.dtype) if value.is_contiguous() else id(value)


def _paths(args: Args, kwargs: Kwargs) -> Iterator[tuple[Path, Any]]:
    keyed: list[Any] = [*zip(range(-len(args), 0), args, strict=True), *kwargs.items()]
    for key, value in keyed:
        yield (key,), value
        if type(value) in (tuple, list) and len(value) <= 8:
            yield from (((key, at), item) for at, item in enumerate(value))


@by_identity
def _positions(code: CodeType) -> list[Position]:
    return list(code.co_positions())


_HEARD = ("guard", "get_jit_def", "__init__", "_find_and_load")  # whoever calls them
_MOST_IDLE_LINES = 20_000  # of a function that has not called torch yet


class Observer:
    def __init__(self) -> None:
        self.sites: defaultdict[tuple[str, Position], Site] = defaultdict(Site)
        # By user frame, where each object stands among the arguments of the call it is making.
        self._current: dict[int, dict[object, list[tuple[Path, frozenset[str]]]]] = {}
        self._aliases = aliases.Search()
        self.complete = True
        self._lines: dict[int, tuple[Any, ...]] = {}  # code, counts by offset and counter, by id
        self._calls_torch: set[int] = set()
        self._dropped: set[int] = set()
        # The functions that were compiled or scripted, and so ran where no hook sees them.
        self.compiled: defaultdict[str, set[range]] = defaultdict(set)

    def start(self) -> None:
        threading.settrace(self._call)
        sys.settrace(self._call)

    def stop(self) -> None:
        self.complete &= sys.gettrace() == self._call  # a debugger may have taken its place
        sys.settrace(None)
        threading.settrace(None)
        for site in (site for site in list(self.sites.values()) if site.findings):
            starts: Counter[int] = Counter()
            for key, code in site.codes.items():
                starts.update(self._lines.get(key, (code, {}))[1])
                if key in self._dropped:
                    site.uncertain |= dict.fromkeys(
                        site.findings,
                        "its function ran long without torch, and was no longer watched",
                    )
                site.starts = [(_positions(code)[at // 2], starts[at]) for at in sorted(starts)]

    def _site(self, code: CodeType, offset: int) -> Site:
        site = self.sites[_real(code.co_filename), _positions(code)[max(offset, 0) // 2]]
        site.codes[id(code)] = code
        return site

    def _call(self, frame: FrameType, event: str, _: Any) -> Any:
        """Hears of every Python call, so torch's calls of itself must cost next to nothing."""
        code, caller = frame.f_code, frame.f_back
        owner = owners[code.co_filename]
        is_from_user = caller is not None and owners[caller.f_code.co_filename] is USER
        if owner is MACHINERY and not is_from_user and code.co_name not in _HEARD:
            return None
        if caller is not None and id(caller.f_code) not in self._dropped:
            guard = guards_by_code.get(id(code))
            writes = guard is not None and Trait.WRITES in guard.row.traits
            try:
                self._note_other_code(frame, caller)
                if writes or is_from_user:
                    with unobserved():
                        self._entered(frame, caller, writes)
            except Exception as error:  # an execution that was not understood permits no edit
                self._site(caller.f_code, caller.f_lasti).callees.add("")
                own_failure(error)
        return self._line_counter(code) if owner is USER and id(code) not in self._dropped else None

    def _line_counter(self, code: CodeType) -> Any:
        """Lines are counted too: a builtin, or `a += 1` on an array, is no call that we hear of."""
        if id(code) not in self._lines:
            counts: defaultdict[int, int] = defaultdict(int)

            def count(frame: FrameType, event: str, _: Any) -> Any:
                if event == "line":
                    counts[frame.f_lasti] += 1
                    if (
                        counts[frame.f_lasti] == _MOST_IDLE_LINES
                        and id(code) not in self._calls_torch
                    ):
                        self._dropped.add(id(code))
                        frame.f_trace_lines = False
                return frame.f_trace

            self._lines[id(code)] = code, counts, count
        return self._lines[id(code)][2]

    def _note_other_code(self, frame: FrameType, caller: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load" and frame.f_locals["name"] == COMPILER:
            # The first optimizer loads it. Inside this hook, its million calls go untraced.
            importlib.import_module(COMPILER)
        elif parameter := SOURCE_READERS.get(code.co_qualname):
            read = inspect.unwrap(frame.f_locals.get(parameter))  # type: ignore[arg-type]
            if isinstance(read := getattr(read, "__code__", read), CodeType):
                last = max(line or 0 for _, _, line in read.co_lines())
                self.compiled[_real(read.co_filename)].add(range(read.co_firstlineno, last + 1))
        elif owners[code.co_filename] is MACHINERY or code.co_filename == "<string>":
            return  # the latter is how our named tuples are made
        elif user := _calling_user(caller):
            self._site(user.f_code, user.f_lasti).runs_python = True
            if code.co_name == "forward":  # it may use the argument before a later layer fails
                self._current.pop(id(user), None)

    def _entered(self, frame: FrameType, caller: FrameType, writes: bool) -> None:
        if owners[caller.f_code.co_filename] is USER:
            self._called(frame, caller)
        if writes and (user := _calling_user(frame)) is not None:
            target = frame.f_locals["args"][0]
            paths = self._current.get(id(user), {}).get(id(target))
            site = self._site(user.f_code, user.f_lasti)
            verdict = self._aliases.verdict(site, target, user, paths[0][0]) if paths else None
            site.writes.add(verdict)
            site.layer_writes |= "layer" in site.callees and _memory(target) in self._current.get(
                id(user), ()
            )

    def _called(self, frame: FrameType, user: FrameType) -> None:
        code, site = frame.f_code, self._site(user.f_code, user.f_lasti)
        self._current.pop(id(user), None)
        guard = guards_by_code.get(id(code))
        module = frame.f_globals.get("__name__", "")
        if guard or code.co_name == CALL_ENTRY:
            args, kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
            site.callees.add(guard.row.name if guard else "layer")
        elif is_detour(code):
            site.parameters.add(names := code.co_varnames[: code.co_argcount])
            args, kwargs = (), {name: frame.f_locals[name] for name in names if name != "self"}
            site.callees.add("layer")
        elif module == "torch.nn.functional" and "inplace" in code.co_varnames:
            args, kwargs = (), {"input": frame.f_locals["input"]}
            site.parameters.add(("input",))
            site.callees.add(FUNCTIONAL)
        else:
            # Our descriptors, and finalizers, can run at any instruction.
            if not module.startswith(("safetorch.", "weakref")) and code.co_name != "__del__":
                site.callees.add("")
            return
        site.executions += 1
        self._calls_torch.add(id(user.f_code))
        site.counts.add(len(args))
        site.has_torch &= getattr(user.f_globals.get("torch"), "__name__", "").endswith("torch")
        where = self._current[id(user)] = defaultdict(list)
        for path, value in _paths(args, kwargs):
            traits = _traits(value)
            site.traits[path][traits] += 1
            where[id(value.data if PACKED in traits else value)].append((path, traits))
            if isinstance(memory := _memory(value), tuple):
                where[memory].append((path, traits))

    def found(
        self, rule: str, action: str, finding: Finding, place: Place, call: Call | None
    ) -> None:
        site = self._site(place.code, place.offset)
        site.findings.setdefault(rule, (finding, place))
        repair = finding.repair
        if place.library:
            site.uncertain[rule] = (
                f"the line to edit is in an installed package, at {place.library}; excuse it with"
                " --check --allow, or install it with pip install -e"
            )
            return
        if action != REPAIRED or repair is None or not (repair.edit or repair.converts):
            site.uncertain[rule] = (
                "the fix depends on what you meant"
                if action != REPAIRED
                else "there is no one edit for this repair"
            )
            return
        if repair.edit:
            site.requests.add((rule, (), repair.edit))
        if not repair.converts:
            return
        if call and _passes_hooks(call):
            site.uncertain[rule] = "a hook on the layer sees the input, and would see it converted"
        user = _calling_user(call.caller) if call else None
        where = self._current.get(id(user), {})
        for _, old, _, code in {(id(c.old), c.code): c for c in repair.changes}.values():
            # In Sequential(Flatten(), Linear()), what is converted is a view of the argument.
            paths = where.get(id(old)) or where.get(_memory(old), [])
            # One tensor in two arguments was converted once; two conversions could differ.
            if len({path[0] for path, _ in paths}) != 1:
                site.uncertain[rule] = (
                    "the tensor that was converted is not one argument of this line"
                )
            for path, traits in paths:
                site.converted[path, code or ALLOCATED] += code not in traits
                if code:
                    site.requests.add((rule, path, code))


def _passes_hooks(call: Call) -> bool:
    """A repair converts inside the layer. An edit would convert before its hooks see the input."""
    layers = (
        f.f_locals["self"]
        for f in call.operation.scene.inside
        if f.f_code.co_name == CALL_WITH_HOOKS
    )
    return any(map(has_forward_hooks, layers))


def _calling_user(frame: FrameType) -> FrameType | None:
    outer = next(
        (f for f in outwards(frame) if owners[f.f_code.co_filename] is not MACHINERY), None
    )
    return outer if outer and owners[outer.f_code.co_filename] is USER else None
