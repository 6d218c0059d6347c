"""Tensors that cannot be joined or split: cat, split and TensorDataset."""

from collections.abc import Sequence
from itertools import combinations

from torch import Tensor

from safetorch._core.finding import Finding
from safetorch._core.operand import Operand, listed
from safetorch._core.operation import Operation
from safetorch._core.row import rule
from safetorch._core.templates import told
from safetorch._core.tensors import is_integer, without
from safetorch._rules.axes import kept_dimension
from safetorch._rules.clashes import map_sizes, reordered
from safetorch._rules.datasets import empty_datasets
from safetorch._rules.slips import batches_differ, dropped_dimension
from safetorch._rules.upstream import lost_batch


@rule("shape", r"Tensors must have same number of dimensions|Dimension out of range")
def uneven_ranks(op: Operation) -> Finding | None:
    items = op.get("tensors")
    if type(items) not in (list, tuple) or op.row.rules:
        return None
    ranks = {item.dim(): item for item in items if isinstance(item, Tensor) and item.shape != (0,)}
    # Of two ranks, torch names both; so one that it does not name is an earlier value's.
    is_told = "out of range" not in op.message
    is_stale = is_told and len(ranks) < 3 and {*ranks} - {*op.numbers()}
    if is_stale or (len(ranks) < 2 and not is_told):
        return None
    pair = op.named(("tensors", ranks[rank]) for rank in sorted(ranks))
    fix = "give all the same number of dimensions: see where one has gained or lost its own"
    if len(pair) == 2 and type(op.get("dim", 0)) is int:
        fix = (
            lost_batch(pair[0])
            or kept_dimension(pair[1])
            or _one_apart(op, *pair)
            or _extra_dimension(op, *pair)
            or fix
        )
    return Finding(
        f"{op.title} cannot join {listed(pair if len(pair) > 1 else op.operands, 'shape')}, whose"
        " numbers of dimensions differ",
        fix,
    )


def _one_apart(op: Operation, small: Operand, large: Operand) -> str:
    """Advice, if a dimension of size 1 more or less lets them be joined."""
    rank, dim = len(large.shape), op.get("dim", 0)
    if len(small.shape) != rank - 1:
        return ""
    fits = [
        at
        for at in (dim % rank, *range(rank))
        if _agree((*small.shape[:at], 1, *small.shape[at:]), large.shape, dim % rank)
    ]
    ones = [at for at, n in enumerate(large.shape) if n == 1 and (at or not fits)]
    for at in ones if fits[:1] != [dim % rank] and 1 - rank <= dim < rank - 1 else ():
        if _agree(small.shape, without(large.shape, at), dim % (rank - 1)):
            return f"write {large}.squeeze({at})"
    if not fits:
        return ""
    at = fits[0]
    if made := dropped_dimension(small):
        return f"`{made}` drops a dimension: pass keepdim=True, or write {small}.unsqueeze({at})"
    if op.scene.is_assigned_below(small.text):
        return (
            f"where {small:name} is assigned without dimension {at}, which may be further down in a"
            f" loop, add .unsqueeze({at}), or keepdim=True to a reduction"
        )
    if at == 0 and large.shape[0] == 1 and dim % rank:
        return (
            "if a squeeze() without an argument took this batch of one, name its dimension; if it"
            f" never has a batch, write {small}.unsqueeze(0)"
        )
    return f"write {small}.unsqueeze({at})"


