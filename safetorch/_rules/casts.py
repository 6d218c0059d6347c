"""When a cast keeps the data, and how to write it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from safetorch._compat.autograd import is_custom, sequence_number
from safetorch._core.finding import Change, Finding, Repair
from safetorch._core.operand import Operand, listed
from safetorch._core.operation import Operation
from safetorch._core.row import Trait
from safetorch._core.tensors import dtype_name, first_where, is_integer
from safetorch._rules.late_casts import Way, is_inside_a_transformer, too_late

DTYPE_ERRORS = (
    r"(?i)dtype|scalar ?type|type .*should be the same|not implemented for '|Long|floating point"
    r"|can't be cast|boolean|bool tensor|Integral inputs|mkldnn|could not create a primitive"
    r"|Expected tensor for argument|must have the type|to have type \w+ but got"
    r"|arguments of same type|non-float inputs"
)
_METHODS = {
    torch.float32: "float()",
    torch.float64: "double()",
    torch.float16: "half()",
    torch.bfloat16: "bfloat16()",
    torch.int64: "long()",
    torch.bool: "bool()",
}
Refusal = tuple[str, str]  # why the cast is not made, and what to do instead
_ROUNDINGS = ("Round", "Floor", "Ceil", "Trunc", "Sign")
_CUTS_GRADIENT = (
    "it requires grad, and no gradient flows through an index, a class number or a mask",
    "to train what made it, multiply by it instead (x * gate, one_hot @ table); if not, convert it"
    " with .long() or .bool()",
)


def method(dtype: torch.dtype) -> str:
    return "." + _METHODS.get(dtype, f"to({dtype})")


def exact_limit(dtype: torch.dtype) -> int:
    """From this magnitude on, the float type no longer tells neighbouring integers apart."""
    return int(2 / torch.finfo(dtype).eps)


def refusal(tensor: Tensor, dtype: torch.dtype) -> Refusal | None:
    """Why this cast would lose data, or None if it would at most round."""
    is_float = dtype.is_floating_point or dtype.is_complex
    learns, tensor = not is_float and _passes_gradients(tensor), tensor.detach()
    if tensor.is_complex() and not dtype.is_complex:
        return "a cast would drop the imaginary part", "take .abs(), .real or view_as_real()"
    if tensor.numel() == 0:
        return None
    if not is_float:
        return _refusal_to_integers(tensor, dtype) or (_CUTS_GRADIENT if learns else None)
    if is_integer(tensor):
        lost = tensor.to(dtype).real.to(tensor.dtype) != tensor
        lost |= tensor.to(dtype).isinf()
        why = "cannot be held exactly by"
    else:
        largest = torch.finfo(dtype).max
        if torch.promote_types(tensor.dtype, dtype) is dtype:
            return None
        if not tensor.is_complex():
            rows = tensor.reshape(-1, tensor.size(-1) if tensor.dim() > 1 else 1)
            low, high = rows.amin(0), rows.amax(0)  # several times faster than aminmax
            if max(-low.min().item(), high.max().item()) <= largest:
                return _wiped_out(tensor, low, high, dtype)
        lost, why = tensor.to(dtype).isinf() & tensor.isfinite(), "overflows"
    if not lost.any():
        return None
    fix = "shift or scale the data into range first, or work in a wider type"
    return f"{first_where(lost, tensor)} {why} {dtype_name(dtype)}", fix


def _wiped_out(tensor: Tensor, low: Tensor, high: Tensor, dtype: torch.dtype) -> Refusal | None:
    """Rounding is fine, unless it leaves little of the differences between the values.

    `low` and `high` bound each feature. Half precision is coarse by choice, so for that the
    tensor is judged as a whole; and a spread of a few roundings of the source is only noise.
    """
    limits, noise = torch.finfo(dtype), 64 * torch.finfo(tensor.dtype).eps
    is_half = dtype.itemsize < 4
    coarse, tiny = (
        (0.5 * limits.eps, limits.tiny * limits.eps) if is_half else (8 * limits.eps, limits.tiny)
    )
    fix = (
        "subtract an offset or scale the data first, while it is still precise, or work in a wider"
        " type"
    )
    name = dtype_name(dtype)
    wiped = f"{name} would leave little or nothing of the differences between these values", fix
    least, most = low.min().item(), high.max().item()
    largest = max(-least, most)
    if noise * largest < most - least < coarse * largest or 0 < largest < tiny:
        return wiped
    features = [] if is_half or tensor.dim() < 2 else [(low, high)]
    if features and tensor.dim() > 2:  # a convolution has its features in dimension 1
        others = [at for at in range(tensor.dim()) if at != 1]
        features.append((tensor.amin(others), tensor.amax(others)))
    for low, high in features:
        size = torch.maximum(-low, high)
        spread = (high - low) / size
        if spread.min().item() >= coarse and size.min().item() >= tiny:
            continue
        has_samples = tensor.numel() >= 4 * size.numel()  # one tiny value is no tiny feature
        if ((spread > noise) & (spread < coarse) | (size > 0) & (size < tiny) & has_samples).any():
            return wiped
    if largest > exact_limit(dtype):
        # Whole numbers that a cast changes are counts, ids or times. Many a float32 above 256 is
        # whole by chance, so for half precision they all must be.
        whole = tensor.frac() == 0
        lost = whole & (tensor.abs() < exact_limit(tensor.dtype)) & (tensor.to(dtype) != tensor)
        if lost.any() and (not is_half or whole.all()):
            return f"{first_where(lost, tensor)} cannot be held exactly by {name}", fix
    return None


def _passes_gradients(tensor: Tensor) -> bool:
    """Does it require grad, other than through a rounding, whose gradient is zero?"""
    node: Any = tensor.grad_fn
    for _ in range(8):  # enough for the views and clamps that follow a rounding
        if node is None or len(node.next_functions) != 1 or node.name().startswith(_ROUNDINGS):
            break
        node = node.next_functions[0][0]
    # A Function named RoundSTE is there to let the gradient through.
    is_rounded = node is not None and node.name().startswith(_ROUNDINGS) and not is_custom(node)
    return tensor.requires_grad and torch.is_grad_enabled() and not is_rounded


def _refusal_to_integers(tensor: Tensor, dtype: torch.dtype) -> Refusal | None:
    if dtype == torch.bool:
        other = (tensor != 0) & (tensor != 1)
        fix = "say which entries are meant with a comparison, such as mask != 0"
        return (f"{first_where(other, tensor)} is neither 0 nor 1", fix) if other.any() else None
    if tensor.is_floating_point():
        fractional = (tensor != tensor.round()) | tensor.isinf()
        if fractional.any():
            fix = (
                "check that this is the right tensor and unscaled; if a division made it, use // in"
                " place of /"
            )
            return f"{first_where(fractional, tensor)} is a fraction, not a whole number", fix
        coarse = tensor.abs() >= exact_limit(tensor.dtype)
        if coarse.any():
            why = f"{dtype_name(tensor.dtype)} is too narrow to have held it exactly"
            fix = "keep these numbers as integers (int64) from the start"
            return f"{first_where(coarse, tensor)} may have been rounded: {why}", fix
    wide = tensor.long()
    lost = (wide.to(dtype).long() != wide) | (wide.to(tensor.dtype) != tensor)
    lost |= (wide < 0) & (not tensor.dtype.is_signed)
    if lost.any():
        return f"{first_where(lost, tensor)} does not fit {dtype_name(dtype)}", "use a wider type"
    return None


def pixel_refusal(one: Operand, dtype: torch.dtype) -> Refusal | None:
    if one.tensor.dtype != torch.uint8:
        return None
    fix = (
        f"scale pixels with {one}{method(dtype)} / 255; for plain counts, or a model that was"
        f" trained on 0 to 255, {one}{method(dtype)}"
    )
    return "uint8 usually means pixels from 0 to 255, which need scaling as well as a cast", fix


def named(op: Operation, role: str, tensor: Tensor) -> Operand:
    """Behind a layer such as Flatten, the cast belongs on what the user's line passed in."""
    one = op.scene.operand(tensor, role)
    if not one.text and role == "input":
        alike = [
            g for g in op.scene.given if g.tensor is not None and g.tensor.dtype is tensor.dtype
        ]
        return alike[0] if len(alike) == 1 and alike[0].text else one
    return one


