"""Indices of the wrong dtype, or out of range."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from safetorch._compat.layers import layers_in, leaves_in
from safetorch._compat.tracing import is_capturing
from safetorch._core.finding import Finding
from safetorch._core.modes import mode_for
from safetorch._core.operation import Operation
from safetorch._core.row import Args, Check, Followup, Kwargs, Rule, Trait, rule
from safetorch._core.tensors import first_where, is_array, is_integer, shape, tensors_in
from safetorch._rules.casts import DTYPE_ERRORS, cast_or_explain
from safetorch._source.inference import broadcast

RANGE_ERRORS = (
    r"out of (bounds|range)|smaller than num_classes|must be non-negative|Invalid index|INDICES"
    r"|not in the valid range|0 <= idx"
)


def _index_name(op: Operation) -> str:
    if op.has(Trait.CLASS_TARGET):
        return "target"
    return next((name for name in ("index", "indices") if name in op.row.parameters), "input")


@rule("index-dtype", DTYPE_ERRORS + r"|used as indices|only applicable to index tensor")
def wrong_dtype(op: Operation) -> Finding | None:
    name = _index_name(op)
    legal: tuple[torch.dtype, ...] = (torch.int64,)
    if name == "indices":  # between square brackets these two are masks
        legal += (torch.int32, torch.bool, torch.uint8)
    wrong = [(n, index) for n, index in op.tensors(name, "offsets") if index.dtype not in legal]
    # Many operators take int32 too, and then the complaint is about another argument.
    if all(index.dtype == torch.int32 for _, index in wrong) and not any(
        word in op.message for word in ("int64", "Long", "long", "index tensor")
    ):
        return None
    return index_finding(op, wrong) if wrong else None


def index_finding(op: Operation, wrong: list[tuple[str, Tensor]]) -> Finding | None:
    refused, one = None, op.scene.operand(wrong[0][1], wrong[0][0])
    readable = op.scene.may_read(one.tensor)
    has_fractions = (
        not readable or one.tensor.is_floating_point() and (one.tensor.frac() != 0).any()
    )
    if (
        has_fractions
        and re.search(r"[^/]/ |\bdiv\((?!.*rounding_mode)", one.origin)
        and not is_integer(one.tensor)
    ):
        refused = (
            f"`{one.origin}` is a true division, which gives fractions",
            "divide with // in place of /",
        )
    elif has_fractions and not one.text and _follows_a_table(op):
        refused = (
            "it is the output of the Embedding before this one in a Sequential",
            "keep the tables in an nn.ModuleList, give each its own column of ids, and torch.cat"
            " the results",
        )
    elif has_fractions and one.tensor.requires_grad and op.has(Trait.PICKS_ROWS):
        refused = (
            "it is computed by a layer, and holds no ids",
            "if these are scores for the next token, pass their .argmax(-1); if they are embedded"
            " already, skip this layer",
        )
    elif "num_classes" not in op.row.parameters and any(
        index.dtype == torch.bool for _, index in wrong
    ):
        fix = f"to select where it is True, use tensor[{one}]; for positions 0 and 1, {one}.long()"
        refused = "a bool tensor may be meant as a mask", fix
    elif any(_fits_as_mask(op, index) for _, index in wrong):
        fix = (
            f"if it is a mask, index with {one}.bool(), shaped like the dimensions that it selects"
            f" from; if it holds positions, pass {one}.long()"
        )
        refused = "it holds only a few distinct values, such as 0 and 1, as a mask does", fix
        if _is_inverted(op, one.tensor):
            fix = (
                "if it is a mask, call .bool() before the ~, which flips every bit of an integer;"
                f" if it holds positions from the end, pass {one}.long()"
            )
            refused = "it holds only -1 and -2, as ~ makes of 0 and 1", fix
    elif _fits_as_one_hot(op, one.tensor):
        fix = (
            "if it is one-hot, pass its argmax(), or multiply by it and sum; if it holds"
            f" positions, pass {one}.long()"
        )
        refused = "it holds a 0 or a 1 for each of the choices", fix
    finding = cast_or_explain(op, wrong, torch.int64, "indices must be int64", refused)
    parts = op.get("indices") if type(op.get("indices")) is tuple else ()
    positions = (part for part in parts if not is_mask(part))
    sizes = [tuple(part.shape) for part in positions if type(part) is Tensor or is_array(part)]
    if finding and len(sizes) > 1 and broadcast(*sizes) is None:
        paired = f"indices are paired element by element, and these have the shapes {sizes}"
        fix = f"keep one whole number for each place to pick; then {finding.fix}"
        return finding._replace(notes=[*finding.notes, paired], fix=fix)
    return finding


def _follows_a_table(op: Operation) -> bool:
    chains = (list(leaves_in(model)) for model in op.models())
    pairs = (pair for chain in chains for pair in pairwise(chain))
    return any(this is op.layer and type(last) is torch.nn.Embedding for last, this in pairs)


def is_mask(part: Any) -> bool:
    is_typed = isinstance(part, Tensor) or is_array(part)
    return is_typed and str(part.dtype).endswith(("bool", "uint8"))


def _width(part: Any) -> int:
    """Nested lists of bools are a mask too."""
    depth = 0
    while type(part) is list and part:
        part, depth = part[0], depth + 1
    return depth if type(part) is bool else int(part is not ...)


def _with_dimensions(parts: Sequence[Any], source: Any, mask: Any = None) -> list[tuple[Any, int]]:
    """Each part of an index with the first dimension that it picks from, if `mask` is one too."""
    parts = [part for part in parts if part is not None]
    widths = [p.ndim if p is mask or is_mask(p) else _width(p) for p in parts]
    skipped = len(source.shape) - sum(widths)
    steps = (skipped if part is ... else width for part, width in zip(parts, widths, strict=True))
    return list(zip(parts, accumulate(steps, initial=0), strict=False))


def _fits_as_mask(op: Operation, index: Tensor) -> bool:
    """As in `reward[done] = 0`, where a cast to int64 would write to rows 0 and 1."""
    source, parts = op.get("input"), op.get("indices")
    if not isinstance(source, Tensor):  # as the result of a call, after the fact
        return parts is not None and _holds_flags(op, index, 1, 255)
    if parts is not None:
        placed = _with_dimensions(parts if type(parts) in (tuple, list) else [parts], source, index)
        start = next((dim for part, dim in placed if part is index), 0)
    elif op.has(Trait.PICKS_SLICES):
        start = op.get("dim") % max(source.dim(), 1)
    else:
        return False
    # One of another rank may be meant to broadcast, as a column of flags or a single one is.
    fits = index.dim() != 1 or len(index) in source.shape[start : start + 1]
    if fits and (_holds_flags(op, index, 1, -1, 255) or _is_inverted(op, index)):
        return True
    # Flags may have been added up. Positions to write to would hardly repeat.
    is_full = parts is not None and index.shape == source.shape[start : start + index.dim()]
    return is_full and op.scene.may_read(index) and _repeats(op, index)


def _repeats(op: Operation, index: Tensor) -> bool:
    is_assigned = op.get("values") is not None and not op.get("accumulate")
    return is_assigned and len(index.long().unique()) < index.numel()


def _is_inverted(op: Operation, index: Tensor) -> bool:
    is_signed = is_integer(index) and index.dtype.is_signed
    return is_signed and op.scene.may_read(index) and bool(((index == -1) | (index == -2)).all())


def _fits_as_one_hot(op: Operation, index: Tensor) -> bool:
    """Has it a flag for each of the choices that it would pick from?"""
    is_lookup = op.has(Trait.PICKS_ROWS)
    if not (is_lookup or op.has(Trait.PICKS_ELEMENTS)) or index.dim() < 2:
        return False
    dim = -1 if is_lookup else op.get("dim")
    fits = -index.dim() <= dim < index.dim() and index.size(dim) == _valid_range(op)[0] > 1
    return fits and index.is_floating_point() and _holds_flags(op, index, 1)


def _holds_flags(op: Operation, index: Tensor, *ons: int) -> bool:
    return op.scene.may_read(index) and any(((index == 0) | (index == on)).all() for on in ons)


def _valid_range(op: Operation) -> tuple[int, str]:
    """How many values an index can take, and why."""
    if "num_classes" in op.row.parameters:
        count = op.get("num_classes", -1)
        return (
            (count, f"num_classes is {count}")
            if count >= 0
            else (2**63 - 1, "classes count from 0")
        )
    if op.has(Trait.PICKS_ROWS):
        return len(op.get("weight")), f"the table has {len(op.get('weight'))} rows"
    source = op.get("input")
    if op.has(Trait.CLASS_TARGET):
        count = source.size(1 if source.dim() > 1 else 0)
        return count, f"{op['input']:shape} has {count} classes"
    count = source.size(op.get("dim")) if source.dim() else 1
    return count, f"dimension {op.get('dim')} of the input {shape(source)} has size {count}"


def _is_one_stray(strays: Tensor, index: Tensor, count: int) -> bool:
    """Do valid classes stand beside one far value, as one for unlabelled items would?"""
    return len(strays.unique()) == 1 and int(strays[0]) > 2 * count and len(index.unique()) > 2


def _larger_table(op: Operation, largest: int) -> str:
    """Another Embedding of the model, if it is about the size of these ids."""
    parts = (pair for model in op.models() for pair in layers_in(model))
    sizes = ((path, vars(part).get("num_embeddings", 0)) for path, part in parts)
    is_lookup = op.has(Trait.PICKS_ROWS)
    return next((path for path, n in sizes if is_lookup and largest < n < 2 * largest), "")


def _samples_ids(op: Operation) -> bool:
    return any("multinomial" in frame.f_code.co_names for frame in op.scene.frames)


def _finding(op: Operation, given: Tensor, low: int, count: int, why: str) -> Finding | None:
    is_loss, index, one = op.has(Trait.CLASS_TARGET), given.long(), op.scene.operand(given, "input")
    outside = (index < low) | (index > count - 1)
    if is_loss and "ignore_index" in op.row.parameters:
        outside &= index != op.get("ignore_index", -100)
    if not outside.any():
        return None
    strays = index[outside]
    value, largest = int(strays[0]), int(strays.max())
    room = (
        f"give the model an output for each class of the whole data set, {largest + 1} or more, in"
        " a last layer that really runs"
        if is_loss
        else f"make room for {largest + 1} values"
    )
    room = (
        f"build the table with num_embeddings={largest + 1} or more"
        if op.has(Trait.PICKS_ROWS)
        else room
    )
    is_encoded = "num_classes" in op.row.parameters or op.has(Trait.PICKS_ELEMENTS)
    if count == 2 and value == 255 and ((index == 0) | (index == 255)).all():
        fix = f"it holds only 0 and 255, as a mask saved as an image does: pass {one} // 255"
    elif is_loss and (value < 0 or value == 255 or _is_one_stray(strays, index, count)):
        fix = (
            f"if {value} marks padding or unlabelled items, pass ignore_index={value}; if it is a"
            " class, renumber the classes from 0"
        )
    elif is_encoded and value == 255 and count < 200 and len(strays.unique()) == 1:
        fix = (
            f"if 255 marks pixels to ignore, encode {one}.masked_fill({one} == 255, 0), and leave"
            " those pixels out of the loss with that same mask; if it is a class, give it its"
            " number"
        )
    elif value < 0:
        fix = (
            f"negative indices do not wrap here; if {value} marks padding to ignore, use"
            f" {one}.clamp(min=0) and mask those results out"
        )
    elif is_loss and count == 1:
        fix = "give the model one output per class, or keep one and use BCEWithLogitsLoss"
    elif not is_loss and index.dim() and index.size(-1) > count and (index.diff() == 1).all():
        fix = f"these are positions: truncate the sequence to {count}, or {room}"
    elif (is_loss or "num_classes" in op.row.parameters) and largest > 2 * count:
        fix = (
            f"if they are raw labels or grey levels, map each to a class number from 0 to"
            f" {count - 1}; if they are class numbers already, {room}"
        )
    elif largest == count and not (index == 0).any():
        fix = f"indices count from 0: subtract 1 if yours count from 1, or {room}"
    elif other := _larger_table(op, largest):
        fix = f"they would fit '{other}': see that two arguments are not swapped; or {room}"
    elif not is_loss and _samples_ids(op):
        fix = f"if they are sampled from the model's scores, give those {count} classes; or {room}"
    else:
        fix = (
            f"if there are that many, {room}; if they are raw labels or ids, map them to the"
            " model's own numbers first, as the data set or vocabulary defines them"
        )
    valid = f"valid ones run from {low} to {count - 1}" if count < 2**62 else "none may be negative"
    source = f" in {one:name}" if one.text else ""
    notes = [
        why,
        f"{len(strays)} of {index.numel()} values are out of range"
        + f", and the largest is {largest}" * (largest > value),
    ]
    what = (
        f"{op.full_title} was given {'class' if is_loss else 'index'}"
        f" {first_where(outside, index)}{source}, but {valid}"
    )
    return Finding(what, fix, notes, kind=IndexError)


@rule("index-range", RANGE_ERRORS)
def out_of_range(op: Operation) -> Finding | None:
    index = op.tensor(_index_name(op))
    if index is None or index.dtype not in (torch.int64, torch.int32, torch.uint8):
        return None
    if "Dimension out of range" in op.message:
        return None
    count, why = _valid_range(op)
    if not op.scene.may_read(index):
        one = op.scene.operand(index, "index")
        fix = (
            f"look at {one}.min() and {one}.max(): indices count from 0, so subtract 1 if yours"
            " count from 1, or make room for the largest"
        )
        return (
            Finding(f"{op.full_title} was given an index out of range in {one:name}", fix, [why])
            if op.kind
            else None
        )
    wraps = op.has(Trait.WRAPS)
    return _finding(op, index, -count if wraps else 0, count, why)


@rule("index-range", None)
def in_brackets(op: Operation) -> Finding | None:
    """The index tensors of an assignment or of index_put, each against its own dimension."""
    size, whole = op.data.shape, op.get("indices")
    for part, dim in _with_dimensions(whole if type(whole) is tuple else (whole,), op.data):
        if isinstance(part, Tensor) and not is_mask(part) and is_integer(part) and dim < len(size):
            why = f"dimension {dim} of {op.data:shape} has size {size[dim]}"
            if finding := _finding(op, part, -size[dim], size[dim], why):
                return finding
    return None


def before_launch(looks: Rule, then: Check | None = None) -> Check:
    """On an accelerator a bad index ruins the context. Looking first costs a synchronisation."""

    def check(args: Args, kwargs: Kwargs) -> Followup | None:
        followup = then and then(args, kwargs)
        first = args[0] if args else next(tensors_in(kwargs))
        if not isinstance(first, Tensor) or first.is_cpu or first.is_meta:
            return followup
        if mode_for("index-range") != "strict" or is_capturing(first):
            return followup
        return looks, followup and followup[1]

    return check
