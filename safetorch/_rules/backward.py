"""Other failures of backward: a freed graph, no graph, no scalar, and cuDNN in eval mode."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from safetorch._compat.autograd import SEES_SAVED_TENSORS, Node, sequence_number, slot_names
from safetorch._compat.layers import REGISTRIES, layers_in, members, parameters_in
from safetorch._core.finding import Finding
from safetorch._core.operation import Operation, attributes_of
from safetorch._core.place import LIBRARY, owners, printable
from safetorch._core.row import rule
from safetorch._core.switch import PATCH
from safetorch._core.templates import told
from safetorch._core.tensors import shape, tensors_in
from safetorch._source.models import carries, computes_loss, uses_in_forward
from safetorch._source.values import is_a
from safetorch._tracking import graph, history
from safetorch._tracking.history import Backward
from safetorch._tracking.objections import refusals


@rule("second-backward", r"backward through the graph a second time")
def second_time(op: Operation) -> Finding:
    roots = graph.roots_of(op.get("outputs"))
    nodes = list(graph.walk(roots))
    earlier = history.backwards()[: None if op.get("retain_graph") else -1]  # the last is this one
    last = earlier[-1].sequence_number if earlier else 0
    # With no history, as without patch(), any node may be an old one.
    old = [node for node in nodes if sequence_number(node) < last or not PATCH.on]
    firsts = _freed_by(op, old, earlier) if earlier else []
    places = dict.fromkeys(first.place.with_source() for first in firsts)
    notes = [f"it was freed by the backward at {place}" for place in list(places)[:1]]
    notes += [f"or by the one at {place}" for place in list(places)[1:3]]
    numbers = {sequence_number(node) for node in old}
    spent_losses = {backward.root_number for backward in earlier} & numbers
    if refusal := refusals(nodes):
        notes += refusal
        fix = (
            "detach the carried state before anything fresh is mixed into it; if two losses share"
            " it, add them and call backward once"
        )
    elif firsts and firsts[-1].is_partial:
        fix = (
            "give that autograd.grad call create_graph=True if the loss uses its result, as a"
            " gradient penalty does; if not, retain_graph=True"
        )
    elif spent_losses & {sequence_number(root) for root in roots}:
        notes.append("backward has been called on this very loss before")
        fix = "drop one of the two calls; for two updates, compute the loss again for each"
    elif spent_losses:
        notes.append("this loss contains an earlier one, as a running total does")
        fix = (
            "call backward on each pass's own loss: start any sum from 0 again after a backward,"
            " and keep a total for logging apart, with total += loss.item()"
        )
    else:
        carriers = {path: item for path, item, _ in carriers_of(op, set(old) - set(roots))}
        # A state that a layer keeps has been replaced by now, with one that continues it.
        kept = (one for one in carriers_of(op, set(nodes) - set(roots)) if one[2] is not None)
        carriers = carriers or {path: item for path, item, _ in kept}
        lists = [
            f"`{name}`" for name, item in carriers.items() if type(item) is list and len(item) > 1
        ]
        if carriers:
            names = ", ".join(f"`{name}`" for name in list(carriers)[:5])
            notes.append(
                f"the old graph is still held by {names}"
                if PATCH.on
                else f"its graph runs through {names}"
            )
        fix = (
            "if it is derived from parameters, compute it anew each step; if it is a state or total"
            " from the last step, reset it, or .detach() it where the batches continue one another;"
            " if it is data, .detach() it; if two losses share a trunk, add them for one backward;"
            " in a GAN, give the critic's loss the fake detached"
        )
        if len(places) == 1 and firsts[0].place.line != op.scene.place.line:
            fix = (
                "if both losses train the same weights, add them for one backward; if one is a"
                " GAN's critic's, give it the fake detached; if a state is carried from the last"
                " step, .detach() it; if a value is derived from parameters, compute it anew"
            )
        if carriers and len(_optimizers(op)) > 1:
            fix = (
                f"if this loss is not to train what made `{next(iter(carriers))}`, as a critic's is"
                " not, use that with .detach() in every term of it, a gradient penalty too; if it"
                " is, compute that anew for this loss; a state carried from the last step needs"
                " .detach() as well"
            )
        if lists:
            fix = (
                f"if {' and '.join(lists[:3])} kept the items of an earlier step, call .clear()"
                " after each backward; if it holds several models' outputs, .detach() in each loss"
                " those of the models that it is not to train; otherwise detach or recompute what"
                " is carried over"
            )
    notes += [] if PATCH.on else ["run with `python -m safetorch` to learn which backward freed it"]
    finding = Finding(
        "this backward reaches a graph that an earlier backward has freed", fix, notes
    )
    return _into_the_model(op, finding, nodes)


def _optimizers(op: Operation) -> set[int]:
    values = [value for _, value in islice(op.scene.variables(), 500)]
    values += [item for value in values for _, item in attributes_of(value)]
    values += [item for value in values if type(value) in (list, tuple) for item in value[:8]]
    return {id(value) for value in values if is_a(value, torch.optim.Optimizer)}


def _freed_by(op: Operation, old: list[Node], earlier: list[Backward]) -> list[Backward]:
    # The failed backward has freed nodes too, but it runs newest first: the oldest is not its work.
    if SEES_SAVED_TENSORS:
        freed = [node for node in old if graph.condition(node) == graph.FREED]
    else:
        freed = [node for node in old if slot_names(node)]
    if not freed:
        return earlier[-1:]
    oldest = min(freed, key=sequence_number)
    # Found by name: a weak reference to each loss would break torch.utils.swap_tensors.
    tensors = (value for _, value in op.scene.variables() if type(value) is Tensor)
    losses = {sequence_number(tensor.grad_fn): tensor for tensor in tensors if tensor.grad_fn}
    unknown = []
    for backward in earlier:
        if backward.root_number >= sequence_number(oldest):
            loss = losses.get(backward.root_number)
            if loss is None:
                unknown.append(backward)
            elif oldest in graph.walk(graph.roots_of([loss]), sequence_number(oldest)):
                return [backward]
    return unknown


def carriers_of(op: Operation, old: set[Node]) -> Iterator[tuple[str, Any, Any]]:
    """The variables and module attributes that hold these nodes, each with its module, if any."""
    seen = set()
    for name, value in op.scene.variables():
        held = [] if _by_trainer(op) else [(name, value, None)]
        if is_a(value, nn.Module):
            parts = layers_in(value, type(value).__name__ if _by_trainer(op) else name)
            parts = ((path, part) for path, part in parts if id(part) not in seen)
            for path, part in parts:
                seen.add(id(part))
                attributes = vars(part) | members(part, REGISTRIES[1:2])
                held += [(f"{path}.{key}", item, part) for key, item in attributes.items()]
        elif held:
            held += [(f"{name}.{key}", item, None) for key, item in attributes_of(value)]
        for path, item, part in held:
            items = item[:4] if type(item) in (tuple, list) else [item]
            if any(is_a(t, Tensor) and t.grad_fn in old for t in items):
                yield path, item, part


def _by_trainer(op: Operation) -> bool:
    """Is backward called by an installed package that holds a model, and not by the user's line?"""
    front = op.scene.frames[len(op.scene.inside) :][:1]
    return bool(front) and owners[front[0].f_code.co_filename] is LIBRARY