def _may_feed(tensor: Tensor, other: Tensor) -> bool:
    """Could another argument have been computed from this one?"""
    if other is tensor or not tensor.requires_grad or other.grad_fn is None:
        return False
    return tensor.is_leaf or sequence_number(tensor.grad_fn) < sequence_number(other.grad_fn)


def cast_or_explain(
    op: Operation,
    wrong: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
    need: str,
    refused: Refusal | None = None,
    assumes: str = "",
) -> Finding | None:
    """Repair by casting the tensors in `wrong`, unless that would lose data or is `refused`."""
    wrong = list(wrong)
    if not wrong:
        return None
    operands = [named(op, role, tensor) for role, tensor in wrong]
    given, code = listed(operands, "dtype"), "{}" + method(dtype)
    if dtype is torch.bfloat16 and isinstance(op.get("input"), PackedSequence):
        code = f"{{}}.to({dtype})"  # it has no method of that name
    fix = "pass " + " and ".join(dict.fromkeys(map(code.format, operands)))
    if len({id(tensor) for _, tensor in wrong}) < len(wrong):  # attention asks if query is key
        fix += ", cast once for all its places"
    if any(_may_feed(tensor, other) for _, tensor in wrong for _, other in op.tensors()):
        fix += ", cast after the other arguments are computed"  # or its gradients sum otherwise
    if (way := Way.to(op)).gives(op, wrong[0][1].dtype):
        fix = f"convert the whole model with {method(dtype)}, and any float input or constant too"
        if way.only_looks_up(wrong[0][1], dtype):
            fix = (
                f"cast the rows that the Embedding returns with {method(dtype)}; or, if nothing"
                " else uses its table, that"
            )
    for _, tensor in wrong:
        if not (refused or op.scene.may_read(tensor)):
            return Finding(
                f"{op.full_title} was given {given}, but {need}", f"if that keeps its values, {fix}"
            )
        refused = refused or refusal(tensor, dtype)
    if refused:
        what = f"{op.full_title} was given {given}, but {need}"
        return Finding(what, refused[1], [f"a plain cast may be wrong: {refused[0]}"])
    changes = [Change(role, tensor, lambda old: old.to(dtype), code) for role, tensor in wrong]
    repair = Repair(f"cast a copy to {dtype_name(dtype)}", changes)
    what, notes = f"{op.title} was given {given}, but {need}", [assumes] if assumes else []
    if dtype in (torch.float16, torch.bfloat16) and not op.has(Trait.WRITES):
        fix += (
            "; if this line also runs in float32, cast with .to(...) to the dtype of what it meets;"
            " if half precision is not meant, convert the model with .float()"
        )
    if late := next(filter(None, (too_late(op, way, one, dtype) for _, one in wrong)), ""):
        if dtype.is_complex and way.earlier:  # those may take only real numbers
            fix = f"cast it with {method(dtype)} just before this layer"
        elif any(is_inside_a_transformer(op, one) for _, one in wrong):
            fix = (
                "give the Transformer's float inputs and all its weights one dtype; bool masks stay"
            )
        return Finding(what, fix, [*notes, f"not repaired: {late}"])
    return Finding(what, fix, notes, repair)
