"""An RNN state carried over from a training step whose graph is spent."""

import re
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn

from safetorch._compat.autograd import in_recomputation, running_backward
from safetorch._compat.bytecode import parameters
from safetorch._compat.memory import OwnHook, root_of
from safetorch._core.finding import Change, Finding, Repair
from safetorch._core.operand import Operand, Unknown
from safetorch._core.operation import Operation
from safetorch._core.place import Place
from safetorch._core.row import Args, Followup, Kwargs, rule
from safetorch._core.switch import PATCH
from safetorch._core.tensors import PLAIN, tensors_in
from safetorch._engine.outcome import settle
from safetorch._source.gradients import asks_for_some_gradients, wanted_values
from safetorch._source.liveness import called_on, is_copied, is_last_assigned_here, is_reset_below
from safetorch._source.sight import is_in_sight, is_reset_in_sight
from safetorch._source.values import is_a, takes_items
from safetorch._tracking import cuts, graph, marks
from safetorch._tracking.objections import objection

_START = r"|None|(?!.* if )[\w.([]*(zeros|ones|rand|init)\w*\(.*"  # a sequence's first state


def _is_remade(op: Operation, one: Operand) -> bool:
    """Would an assignment to it fail, or be undone before the next call?"""
    if one.text.isidentifier():
        code = op.scene.frames[len(op.scene.inside)].f_code
        is_parameter = one.text in parameters(code)
        is_kept = op.scene.is_assigned_below(one.text) and bool(re.fullmatch(_START, one.origin))
        return bool(one.origin or is_parameter) and (not is_kept or is_copied(code, one.text))
    owner = re.sub(r"(\.\w+|\[[^]]*\])$", "", one.text)
    return (
        not takes_items(op.scene.evaluate(owner or "0"))
        or type(op.scene.evaluate(one.text or "0")) is Unknown
        or not (op.scene.is_settled(owner) or re.fullmatch(_START, op.scene.lineage(owner)[:2][-1]))
        or not all(re.fullmatch(_START, made) for made in op.scene.assigned_above(one.text))
    )


def _detach(op: Operation, one: Operand) -> str:
    """An assignment: a detach at the call itself would cut the graph at every step of a loop."""
    item = re.fullmatch(r"([\w.]+)\[[^]]*\]", one.text)
    is_item = item is not None and type(op.scene.evaluate(item[1])) in (list, dict)
    if (is_item or re.fullmatch(r"[\w.]*", one.text)) and not _is_remade(op, one):
        each = " for each index" * bool(re.search(r"\[[^\W\d]", one.text))
        return f"{one} = {one}.detach(){each}"
    return f"replace the state behind {one:name} with its .detach(), where it is kept between steps"


def _may_be_reset(op: Operation, frame: FrameType, name: str) -> bool:
    """For a variable or an .attribute, which a helper may reset too."""
    if name.startswith("."):
        return is_reset_in_sight(op.scene.frames, name[1:])
    return is_reset_below(frame.f_code, frame.f_lasti, name)


def _refusal(what: str, fix: str, cut: Place | None) -> Finding | None:
    return cut and Finding(what, fix, [f"it was detached at {cut.with_source()}"])


def after_a_detach(outputs: Any, inputs: Any) -> Finding | None:
    """How this backward would differ from the fix's, or from one that torch could have made."""
    return (
        _refusal(
            "this asks for the gradient of an RNN state from an earlier step, which was detached",
            "before that call, write state = state.detach().requires_grad_(), and ask for its"
            " gradient",
            cuts.crossed(outputs, inputs) if inputs else None,
        )
        or _refusal(
            "this gradient, for just some weights, could have gone on through an RNN state from an"
            " earlier step, which was detached",
            "if it should stop there, detach the state after each update of its weights; if it"
            " should go on, make that call under safetorch.off('stale-state')",
            cuts.needless(outputs, inputs) if inputs else None,
        )
        or _refusal(
            "this loss reaches an RNN state from an earlier step, past the detach that was made for"
            " the layer alone",
            "after each training step, a skipped one too, replace the state with its .detach()",
            cuts.passed_by(outputs, inputs),
        )
        or _refusal(
            "an RNN state from an earlier step was detached for the layer, and its .data has been"
            " replaced since",
            "after each training step, replace the state with its .detach(); and leave its .data"
            " alone until the backward",
            cuts.moved(outputs),
        )
    )


@rule("stale-state", None)
def differs(op: Operation) -> Finding | None:
    return after_a_detach(op.get("outputs"), op.get("inputs"))


def _check_backward(place: Place, gradients: Any) -> None:
    """The swap has no guard on backward, so this hook on a call's nodes stands in for that."""
    run = running_backward()
    finding = run and after_a_detach(run.outputs, run.inputs)
    if finding and (outcome := settle("stale-state", finding, place)):
        outcome()


def _watched(cut: cuts.Cut, result: Any) -> Any:
    nodes, hook = cut.attach(result), OwnHook(_check_backward, cut.place)
    if not PATCH.on:
        for node in nodes:
            node.register_prehook(hook)
        for state, _ in cut.states:  # a gradient for the state itself runs none of those nodes
            state.register_hook(hook)
    return result


