"""Who else would see a write. Old values are kept only if nobody would.

torch's version check stops a program for the sake of saved tensors, and so protects every other
reader of that memory too. The out-of-place fix gives all of them the old values; restoring gives
them to saved tensors alone. The two agree only if there is no other reader, so before a write:

1. Variables of running functions count if they are read again (`_source.liveness`).
2. Any other reference from Python counts, wherever it is (`references`).
3. Holders that only C++ knows are counted. At backward, `timeline` must find that many among
   the saved tensors, each under the version check.
"""

import ast
import gc
import inspect
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetorch._compat.autograd import reads_saved_slots
from safetorch._compat.bytecode import bundles, variables
from safetorch._compat.layers import parameters_in
from safetorch._compat.memory import (
    address,
    has_assigned_gradient,
    has_gradient_state,
    has_hooks,
    has_own_memory,
    is_learning_leaf,
    root_of,
    storage_holders,
    use_count,
)
from safetorch._core.place import MACHINERY, PACKAGE, USER, Place, caller, outwards, owners
from safetorch._core.tensors import (
    PLAIN,
    Geometry,
    items_of,
    lies_in,
    overlap,
    overlaps_itself,
    tensors_in,
)
from safetorch._source import telltales
from safetorch._source.expressions import Expression, act_at, way_to
from safetorch._source.handlers import may_survive_an_error
from safetorch._source.liveness import (
    is_argument,
    is_captured,
    is_read_after,
    read_in_functions,
    rebinds,
    waiting,
    written_through,
)
from safetorch._source.sight import is_in_sight
from safetorch._source.values import Scope, has_setter, is_a, is_immutable, takes_items
from safetorch._tracking.graph import is_hooked_view, saved_results
from safetorch._tracking.heap import holder_of
from safetorch._tracking.references import Variable, counts_vary, uncounted
from safetorch._tracking.sweep import Aliases, Sweep, maker_of

_FEW = 256  # unnamed holders; with more, as when a buffer is filled row by row, none is looked for
FROZEN_AT_START = 1000  # some releases of Python freeze a few hundred objects of their own
_UNNAMED = "something else that holds it, such as a list or an attribute"
_verdicts: dict[tuple[Any, ...], tuple[str, Any]] = {}


class Account(NamedTuple):
    reader: str = ""  # who else would see the write
    is_saved: bool = True  # may a graph hold this memory at all?
    unnamed: int = 0  # how many tensors share the memory without being in a variable
    named: frozenset[int] = frozenset()  # the addresses of the others
    searched: bool = True  # is it known that Python holds none of the unnamed ones?
    has_neighbour: bool = False  # does Python hold a view of another part of the memory?
    uses: int = 0  # the references from C++ to the named ones, other than from one another
    is_adopted: bool = False  # may it be a detach() of something older than any search has seen?
    unfound: int = 0  # the unnamed ones that Python was not seen to hold
    shared: tuple[tuple[int, int], ...] = ()  # as in `Aliases`: one holder may be a .grad's owner


def _variables(frames: list[FrameType], storage: torch.UntypedStorage) -> list[Variable]:
    found = []
    for frame in frames:
        scope = variables(frame)
        found += [
            Variable(frame, name, value)
            for name, value in scope.items()
            if type(value) in PLAIN and lies_in(value, storage)
        ]
        for name in bundles(frame.f_code):
            if type(bundle := scope.get(name)) in (tuple, dict):
                found += [
                    Variable(frame, name, item, bundle)
                    for item in items_of(bundle)
                    if lies_in(item, storage)
                ]
    return found


def _waits(frame: FrameType, name: str) -> bool:
    return any(name in slot.names for slot in waiting(frame.f_code, frame.f_lasti))


def _layers_among(frames: list[FrameType]) -> int:
    return sum(frame.f_code.co_name == "forward" for frame in frames)


def _is_a_script(frame: FrameType) -> bool:
    """Is its code all that will read these globals? An editor's console sets __file__ too."""
    names = frame.f_globals
    return (
        (names.get("__name__"), names.get("__file__")) == ("__main__", frame.f_code.co_filename)
        and frame.f_locals is names  # and no class body
        and not (sys.flags.inspect or hasattr(sys, "ps1"))
        and all(owners[one.f_code.co_filename] is not USER for one in outwards(frame.f_back))
    )