def _into_the_model(op: Operation, finding: Finding, nodes: Iterable[Node] = ()) -> Finding:
    """trainer.fit(...) is no help to anyone, so name the line of the model that matters."""
    if not _by_trainer(op):
        return finding
    for path, _, part in carriers_of(op, set(nodes)):
        if line := carries(part, path.rpartition(".")[2]):
            notes = [
                *finding.notes,
                f"`{path}` carries the graph from step to step",
                f"the backward is under {op.scene.place.with_source()}",
            ]
            fix = (
                "store it with .detach() if the next batch continues this one, or reset it at each"
                f" step; {_IF_DERIVED}"
            )
            is_installed = owners[line.file] is LIBRARY and op.scene.place.library is not None
            return finding._replace(
                notes=notes,
                fix=fix,
                place=op.scene.place._replace(library=line) if is_installed else line,
            )
    lines = (computes_loss(value) for _, value in op.scene.variables() if is_a(value, nn.Module))
    return finding._replace(
        notes=[
            *finding.notes,
            *(
                f"the loss is computed in {line.with_source()}"
                for line in islice(filter(None, lines), 1)
            ),
        ]
    )


_IF_DERIVED = "if it is derived from parameters, compute it anew each step"


_ALL_CUTS = (
    "argmax, comparisons, .item(), .detach(), .data, NumPy and torch.tensor(...) all cut the graph,"
    " and a constant has none"
)
_CUTTING_NAMES = ("data", "detach", "item", "numpy", "tolist", "argmax", "round", "no_grad")
# Steps that pass no gradient, each with its cure.
_CUTS = (
    (r"\bgrad\((?!.*create_graph)", "give that call create_graph=True"),
    (r"[-+] .*\.grad\b", "update the weight in place, with -= under no_grad, and do not rebind it"),
    (r"argmax\(|max\(.*\)\[1\]|round\(|[<>] ?0", "use the raw scores that it was made from"),
    (
        r"torch\.(tensor|\w*Tensor)\((\[.*[a-z].*\]|[a-z_]+\))",
        "join those tensors with torch.stack",
    ),
    (
        r"\.(item|detach|numpy)\(\)|\.data\b",
        "take the .detach(), .item(), .numpy() or .data out of it",
    ),
)