def check(args: Args, kwargs: Kwargs) -> Followup | None:
    """Once a layer has needed a detach, the swap watches its later sequences too."""
    followup: Any = marks.check(stale, args, kwargs)
    if PATCH.on or not followup or (place := marks.cut_at_steps.of(args[0])) is None:
        return followup  # type: ignore[no-any-return]

    def attach(result: Any) -> None:
        for node in followup[1](result):
            node.register_prehook(partial(_check_backward, place))

    return followup[0], attach


def _is_called_on(op: Operation, part: Tensor, *methods: str) -> bool:
    """Does the calling function call one of these on it, perhaps further down?"""
    code = op.scene.frames[len(op.scene.inside)].f_code
    return any(op.scene.evaluate(one) is part for name in methods for one in called_on(code, name))


def _may_be(value: Any, state: Tensor) -> bool:
    """Under patch() a guard sees what the others turn out to be. The swap has none there."""
    if PATCH.on:  # with create_graph=True, autograd.functional hands on a view of it
        return value is state or (type(value) in PLAIN and root_of(value) is root_of(state))
    is_real = type(value) in PLAIN and not value.is_meta  # and not just worked out
    return not (is_a(value, nn.Module) or (is_real and value.is_leaf))


def _objection(op: Operation, part: Tensor, origins: Any, learns: bool) -> str | None:
    frames = op.scene.frames
    if any(_may_be(one, part) for one in wanted_values(frames)):
        return "its own gradient may be asked for: write .detach().requires_grad_()"
    if _is_called_on(op, part, "retain_grad", "register_hook"):
        return "its own gradient is asked for: write .detach().requires_grad_()"
    values = (value for _, value in op.scene.variables())
    return objection(part, origins, learns, values, is_in_sight(frames, asks_for_some_gradients))


@rule("stale-state", None)
def stale(op: Operation) -> Finding | None:
    layer, state = op.get("self"), op.get("hx")
    if in_recomputation():  # a new verdict could differ, and would mix up the saved tensors
        olds = (
            one for one in tensors_in(state) if one.grad_fn and marks.was_cut(one.grad_fn, layer)
        )
        again = [Change("hx", one, Tensor.detach, "") for one in olds]
        return Finding("", "", repair=Repair("", again, is_replay=True))
    names, changes, reasons = [], [], set()
    cut = cuts.Cut(op.scene.place)
    for name, part in zip("hc", tensors_in(state), strict=False):
        if part.grad_fn is None:
            continue
        origins, learns, _ = marks.trace(part.grad_fn, layer)
        if not origins:
            continue
        if why_not := _objection(op, part, origins, learns):
            origins[0][0].refused = op.scene.place, why_not
            return None  # the other part stays too: a gradient for a cell's c also comes through h
        names.append(name)
        cut.kept += [mark for mark, why in origins if why != graph.FREED]
        changes.append(Change("hx", part, cut.detach, "{}.detach()"))
        reasons |= {why for _, why in origins}
    if not changes:
        return None
    whole = op["hx"].text if re.fullmatch(r"[\w.]+", op["hx"].text) else ""
    if whole and len(names) == 2 and not _is_remade(op, op["hx"]):
        each = f"s.detach() for s in {whole}"
        forms: dict[object, str] = {list: f"[{each}]", tuple: f"tuple({each})"}
        fix = f"{whole} = " + forms.get(type(state), f"{type(state).__name__}(*({each}))")
    else:
        parts = op.named((name, change.old) for name, change in zip(names, changes, strict=True))
        fix = "; ".join(_detach(op, one) for one in parts)
    note = "the backward pass of that step has already freed the state's graph"
    when = "backward that frees its graph"
    if graph.FREED not in reasons:
        note = "the weights that the state's graph had saved have since been updated"
        # The swap cannot see a step that leaves this layer alone.
        when = "optimizer step, and each other " * PATCH.on + "update of this layer's weights"
    frame = op.scene.frames[len(op.scene.inside)]
    target = re.search(r"(\.?\w+|\]) = ", fix)
    if target and not is_last_assigned_here(frame.f_code, frame.f_lasti, target[1]):
        when += ", once the new state is stored"
    # A learned start has no graph to free, but a step follows it too, and a detach would starve it.
    unless = ["it has just been reset"] * (graph.FREED not in reasons)
    unless += ["it is None"] * bool(target and _may_be_reset(op, frame, target[1]))
    when += f", unless {' or '.join(unless)}" * bool(unless)
    did = f"detached {' and '.join(names)}, so gradients stop at the batch boundary"
    return Finding(
        f"{op.title} was given {op['hx']:name} from an earlier training step",
        f"after each {when}, {fix}",
        [
            note,
            "a detach assumes that this batch continues the last; for independent sequences, reset"
            " the state to zeros or None instead",
        ],
        Repair(did, changes, partial(_watched, cut)),
        kind=op.scene.error_to_come,
    )