def _is_read(variable: Variable, inside: list[FrameType], reshaped: bool) -> bool:
    """`inside` are its frame and those that it has led to."""
    frame, name = variable.frame, variable.name
    code, offset = frame.f_code, frame.f_lasti
    # A function may read a global or a closure's variable at any time, even during this call.
    is_global = not code.co_flags & inspect.CO_OPTIMIZED
    is_shared = name in read_in_functions(code) if is_global else is_captured(code, name)
    is_shared = is_shared or is_in_sight(inside, telltales.reads_frames)
    if _waits(frame, name) or (is_shared and owners[code.co_filename] is not MACHINERY):
        return True
    if is_global and is_in_sight(inside, telltales.reads_globals):
        return True
    is_script = is_global and _is_a_script(frame)
    if name in rebinds(code, offset) and not may_survive_an_error(frame):
        # In a notebook, a function from another cell may run before the call has returned.
        is_one_layer = not any(_users(inside[:-1])) and _layers_among(inside) < 2
        return is_global and not (is_script or is_one_layer)
    if is_global and not is_script:
        return True
    return is_read_after(code, offset, name, reshaped)


def _written(scope: Scope, storage: torch.UntypedStorage, may_chain: bool) -> Expression:
    """The expression for the tensor that a statement writes to: `hs[0]` in `hs[0][1] = 0`."""
    nodes = written_through(scope.frame.f_code, scope.frame.f_lasti, may_chain)
    return next((node for node in nodes if lies_in(scope[node], storage)), None)


def is_written_through_a_copy(frame: FrameType, target: Tensor) -> bool:
    """As in `x.flatten()[0] = 0`, in a run where flatten() copies."""
    writer = _writer(list(outwards(frame)))
    nodes = written_through(writer.f_code, writer.f_lasti, True)
    has_call = any(type(node) is ast.Call for node in nodes)
    return has_call and _written(Scope(writer), target.untyped_storage(), True) is None


def assignable(writer: FrameType, target: Tensor) -> tuple[Expression, Tensor]:
    """What a fix can assign the written tensor's clone to, if anything, and the tensor cloned."""
    if owners[writer.f_code.co_filename] is MACHINERY:
        return None, target
    scope = Scope(writer)
    node = _written(scope, target.untyped_storage(), True)
    act = act_at(writer.f_code, writer.f_lasti)
    owner = act and getattr(act.callee, "value", None)  # of a method whose result is used
    if node is None and type(owner) is ast.Name and scope[owner] is target:
        node = owner
    is_item = type(node) in (ast.Attribute, ast.Subscript) and takes_items(scope[node.value])
    is_item = is_item and not has_setter(scope[node.value], getattr(node, "attr", ""))
    return node if is_item or type(node) is ast.Name else None, scope[node] if node else target


def _own(
    writer: FrameType, inside: list[FrameType], storage: torch.UntypedStorage
) -> tuple[str, Any, int]:
    """The variable or the container that the statement writes through, which the fix rebinds;
    and the id of the tensor in such a container."""
    if _layers_among(inside) > 1:
        return "", None, 0  # a container of layers is called for its result, and not for this write
    scope = Scope(writer)
    node = _written(scope, storage, not inside)
    if type(node) is ast.Attribute and _is_inherited(scope[node.value], node.attr, scope[node]):
        return "", None, 0  # an assignment would leave the class's attribute as it is
    if node is None or type(node) is ast.Call:
        return "", None, 0
    if type(node) is not ast.Name:
        if has_setter(scope[node.value], getattr(node, "attr", "")):
            return "", None, 0  # it may read the old value, which the fix leaves as it was
        outer = getattr(node.value, "value", None)
        if is_immutable(scope[node.value]) and outer and is_immutable(scope[outer]):
            return "", None, 0  # the fix would replace both, and others may hold the outer one
        return "", scope[node.value], 0 if is_a(scope[node.value], Tensor) else id(scope[node])
    code = writer.f_code
    if node.id in code.co_varnames + code.co_cellvars + code.co_freevars:
        return node.id, None, 0
    if not code.co_flags & inspect.CO_OPTIMIZED and writer.f_locals is not writer.f_globals:
        return "", None, 0  # in a class body, the fix would bind a new name beside the global
    is_running = any(f.f_locals is writer.f_globals for f in _modules(writer))
    return node.id, writer.f_globals, 0 if is_running else id(scope[node])