def _extra_dimension(op: Operation, small: Operand, large: Operand) -> str:
    rank, dim = len(small.shape), op.get("dim", 0)
    if rank == 2 and len(large.shape) > 3 and small.shape[0] == large.shape[0]:
        return (
            f"{large:name} holds maps and {small:name} vectors: turn each map into a vector, with"
            f" convolutions or {large}.flatten(1), and size the next layer for both; or, to join"
            " maps, expand each vector over the map"
        )
    if not len(large.shape) == rank + 1 > 1:
        return ""
    if dim % (rank + 1) and _agree(small.shape, large.shape[1:], dim % (rank + 1) - 1):
        return (
            f"{small:name} has no batch dimension: if an index or a loop has taken one sample of"
            " it, pass the whole batch; to share it, write"
            f" {small}.expand({large.shape[0]}{', -1' * rank})"
        )
    # A dimension that only the larger has is its last, and so the smaller's last too.
    own = min(dim, rank - 1) if dim >= 0 else max(dim, -rank) % rank
    for at in sorted(range(1, rank + 1), key=lambda at: (at == dim % (rank + 1), at <= dim)):
        if _agree(small.shape, without(large.shape, at), own):
            return (
                f"{small:name} has nothing for dimension {at} of {large:name}: to share it along"
                f" that, unsqueeze({at}) it and expand that to {large.shape[at]}; for one result in"
                f" all, pick one step of the other or reduce it, as with {large}.mean({at})"
            )
    return ""


@rule("shape", r"Sizes of tensors must match except in dimension")
def uneven_sizes(op: Operation) -> Finding | None:
    items = op.get("tensors")
    dim, *sizes, at = op.numbers()[:4]
    if type(items) not in (list, tuple) or at >= len(items):
        return None
    a, b = op.named([("tensors", items[0]), ("tensors", items[at])])
    if any(one.shape and n not in one.shape for one, n in zip((a, b), sizes, strict=True)):
        return None
    known = a.shape or b.shape
    fix = f"check that {dim} is the dimension to join along, and make them agree in every other"
    if len(a.shape) == len(b.shape) > dim and not _agree(a.shape, b.shape, dim):
        fix = _same_rank_fix(op, a, b, dim)
    elif len(known) >= 4 and dim == 1 and sizes[0] != known[0]:
        fix = map_sizes(*((a, b) if sizes[0] < sizes[1] else (b, a)))
    return Finding(
        f"{op.title} along dimension {dim} cannot join {a:shape} and {b:shape}",
        fix,
        [f"all other sizes must be equal, but one is {sizes[0]} and the other {sizes[1]}"],
    )


def _same_rank_fix(op: Operation, a: Operand, b: Operand, dim: int) -> str:
    differ = [at for at, n in enumerate(a.shape) if n != b.shape[at] and at != dim]
    first, is_display = differ[0], op["tensors"].text.startswith(("[", "("))
    short, long = sorted((a, b), key=lambda one: one.shape[first])
    could_join = _agree(a.shape, b.shape, first)
    if is_integer(short.tensor) and long.tensor.requires_grad and short.shape[first] == 1:
        return f"{short:name} holds ids and {long:name} scores: pick one first, as with argmax"
    # Written out one by one, they are parts of one batch; in a list, they are batches.
    if could_join and (dim == 0 if is_display else first == 0):
        return (
            f"they differ only in dimension {first}: to join them along that, pass dim={first}; if"
            f" {dim} is the one, pad or crop them to one size"
        )
    if 1 not in a.shape and (code := reordered(b, a.shape)):
        return f"they have the same sizes in another order: write {code}"
    fix = (
        f"make them one size in dimension {first}: mend the layer or step that gives the"
        f" {short.shape[first]} or the {long.shape[first]}; lengths can be padded or cropped"
    )
    if first == 0:
        fix = batches_differ(op, a, b)
    elif len(a.shape) >= 4 and dim == 1:
        fix, could_join = map_sizes(short, long), False
    fix += f"; or, if that is the one to join along, pass dim={first}" * could_join
    if swapped := _swapped(a, b, dim):
        return swapped + fix
    is_width = first == len(a.shape) - 1 and (first == 1 or 1 in (a.shape[dim], b.shape[dim]))
    if is_display and not is_width and all(short.shape[at] == 1 for at in differ):
        sizes = (str(n) if at in differ else "-1" for at, n in enumerate(long.shape))
        return (
            f"cat does not broadcast: to share {short:name}, write"
            f" {short}.expand({', '.join(sizes)}), with the sizes taken from {long:name}; otherwise"
            f" {fix}"
        )
    return fix


