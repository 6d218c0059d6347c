"""The code that may run around a call.

In sight are the running functions, what is defined inside them, and the user's functions that they
name, however deep. An installed package's functions are in sight only while they run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from types import CodeType, FrameType

from safetorch._compat.bytecode import by_identity, listing
from safetorch._core.place import MACHINERY, USER, owners
from safetorch._source.expressions import Act, Expression, program
from safetorch._source.models import functions_beside

Test = Callable[[CodeType], bool]
_UNNAMED_CALLS = ("forward", "__call__")


def _reached(frame: FrameType) -> list[CodeType]:
    helpers = defaultdict(list)
    for function in functions_beside([frame]) if owners[frame.f_code.co_filename] is USER else ():
        if owners[function.__code__.co_filename] is USER:
            helpers[function.__name__].append(function.__code__)
    codes = [frame.f_code]
    for code in codes:
        codes += [one for one in code.co_consts if type(one) is CodeType]
        codes += [one for name in code.co_names + _UNNAMED_CALLS for one in helpers.pop(name, ())]
    return codes


class Sight:
    def __init__(self, frame: FrameType) -> None:
        self.codes = _reached(frame)
        self.answers: dict[Test, bool] = {}


@by_identity
def _known(code: CodeType) -> list[Sight]:
    return []


def sights(frames: Iterable[FrameType]) -> Iterator[Sight]:
    for frame in frames:
        if owners[frame.f_code.co_filename] is not MACHINERY:
            known = _known(frame.f_code)
            known += () if known else [Sight(frame)]
            yield known[0]


def is_in_sight(frames: Iterable[FrameType], test: Test) -> bool:
    """Does any code in sight of these frames pass the test?"""
    for sight in sights(frames):
        if test not in sight.answers:
            sight.answers[test] = any(map(test, sight.codes))
        if sight.answers[test]:
            return True
    return False


def calls_in(code: CodeType, name: str) -> list[Act]:
    """Those of a function or a method of this name."""
    acts = program(code).acts.values() if name in code.co_names + code.co_varnames else ()
    return [act for act in acts if name in (getattr(act.callee, k, "") for k in ("attr", "id"))]


def assigned_to(code: CodeType, attribute: str) -> list[Expression]:
    """The values that it gives to attributes of this name."""
    acts = program(code).acts.values() if attribute in code.co_names else ()
    stores = (act.operands[1:] for act in acts if act.name == "__setattr__")
    return [new for name, new in stores if name.value == attribute]


def is_none(node: Expression) -> bool:
    return getattr(node, "value", node) is None


def _after_building(frames: Iterable[FrameType]) -> Iterator[CodeType]:
    return (code for sight in sights(frames) for code in sight.codes if code.co_name != "__init__")


def is_reset_in_sight(frames: Sequence[FrameType], attribute: str) -> bool:
    """Is None assigned to an attribute of this name, other than where its owner is built?"""
    codes = _after_building(frames)
    return any(is_none(value) for code in codes for value in assigned_to(code, attribute))


def is_assigned_in_sight(frames: Iterable[FrameType], names: Set[str]) -> bool:
    """As an attribute, a global or a closure's variable, other than where its owner is built."""
    codes = _after_building(frames)
    return any(
        step.op in ("STORE", "STORE_ATTR", "DELETE_ATTR") and step.value in outer
        for code in codes
        if (outer := names & {*code.co_names, *code.co_freevars})
        for step in listing(code).steps
    )