def _is_inherited(owner: Any, name: str, value: Any) -> bool:
    kinds = owner.__mro__[1:] if is_a(owner, type) else type(owner).__mro__
    return any(vars(kind).get(name) is value for kind in kinds)


def _modules(frame: FrameType) -> Iterator[FrameType]:
    return (one for one in outwards(frame) if not one.f_code.co_flags & inspect.CO_OPTIMIZED)


def account_for(
    target: Tensor,
    region: Geometry,
    operands: Sequence[Any],
    sweep: Sweep,
    reshapes: bool,
    names_holder: bool = True,
    only_if_saved: bool = False,
) -> Account:
    """Call this from a guard, just before it writes to `region` of `target`.

    To name a holder that is no variable takes a search of the heap.
    """
    storage, root = target.untyped_storage(), root_of(target)
    frames = _frames()
    found = _variables(frames, storage)
    known = {id(t): t for t in (target, root, *(v.tensor for v in found))}
    known |= {id(one): one for one in operands if lies_in(one, storage)}
    views = [t for t in known.values() if t is not root and root_of(t) is root]
    # detach() and .data make a tensor that may have a version counter of its own.
    strangers = [t for t in known.values() if root_of(t) is not root and use_count(t) > 1]
    unnamed = storage_holders(target) - len(known) + len(strangers)
    saves_itself = any(lies_in(one, storage) for one in operands)
    uses = sum(use_count(t) - 1 for t in (root, *views)) - len(views)
    is_saved = bool(unnamed or saves_itself or uses)
    if only_if_saved and not is_saved:
        return Account(is_saved=False)
    named = frozenset(map(address, (root, *views)))
    searched, aliases = unnamed <= _FEW, Aliases([])
    if searched and unnamed > saved_results(root):
        is_held = root is target or any(v.tensor is root for v in found)
        swept = sweep.aliases(root, known, region, is_held, unnamed)
        searched, aliases, swept = swept is not None, swept or aliases, None
    if aliases.has_subclass:
        return Account("a tensor subclass that shares its memory", is_saved)
    if aliases.is_unchecked:
        return Account("an alias that the version check does not cover, such as .data", is_saved)
    known |= {id(one): one for one in aliases.in_python}
    unfound, shared = unnamed - len(aliases.in_python), aliases.shared
    del aliases  # whose references would be counted
    if reader := _reader_in_code(frames, root):
        return Account(reader, is_saved)
    sees_base = is_in_sight(frames, telltales.reaches_a_base)
    seeing = [t for t in known.values() if sees_base or overlap(Geometry.of(t), region)]
    if reader := _hidden_reader(target, operands, list(known.values()), seeing):
        return Account(reader, is_saved)
    may_be_gradient = bool(strangers or ((uses or unfound) and not root.requires_grad))
    if may_be_gradient and _is_a_gradient(frames, root):
        return Account("the tensor whose .grad it is", is_saved)
    # A graph that has saved a detach() once does not account for its other holders.
    shared += tuple((address(t), use_count(t) - 1) for t in strangers if id(t) in map(id, seeing))
    del strangers  # whose references would be counted
    # Such as the `y[0]` of `y[0][1] += 1`. If anything else holds one, that is a reader.
    passing = sum(
        address(t) not in named and root_of(t) is root and use_count(t) == 1 for t in seeing
    )
    unnamed, uses = unnamed - passing, uses - passing
    apart = known.keys() - map(id, seeing)
    repeats = sum(one is target for one in operands)  # the guard holds it for each of these too
    reader = _reader(frames, found, seeing, storage, reshapes, names_holder and is_saved, repeats)
    is_adopted, has_neighbour = unnamed > 0 and maker_of(root) is None, bool(apart)
    return Account(
        reader, is_saved, unnamed, named, searched, has_neighbour, uses, is_adopted, unfound, shared
    )