@rule("no-graph", r"does not require grad and does not have a grad_fn")
def no_graph(op: Operation) -> Finding:
    return _into_the_model(op, _no_graph(op))


def _no_graph(op: Operation) -> Finding:
    what = f"{_loss(op)} has no graph, so there is nothing for backward to follow"
    if (block := op.scene.line_without_grad()) or not torch.is_grad_enabled():
        fix = (
            "if you need the gradients, as to train or for a saliency map or an attack, compute the"
            " loss outside no_grad and inference_mode, or under torch.enable_grad(); if you only"
            " want the loss's value, as in validation, skip backward() and the optimizer's step"
        )
        where = f", in the block around {block.with_source()}" if block else ""
        return Finding(what, fix, [f"grad mode is off{where}"])
    models = dict(op.models_in_sight())
    frozen = [
        f"`{printable(name)}`"
        for name, model in models.items()
        if {weight.requires_grad for _, weight in parameters_in(model)} == {False}
    ]
    fix = (
        "compute the loss from the model's raw output with grad mode on (not under no_grad or"
        f" inference_mode): {_ALL_CUTS}"
    )
    given = op.scene.given
    wanted = given[1].tensor if op.get("inputs") and given[1:] else None
    if wanted is not None and not wanted.requires_grad:
        return Finding(
            what, f"call {given[1]}.requires_grad_() before the forward pass, with grad mode on"
        )
    for made in op.scene.lineage(given[0].text) if given and not frozen else ():
        if cure := next((cure for cut, cure in _CUTS if re.search(cut, made)), ""):
            return Finding(what, f"if the loss should learn through `{made}`, {cure}", [_ALL_CUTS])
    parts = (part for model in models.values() for _, part in layers_in(model))
    if not frozen and (places := list(islice(uses_in_forward(parts, _CUTTING_NAMES), 3))):
        return Finding(
            what,
            f"if the loss should learn through such a line, take the cut out of it; if not, {fix}",
            [f"the graph may be cut at {place.with_source()}" for place in places],
        )
    loss = next((one for _, one in op.tensors("outputs") if one.numel() == 1), None)
    if loss is not None and not frozen and op.scene.may_read(loss) and not loss.any():
        return Finding(
            what,
            "if a branch gives a constant 0, as for a batch with no targets, skip backward for that"
            f" batch, or give the model's output.sum() * 0 there; if not, {fix}",
            ["it is exactly 0"],
        )
    if not frozen and any(next(parameters_in(model), None) for model in models.values()):
        return Finding(what, fix)
    if not frozen:
        return Finding(what, f"see that some weight or input has requires_grad=True; then {fix}")
    fix = f"unfreeze the layers that should learn with layer.requires_grad_(True); else {fix}"
    return Finding(what, fix, [f"every parameter of {', '.join(frozen[:3])} is frozen"])