def _swapped(a: Operand, b: Operand, dim: int) -> str:
    """The start of advice, if swapping two dimensions of one lets them be joined."""
    is_likely = len(a.shape) == 3 or (len(a.shape) == 2 and 1 in a.shape + b.shape)
    for i, j in combinations(range(len(a.shape)), 2) if is_likely else ():
        fitting = []
        for one, other in ((b, a), (a, b)):
            size = list(one.shape)
            size[i], size[j] = size[j], size[i]
            fitting += [format(one, "name")] * _agree(size, other.shape, dim)
        if fitting:
            return (
                f"if {' or '.join(fitting)} has dimensions {i} and {j} the other way round, give it"
                f" .transpose({i}, {j}); otherwise "
            )
    return ""


def _agree(one: Sequence[int], other: Sequence[int], dim: int) -> bool:
    """Can two shapes of one length be joined along this dimension?"""
    return all(m == n or at == dim for at, (m, n) in enumerate(zip(one, other, strict=True)))


@rule("shape", r"split_with_sizes expects split_sizes to sum exactly")
def split_sizes(op: Operation) -> Finding:
    total, parts = op.numbers()[0], op.sizes()[-1]
    sizes = next(
        (
            one
            for one in op.scene.given
            if type(one.value) in (list, tuple) and tuple(one.value) == parts
        ),
        None,
    )
    named = f" in {sizes:name}" if sizes and sizes.text[:1].isalpha() else ""
    return Finding(
        f"the sizes {list(parts)}{named} add up to {sum(parts)}, but {op.data:shape} has {total}"
        " in that dimension",
        f"make the sizes add up to {total}, or make the tensor {sum(parts)} wide; check `dim` too,"
        " which is 0 unless given",
    )


@rule("shape", r"non-empty (list of Tensors|TensorList)|received an empty list of sequences")
def no_items(op: Operation) -> Finding:
    one = next((one for one in op.scene.given if type(one.value) in (list, tuple)), op["tensors"])
    made = f", from `{one.origin}`," if one.origin not in ("", "[]", one.text) else ""
    return Finding(
        f"{op.title} has nothing to join: {one:name}{made} is empty"
        if one.text
        else f"{op.title} was given an empty list",
        "see why nothing went into it: a file pattern or filter that matched nothing, or a loop"
        " that did not run; if that may happen, skip the batch, or use an empty tensor, when it is"
        " empty",
        empty_datasets(op),
    )


@rule("shape", r"zero-dimensional tensor \(at position \d+\) cannot be concatenated")
def single_number(op: Operation) -> Finding:
    at, items = op.numbers()[0], op.get("tensors")
    items = items if type(items) in (list, tuple) and at < len(items) else ()
    one = op.scene.operand(items[at], "tensors") if items else Operand(None, "tensors")
    rank = max((item.dim() for item in items if isinstance(item, Tensor)), default=0)
    fix = "if all are single numbers, use torch.stack; if not, give this one .reshape(1)"
    if rank:
        fix = f"give it the dimensions of the others: {one}.reshape({', '.join('1' * rank)})"
    elif items and all(isinstance(item, Tensor) for item in items):
        fix = "use torch.stack, which makes that dimension"
    named = f", {one:name}," * bool(one.text)
    what = (
        f"item {at} given to {op.title}{named} is a single number, with no dimension to join along"
    )
    return Finding(what, lost_batch(one) or fix)


RULES = (
    no_items,
    uneven_sizes,
    split_sizes,
    single_number,
    told(
        "shape",
        r"Size mismatch between tensors",
        "TensorDataset needs one row per sample in each tensor, and was given {given}",
        "give all the same size in dimension 0: check for one that was transposed, flattened,"
        " split differently, or joined end to end where it should have been stacked",
    ),
)