def _reader_in_code(frames: list[FrameType], root: Tensor) -> str:
    """Code that could tell the write from its fix, and holds no reference for that."""
    if is_in_sight(frames, reads_saved_slots):
        return "code that reads a node's saved tensors directly"
    storage = root.untyped_storage()
    taken = (Scope(f)[node] for f in _users(frames) for node in telltales.addressed(f.f_code))
    own = [frame for frame in frames if owners[frame.f_code.co_filename] is USER]
    if any(lies_in(one, storage) for one in taken) or is_in_sight(own, telltales.takes_an_address):
        return "whatever keeps its id() or data_ptr()"
    return ""


def _is_a_gradient(frames: list[FrameType], root: Tensor) -> bool:
    """A .grad is held as a saved tensor is, and its line may meet no backward to show which."""
    if root.is_floating_point() or root.is_complex():
        values = (value for frame in _users(frames) for value in variables(frame).values())
        leaves = (one for value in values for one in _learners_in(value) if type(one) in PLAIN)
        storage = root.untyped_storage()
        return any(
            lies_in(t.grad, storage) for t in leaves if t.retains_grad or is_learning_leaf(t)
        )
    return False


def _learners_in(value: Any) -> Iterable[Tensor]:
    if is_a(value, nn.Module):
        return (weight for _, weight in parameters_in(value))
    if is_a(value, torch.optim.Optimizer):
        return tensors_in(vars(value).get("param_groups"))
    return islice(tensors_in(value, 1), _FEW)


def _hidden_reader(
    target: Tensor, operands: Sequence[Any], known: list[Tensor], seeing: list[Tensor]
) -> str:
    """What would see the write without holding a reference to the tensor."""
    root = root_of(target)
    if any(one is not target and any(one is t for t in seeing) for one in operands):
        return "an operand of the write itself"
    # A write gives every view of its base a new node, whether or not they overlap.
    is_hooked = torch.is_grad_enabled() and is_hooked_view(target)
    if is_hooked or any(t is not root and has_hooks(t) for t in known):
        return "a gradient hook on a view of it"
    if any(map(overlaps_itself, seeing)):
        return "other elements of an expanded or unfolded view"
    if any(map(weakref.getweakrefcount, seeing)):
        return "a weak reference to it"
    if any(map(vars, seeing)):
        return "whatever reads the attributes that were set on it"
    if root.is_leaf and has_gradient_state(root):
        return "its old .grad or gradient hooks, which a new tensor would not have"
    views = () if root.requires_grad else (one for one in seeing if one is not root)
    if any(one.requires_grad or has_gradient_state(one) for one in views):
        return "a view of it that is a leaf of its own, with its own .grad"
    if root.retains_grad:
        return "retain_grad(), which follows the write"
    replaced = (root, target) if target is not root and torch.is_grad_enabled() else (root,)
    inner = (one for one in replaced if not one.is_leaf)
    return "a .grad that was assigned to it" * any(map(has_assigned_gradient, inner))


def _frames() -> list[FrameType]:
    return [f for f in outwards(caller()) if not f.f_code.co_filename.startswith(PACKAGE)]


def _users(frames: list[FrameType]) -> Iterator[FrameType]:
    return (one for one in frames if owners[one.f_code.co_filename] is not MACHINERY)


def _writer(frames: list[FrameType]) -> FrameType:
    return next(_users(frames), frames[0])


def _chain(frames: list[FrameType], found: list[Variable]) -> list[FrameType]:
    """The frames that hold the tensor, and one more, whose call may hold it too."""
    return frames[: max(map(frames.index, (_writer(frames), *(v.frame for v in found)))) + 2]


def holding_calls(target: Tensor) -> tuple[FrameType, bool]:
    """The last of that chain, and whether any run through it would have these variables too.

    So it would if each frame hands the tensor on from one variable, and all but the outermost were
    handed it. One that only happens to hold it may leave its count to a list next time, and the
    owner in `self.h *= 2` may be another kind of object.
    """
    frames, is_counted = _frames(), type(target) in PLAIN and has_own_memory(target)
    found = _variables(frames, target.untyped_storage()) if is_counted else []
    through = (
        _written(Scope(_writer(frames)), target.untyped_storage(), True) if is_counted else None
    )
    is_forced = (
        type(through) not in (ast.Attribute, ast.Subscript)
        and len({one.frame for one in found}) == len(found)
        and all(_is_handed_on(one, target) for one in found)
        # A caller's `batch[0]` may index a list or a dataset next time, which keeps the base.
        and all(one.tensor is target or one.frame is _writer(frames) for one in found)
        and all(
            is_argument(one.frame.f_code, one.frame.f_lasti, one.name, True) for one in found[:-1]
        )
    )
    return _chain(frames, found)[-1], is_forced


