"""Targets and class weights of the standard losses."""

from functools import cache

import torch
from torch import Tensor

from safetorch._compat.autograd import in_backward, saving_through_hooks
from safetorch._compat.memory import undispatched
from safetorch._compat.tracing import has_users_mode
from safetorch._core.finding import Finding
from safetorch._core.operation import Operation
from safetorch._core.row import Args, Followup, Kwargs, Trait, rule
from safetorch._core.tensors import (
    PLAIN,
    dtype_name,
    first_where,
    in_autocast,
    is_integer,
    plain,
    shape,
)
from safetorch._engine.call import guards_by_code
from safetorch._rules.bad_values import with_source_of_nan
from safetorch._rules.casts import DTYPE_ERRORS, cast_or_explain, pixel_refusal


@rule("target-dtype", DTYPE_ERRORS)
def class_target(op: Operation) -> Finding | None:
    logits, target = op.tensor("input"), op.tensor("target")
    if logits is None or target is None:
        return None
    if is_integer(logits):
        what = f"{op.title} needs float scores first, but was given {op['input']:dtype}"
        return Finding(
            what,
            "pass the model's raw output first, without argmax or .long(), and then the target",
        )
    if op.has(Trait.SOFT_TARGET) and target.shape == logits.shape:
        return _integer_probabilities(op, logits, target) if is_integer(target) else None
    if target.dtype == torch.int64:
        return None
    if not op.scene.may_read(target):
        return cast_or_explain(op, [("target", target)], torch.int64, "class numbers must be int64")
    refused = None
    if op.has(Trait.LISTS_CLASSES):
        if ((target == 0) | (target == 1)).all():
            fix = "use multilabel_soft_margin_loss, or list each row's classes and pad with -1"
            refused = "a target of zeros and ones marks classes, and does not number them", fix
    elif target.shape == logits.shape and logits.dim() == 1:
        fix = "for one score per sample, use binary_cross_entropy_with_logits (BCEWithLogitsLoss)"
        refused = (
            "the input has one dimension, which is read as the classes of a single sample",
            fix,
        )
    elif target.shape == logits.shape:
        fix = "pass class numbers, as with target.argmax(1), or use cross_entropy"
        refused = "a target shaped like the input holds probabilities, not class numbers", fix
    elif logits.dim() > 1 and logits.size(1) == 1:
        fix = "give the model one output per class, or keep one and use BCEWithLogitsLoss"
        refused = "the input has one score per sample, so there is only one class", fix
    need = "class numbers must be int64"
    return cast_or_explain(op, [("target", target)], torch.int64, need, refused)


def _integer_probabilities(op: Operation, logits: Tensor, target: Tensor) -> Finding | None:
    refused = None
    if logits.dim() == 1:
        one = op["target"]
        fix = (
            f"if {op['input']:name} holds one score for each sample, use"
            f" binary_cross_entropy_with_logits with {one}.float(), or give the model an output for"
            f" each class; if it is one sample's scores, pass its class number, {one}.argmax()"
        )
        refused = "an input with one dimension is read as the classes of a single sample", fix
    elif logits.dim() < 2 or logits.size(1) < 2 or (target < 0).any() or (target.sum(1) != 1).any():
        fix = (
            "pass one class number per sample; for a single output or several labels at once,"
            f" use binary_cross_entropy_with_logits with {op['target']}.float()"
        )
        refused = f"the target has the input's shape {shape(logits)} but is not one-hot", fix
    need = "a target shaped like the input holds float probabilities"
    return cast_or_explain(op, [("target", target)], logits.dtype, need, refused)


@rule("target-dtype", r"lengths must be integral")
def sequence_lengths(op: Operation) -> Finding | None:
    lengths = op.tensors("input_lengths", "target_lengths")
    wrong = [(name, tensor) for name, tensor in lengths if not is_integer(tensor)]
    refused = None
    if any((tensor <= 1).all() for _, tensor in wrong):
        fix = "multiply relative lengths by the padded length, round them, and pass .long()"
        refused = "none is above 1, so they may be fractions of the padded length", fix
    return cast_or_explain(op, wrong, torch.int64, "lengths must be integers", refused)


@rule("target-dtype", DTYPE_ERRORS)
def class_weights(op: Operation) -> Finding | None:
    if op.tensor("input") is None:
        return None
    dtype = op.get("input").dtype
    if in_autocast(op.get("input")) and dtype != torch.float64:
        dtype = torch.float32  # autocast computes losses in float32
    wrong = [(n, t) for n, t in op.tensors("weight", "pos_weight") if t.dtype != dtype]
    if not dtype.is_floating_point:
        return None
    if (
        wrong
        and dtype.itemsize == 2
        and wrong[0][1].is_floating_point()
        and wrong[0][1].itemsize > 2
    ):
        return _widened(op, "its weights are more precise")
    return cast_or_explain(op, wrong, dtype, f"its input is {dtype_name(dtype)}")