@rule("non-scalar-backward", r"implicitly created only for scalar outputs")
def not_a_scalar(op: Operation) -> Finding | None:
    output = next((out for _, out in op.tensors("outputs") if out.numel() != 1), None)
    if output is None:
        return None
    fix = (
        "reduce it first with .mean() or .sum(), whose gradients differ by the number of elements;"
        " for each element's own slope, pass torch.ones_like(...) as its gradient"
    )
    if output.dim() == 2 and output.size(0) == output.size(1):
        fix = (
            "if it should hold one value for each sample, it has paired each with every other: pick"
            " with gather(1, index[:, None]) in place of [:, index], and do not subtract a row from"
            f" a column; then {fix}"
        )
    return Finding(f"backward needs one number, but {_loss(op)} has shape {shape(output)}", fix)


@rule("cudnn-eval", r"cudnn RNN backward can only be called in training mode")
def cudnn_in_eval(op: Operation) -> Finding:
    return Finding(
        "an RNN ran its forward pass in eval mode, and cuDNN cannot differentiate that",
        "call rnn.train() before the forward pass (with dropout=0 if it must act as in eval), or"
        " run the forward under torch.backends.cudnn.flags(enabled=False)",
        ["the mode at the time of the forward pass counts: a later .train() does not help"],
    )


def _loss(op: Operation) -> str:
    outputs = {id(tensor) for _, tensor in op.tensors("outputs")}
    # autograd.grad has put its one output in a tuple by now.
    given = ((one, [*map(id, tensors_in(one.value))]) for one in op.scene.given)
    one = next((one for one, parts in given if len(parts) == 1 and parts[0] in outputs), None)
    return format(one, "name") if one and one.text else "the loss"


@rule("no-graph", r"at index \d+ appears to not have been used in the graph")
def unused_parameter(op: Operation) -> Finding | None:
    wanted, at = [one for _, one in op.tensors("inputs")], op.numbers()[0]
    weights = op.weights_in_sight() if at < len(wanted) else ()
    path = next((path for path, weight in weights if weight is wanted[at]), "")
    if not path:
        return None
    return Finding(
        f"the output does not depend on `{path}`, which it is differentiated by",
        "if the forward pass leaves it out on purpose, pass materialize_grads=True, which gives it"
        " zeros; if not, see that this very layer runs, and no copy of it, with no detach after it",
    )


RULES = (
    cudnn_in_eval,
    unused_parameter,
    told(
        "non-scalar-backward",
        r"Mismatch in shape: grad_output\[\d+\] has a shape of torch.Size\((.*?)\) and"
        r" output\[\d+\] has a shape of torch.Size\((.*?)\)",
        "the gradient given to {called} has shape {0}, and the tensor it is for has shape {1}",
        "if it holds a value for each element, reshape it to {1}; if it only stands for 1 or -1,"
        " pass torch.ones_like(output), or negate the loss and pass none",
    ),
    told(
        "no-graph",
        r"appears to not have been used in the graph",
        "the output does not depend on one of the tensors that it is differentiated by",
        "pass the very tensor that went into the computation, not a slice, copy or reshaped view"
        " made afterwards, and see that it enters before the steps that lead to the output; a"
        " .detach(), .data, no_grad, .long(), comparison or argmax on the way passes no gradient;"
        " only if the slope really is zero, as a linear model's second derivative is, pass"
        " materialize_grads=True",
    ),
    told(
        "no-graph",
        r"(One of the differentiated Tensors"
        r"|differentiated Tensor at index \d+) does not require grad",
        "a tensor to differentiate by does not require grad",
        "for an input, call .requires_grad_() on it before the forward pass; for frozen weights,"
        " unfreeze them likewise if their gradients are wanted, and if not, pass only"
        " [p for p in ... if p.requires_grad]",
        "for a second derivative, give the first grad create_graph=True, and differentiate its"
        " result by the same input",
    ),
    told(
        "non-scalar-backward",
        r"implicitly created only for real scalar outputs",
        "backward needs a real number, and the loss is complex",
        "make the loss real, as with (output - target).abs().pow(2).mean()",
    ),
    told(
        "no-graph",
        r"derivative for '?(?:aten::)?(\w+)'? is not implemented",
        "the loss depends on {0}, for which torch has no gradient",
        "if nothing should learn through that step, .detach() its input; otherwise write it"
        " with other operations",
    ),
    told(
        "no-graph",
        r"is not differentiable with respect to argument '(\w+)'",
        "the {0} of {title} requires grad, and torch has no gradient for it",
        "if it is a constant, pass it with .detach(); for weights that learn, use"
        " reduction='none' and multiply by them yourself",
    ),
)