def _is_handed_on(variable: Variable, target: Tensor) -> bool:
    code = variable.frame.f_code
    act = act_at(code, variable.frame.f_lasti)
    if act is None or owners[code.co_filename] is MACHINERY:
        return act is not None
    parts = filter(None, [getattr(act.callee, "value", 0), *act.operands, *act.keywords.values()])
    if variable.bundle is not None and len(variable.bundle) > 1:  # an index may pick another next
        parts = filter(lambda part: not isinstance(part, ast.Subscript), parts)
    if variable.tensor is not target or variable.bundle is not None:  # it is indexed or spread
        parts = filter(None, (way_to(part)[0] for part in parts))
    return any(getattr(part, "id", "") == variable.name for part in parts)


def _reader(
    frames: list[FrameType],
    found: list[Variable],
    seeing: list[Tensor],
    storage: torch.UntypedStorage,
    reshapes: bool,
    names_holder: bool,
    repeats: int,
) -> str:
    writer = _writer(frames)
    if any(one.f_code.co_name == "__torch_function__" for one in frames[: frames.index(writer)]):
        return "a mode that it passes through, such as set_default_device's"
    name, container, kept = _own(writer, frames[: frames.index(writer)], storage)
    reshapes = reshapes or is_in_sight(frames, telltales.may_reshape)
    found = [v for v in found if any(v.tensor is one for one in seeing)]
    for variable in found:
        frame = variable.frame
        is_own = variable.name == name and (
            frame is writer or (container is frame.f_globals and frame.f_code.co_name == "<module>")
        )
        inside = frames[: frames.index(frame) + 1]
        if is_own and not _waits(frame, name) or not _is_read(variable, inside, reshapes):
            continue
        if owners[frame.f_code.co_filename] is MACHINERY:
            return "a hook" if variable.bundle else f"torch's {frame.f_code.co_qualname}"
        return f"`{variable.name}` at {Place(frame.f_code, frame.f_lasti)}"
    # The same lines, variables and reference counts leave no room for another holder.
    chain = _chain(frames, found)
    slots = defaultdict(list)
    for variable in found:
        slots[id(variable.tensor)].append((frames.index(variable.frame), variable.name))
    counts = Counter(
        (sys.getrefcount(t) - (id(t) == kept), *slots[id(t)], use_count(t) > 1) for t in seeing
    )
    key = (
        *((id(f.f_code), f.f_lasti, f.f_trace is None) for f in chain),  # a debugger's snapshot
        repeats,
        type(container),
        names_holder,
        is_immutable(container) and sys.getrefcount(container),
        *(sys.getrefcount(v.bundle) for v in found if v.bundle is not None),
        frozenset(counts.items()),
    )
    if key not in _verdicts:
        if len(_verdicts) > 4096:
            _verdicts.clear()
        holder = _other_holder(frames, found, seeing, container, kept)
        if holder == _UNNAMED and names_holder:
            holder = holder_of(seeing, frames, container)
        if not holder and any(map(counts_vary, chain)):
            return ""
        _verdicts[key] = holder, [f.f_code for f in chain]
    return _verdicts[key][0]


def _other_holder(
    frames: list[FrameType], found: list[Variable], seeing: list[Tensor], own: Any, kept: int
) -> str:
    """Something that holds one of these tensors, other than the running calls and `own`."""
    if gc.get_freeze_count() > FROZEN_AT_START:  # a view in a list could not be found
        return "perhaps an object that gc.freeze() has hidden"
    if uncounted(seeing, id(own)) != [id(one) == kept for one in seeing]:
        return _UNNAMED
    # The fix must replace an immutable container, which its other holders would not see.
    users = (one for one in found if owners[one.frame.f_code.co_filename] is not MACHINERY)
    whole = [one.bundle for one in users if one.bundle is not None] + [own] * is_immutable(own)
    for at, others in enumerate(uncounted(whole, id(own)) if whole else ()):
        names = [n for f in frames for n, value in variables(f).items() if value is whole[at]]
        if others + len(names) != 1:
            return f"whatever else holds {f'`{names[0]}`' if names else 'its container'}"
    return ""