@rule("target-dtype", DTYPE_ERRORS)
def float_target(op: Operation) -> Finding | None:
    prediction, target = op.tensor("input"), op.tensor("target")
    if prediction is None or target is None:
        return None
    dtype = prediction.dtype
    if in_autocast(prediction) and dtype != torch.float64:
        dtype = torch.float32
    if is_integer(prediction) and op.kind is not None:
        fix = (
            "pass the model's raw output, without argmax, rounding or a threshold, and then the"
            " target"
        )
        if op.has(Trait.UNIT_TARGET) and op.scene.may_read(target) and (target > 1).any():
            fix += "; for a target of class numbers or positions, use cross_entropy"
        return Finding(
            f"{op.title} needs a float prediction first, but was given {op['input']:dtype}", fix
        )
    if target.dtype == dtype or not prediction.is_floating_point():
        return None
    options = op.get("weight") is not None, op.get("beta") == 0  # each picks another formula
    if op.kind is None and not _fails_in_backward(op.row.path, dtype, target.dtype, *options):
        return None
    if op.has(Trait.UNIT_TARGET) and (outside := _outside_unit_range(op, "target")):
        return outside
    is_pixels = target.dtype is torch.uint8 and (
        not op.scene.may_read(target) or (target > 1).any()
    )
    refused = pixel_refusal(op["target"], dtype) if is_pixels else None
    need = f"its input is {dtype_name(dtype)}"
    if dtype.itemsize == 2 and target.is_floating_point() and not target.dtype.is_complex:
        finding = _widened(op, f"its target is {dtype_name(target.dtype)}")
    else:
        finding = cast_or_explain(op, [("target", target)], dtype, need, refused)
    if op.kind is not None or finding is None:
        return finding
    # The forward pass works, so without a safe cast there is nothing to say before backward.
    finding = finding._replace(notes=["the backward pass would fail"], kind=op.scene.error_to_come)
    return finding if finding.repair else None


def _widened(op: Operation, need: str) -> Finding | None:
    """Half precision would turn a label of 0.999 into 1, so the loss is computed in float32."""
    floats = (
        pair
        for pair in op.tensors("input", "target", "weight", "pos_weight")
        if pair[1].is_floating_point()
    )
    return cast_or_explain(
        op, [pair for pair in floats if pair[1].dtype is not torch.float32], torch.float32, need
    )


def check_target(args: Args, kwargs: Kwargs) -> Followup | None:
    """Some losses accept a mixture of dtypes and fail in backward, when it is too late."""
    prediction = args[0] if args else kwargs["input"]
    target = args[1] if len(args) > 1 else kwargs["target"]
    if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
        return None
    if prediction.dtype is target.dtype or not prediction.requires_grad:
        return None
    if type(plain(prediction)) not in PLAIN or type(plain(target)) not in PLAIN or has_users_mode():
        return None  # a subclass or a mode may convert them itself
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    if in_autocast(prediction) and target.dtype.itemsize == 2:
        return None
    if in_backward() and not saving_through_hooks():
        return None  # a reentrant checkpoint's first run has given the loss, without a cast
    return float_target, None


@cache
def _fails_in_backward(
    loss: str, prediction: torch.dtype, target: torch.dtype, is_weighted: bool, is_l1: bool
) -> bool:
    """Which mixtures fail depends on the release of torch, so ask torch, on one number."""
    # Not by its name, which may lead to a wrapper of the user's.
    function = next(one.original for one in guards_by_code.values() if one.row.path == loss)
    function = getattr(function, "__wrapped__", function)  # the swap's original may be patched
    with undispatched(), torch.autocast("cpu", enabled=False):
        ones = [torch.ones(1, dtype=dtype, device="cpu") for dtype in (prediction, target)]
        options = {"weight": ones[0].clone()} if is_weighted else {"beta": 0.0} if is_l1 else {}
        try:
            # Hooks of our own, or a surrounding checkpoint would count the saved tensors.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                result = function(ones[0].requires_grad_(), ones[1], **options)
        except (RuntimeError, TypeError):
            return False  # it fails at once, and is repaired then
        try:
            torch.autograd.grad(result, ones[0])
        except RuntimeError:
            return True
    return False


def _into_unit_range(target: Tensor) -> str:
    """The values show what a target holds."""
    levels = target.unique()[:257].tolist()
    if levels[0] < -1 or levels[-1] > 255 or any(level % 1 for level in levels):
        return (
            "to predict a quantity, use mse_loss; to keep this loss, scale the target into 0 to 1"
            " (undo any normalisation)"
        )
    if set(levels) <= {-1, 1}:
        return "map -1 and 1 to 0 and 1 with (target + 1) / 2"
    if levels[0] < 0:
        return "if -1 marks items to ignore, leave those out of both sides; this loss ignores none"
    if set(levels) <= {0, 255}:
        return "it holds only 0 and 255, as a mask saved as an image does: scale it with / 255"
    if levels[-1] > 2 * len(levels) + 20 or len(levels) > 100:
        return (
            "these look like pixels from 0 to 255: scale them with / 255 where they are loaded, so"
            " that a model that is given the same images gets them scaled too"
        )
    return (
        "if there are two classes, number them 0 and 1; for more, use cross_entropy, with one"
        " output for each"
    )


def _outside_unit_range(op: Operation, role: str) -> Finding | None:
    one = op[role]
    if not op.scene.may_read(one.tensor):
        return None
    values = one.tensor.detach()
    outside = ~((values >= 0) & (values <= 1))
    if not outside.any():
        return None
    has_nan = bool(values.isnan().any())
    first = first_where(values.isnan() if has_nan else outside, values)
    what = f"{op.title} needs values between 0 and 1, but {one:name} holds {first}"
    if has_nan:
        return with_source_of_nan(op, what)
    if role == "input":
        return Finding(
            what, "for raw scores, use binary_cross_entropy_with_logits (BCEWithLogitsLoss)"
        )
    return Finding(what, _into_unit_range(values))


@rule("target-range", r"between 0 and 1")
def unit_range(op: Operation) -> Finding | None:
    finding = _outside_unit_range(op, "target") or _outside_unit_range(op, "input")
    return finding and finding._replace(kind=RuntimeError)


@rule("target-dtype", r"Found dtype \w+ but expected")
def mixture_in_backward(op: Operation) -> Finding:
    fix = "give the loss a target of the prediction's dtype, as with target.float()"
    return Finding("backward met two dtypes, most likely in the loss", fix)
