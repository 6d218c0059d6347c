"""A tensor, shape or result taken apart into more or fewer things than it holds."""

import re

import torch
from torch import nn

from safetorch._core.finding import Finding
from safetorch._core.operation import Operation
from safetorch._core.row import rule
from safetorch._core.tensors import items_of, tensors_in
from safetorch._rules.upstream import lost_batch
from safetorch._rules.values import missing_return
from safetorch._source.values import is_a


@rule("shape", r"(not enough|too many) values to unpack")
def unpacked(op: Operation) -> Finding | None:
    whole, count = op["input"], op.get("count")
    if type(count) is not int:
        return None
    layer = op.scene.evaluate(whole.text.partition("(")[0]) if "(" in whole.text else None
    if is_a(layer, nn.RNNBase):
        state = "(h, c)" if is_a(layer, nn.LSTM) else "h"
        return Finding(
            f"{type(layer).__name__} returns two things: its outputs, and its state {state}",
            f"write out, {state} = ...",
        )
    if whole.is_unknown and is_a(layer, nn.Module):
        return Finding(
            f"{type(layer).__name__} does not return {count} things",
            "unpack as many as its forward returns, in this mode; one tensor takes one name",
        )
    if type(whole.value) is torch.Size and len(whole.value) != count:
        source = re.sub(r"\.(shape|size\(\))$", "", whole.text)
        fix = (
            f"unpack {len(whole.value)} names, or remove the extra dimension where the tensor is"
            " made"
        )
        if source != whole.text and len(whole.value) == count - 1:
            fix = (
                f"add the missing dimension ({source}.unsqueeze(0) for a batch of one), or unpack"
                f" {count - 1} names"
            )
            fix = lost_batch(op.scene.part(source)) or fix
        return Finding(
            f"{whole:name} is {tuple(whole.value)}, which is {len(whole.value)} sizes for {count}"
            " names",
            fix,
        )
    if whole.shape and whole.shape[0] != count:
        fix = "if a tuple was expected, check what is returned or yielded here"
        if found := re.search(r"\barg(max|min)\([^()]*\)$", whole.text):
            fix = f"arg{found[1]} gives only the positions: take one name, or use {found[1]}"
        fix += f"; for its columns, use {whole}.unbind(-1)" if whole.shape[-1] == count else ""
        return Finding(
            f"{whole:shape} is one tensor, and unpacks into its {whole.shape[0]} rows, not into"
            f" {count} names",
            fix,
        )
    items = list(items_of(whole.value)) if is_a(whole.value, (list, tuple)) else []
    if items and len(items) != count and next(tensors_in(items), None) is not None:
        fix = f"unpack {len(items)} names"
        if re.search(r"\bsplit\(", whole.origin):
            fix = f"split takes the size of each part: for {count} parts, use chunk({count}, dim)"
        elif re.search(r"\bunbind\(", whole.origin):
            fix = f"unbind gives a part for each row unless told: pass the dim of size {count}"
        elif re.search(r"\bchunk\(", whole.origin):
            fix = "chunk gives fewer parts of a short dimension: check `dim`, and that size"
        return Finding(f"{whole:name} holds {len(items)} items for {count} names", fix)
    return None


@rule(
    "shape",
    r"iteration over a 0-d tensor|len\(\) of a 0-d tensor|invalid index of a 0-dim tensor"
    r"|0-dim(ensional)? tensor.* (slice|index)|slice\(\) cannot be applied to a 0-dim",
)
def single_number(op: Operation) -> Finding:
    one = op.data
    fix = (
        f"if it is always one number, as a loss is, write {str(one).removesuffix('.data')}.item();"
        " if one for each sample is expected, do not reduce them (for a loss, reduction='none');"
        f" if it may hold several, keep their dimension with {one}.reshape(-1)"
    )
    said = "".join(given.text for given in op.scene.given[:1])
    if "slice" in op.message:
        fix = (
            "keep that dimension where the tensor is made: squeeze() without an argument takes a"
            " batch of one too, and so does an int as an index"
        )
    elif "len()" not in op.message and (found := re.search(r"\b(max|min)\([^(),]*\)$", said)):
        fix = f"{found[1]} gives values and positions only along a dimension: pass one, as in dim=1"
    elif any(op.scene.callee.value is builtin for builtin in (any, all, sum, max, min)):
        name = op.scene.callee.text
        fix = f"Python's {name}() loops over its argument: write torch.{name}(...)"
    elif any(
        {"type", "Variable"} <= {*frame.f_code.co_names}
        for frame in op.scene.frames[:3]
        if frame.f_code.co_argcount
    ):
        fix = (
            "type(x) is never Variable now, so tensors are taken apart as if they were tuples: test"
            " with isinstance(x, torch.Tensor)"
        )
    return Finding(
        f"{one:name} is a single number, with no dimension to index or loop over",
        lost_batch(one) or fix,
    )


@rule("shape", r"^tuple index out of range")
def no_such_size(op: Operation) -> Finding | None:
    sizes, at = op["input"], op.get("indices")
    if type(sizes.value) is not torch.Size or type(at) is not int:
        return None
    source = re.sub(r"\.(shape|size\(\))$", "", sizes.text)
    return Finding(
        f"{sizes:name} is {tuple(sizes.value)}, so there is no dimension {at}",
        lost_batch(op.scene.part(source))
        or "restore the dimension that the tensor lacks with unsqueeze, as for a batch of one or a"
        " grey image; for its last size, write [-1]",
    )


@rule("module", r"cannot unpack non-iterable NoneType")
def nothing_returned(op: Operation) -> Finding | None:
    fix = missing_return(op, op["input"])
    return Finding(f"`{op['input'].origin}` is None", fix) if fix else None


RULES = (nothing_returned, unpacked, single_number, no_such_size)
