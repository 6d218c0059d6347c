"""Tensors that outrun their storage."""

from __future__ import annotations

import gc
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Parameter
from torch.overrides import has_torch_function

from safetorch._call import WARILY, Args, Call, Followup, Kwargs
from safetorch._finding import Change, Finding, Repair, rule
from safetorch._internals import RawTensor, has_own_memory, unobserved
from safetorch._switch import PATCH
from safetorch._tensors import bytes_needed, live_tensors, root_of, shape, span, tensors_in


def outruns(tensor: Tensor) -> bool:
    with unobserved():
        return has_own_memory(tensor) and bytes_needed(tensor) > tensor.untyped_storage().nbytes()


def any_outruns(values: Any, kwargs: Kwargs | None = None) -> bool:
    """Look through arguments. Under the swap this runs on every call, hence the shortcuts."""
    if has_torch_function(values):
        return any(map(outruns, tensors_in((values, kwargs))))
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            try:
                spare = value.untyped_storage().nbytes() - value.nbytes
                offset = value.storage_offset()
                if value.is_contiguous() and spare >= (offset and offset * value.itemsize):
                    continue
            except RuntimeError:  # sparse, batched and the like have no storage to outrun
                continue
            if outruns(value):
                return True
        elif kind is int or value is None:
            continue
        elif isinstance(value, (tuple, list)):
            if value and type(value[0]) is not int and any_outruns(value):
                return True
        elif issubclass(kind, Tensor) and outruns(value):
            return True
    return any_outruns(tuple(kwargs.values())) if kwargs else False


def layer_outruns(args: Args, kwargs: Kwargs) -> bool:
    return any_outruns((*args[1:], *args[0]._parameters.values()), kwargs)


def look_for_shrunken() -> None:
    """At patch(): skip the checks if no tensor needs them, until `watch_resize` sees one."""
    canary = RawTensor.__new__(Tensor)
    alive = live_tensors()
    if any(tensor is canary for tensor in alive) and not gc.get_freeze_count():
        try:
            PATCH.storage_at_risk = any_outruns(alive)
        except Exception:  # someone's exotic tensor: keep checking
            PATCH.storage_at_risk = True


def watch_resize(args: Args, kwargs: Kwargs) -> None:
    if args[1] < args[0].nbytes():
        PATCH.storage_at_risk = True


@rule("storage", r"not resizable")
def failed_resize(call: Call) -> None:
    """torch sets the new shape before it finds that the storage cannot grow."""
    PATCH.storage_at_risk = True


def _named_tensors(call: Call) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in call.tensors():
        items = call.get(name)
        if isinstance(items, (list, tuple)) and outruns(tensor):
            name += f"[{next(i for i, item in enumerate(items) if item is tensor)}]"
        yield name, tensor
    if isinstance(layer := call.get("input" if call.row.writes else "self"), nn.Module):
        # Before the call, a submodule's weights may be about to be gathered by a hook.
        yield from layer.named_parameters(recurse="torage" in call.message)


def _torch_copes(call: Call, name: str, tensor: Tensor) -> bool:
    if call.row.reads == WARILY:  # a convolution's bias is the exception: it crashes
        is_layer_bias = name == "bias" and call.get("self") is not None
        return tensor.untyped_storage().nbytes() == 0 and not is_layer_bias
    if call.row.name.startswith("Tensor.reshape") and name == "input":
        # FSDP reshapes released weights on purpose, which is harmless unless it must copy.
        ghost = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
        return call.guard.original(ghost, *call.args[1:], **call.kwargs)._base is not None
    return False


@rule("storage", r".")
def outrun(call: Call) -> Finding | None:
    if not (call.guard.switch.storage_at_risk or re.search("torage|allocated", call.message)):
        return None
    short = [(name, tensor) for name, tensor in _named_tensors(call) if outruns(tensor)]
    if call.kind is None:
        short = [(name, tensor) for name, tensor in short if not _torch_copes(call, name, tensor)]
    if not short:
        return None
    name, tensor = next((found for found in short if found[0] != "out"), short[0])
    has, needs = tensor.untyped_storage().nbytes(), bytes_needed(tensor)
    state = "has been released, so its data is not allocated" if has == 0 else "has been shrunk"
    what = f"{call.title_in_model()} needs `{name}`, whose storage {state}"
    notes = [
        f"its shape {shape(tensor)} takes {needs} bytes: out of bounds for storage of size {has}"
    ]
    if name == "out" and call.kind is None and needs == tensor.nbytes == root_of(tensor).nbytes:
        change = Change("out", tensor, _with_new_storage, "")
        repair = Repair("gave the buffer new storage", [change], edit="allocate")
        fix = "before this call, out.untyped_storage().resize_(out.nbytes), or leave out= away"
        return Finding(what, fix, notes, repair)
    notes.append(f"the storage has {has} bytes, as after untyped_storage().resize_({has})")
    fix = (
        "the values are gone: clone() the tensor before it is freed, or, if FSDP or an offloader"
        " freed it, use it only where that wrapper has gathered it"
    )
    return Finding(what, fix, notes)


def _with_new_storage(out: Tensor) -> Tensor:
    out.untyped_storage().resize_(out.nbytes)
    return out


SUSPECT: Followup = (outrun, None)


@rule("storage", r"setStorage.*out of bounds")
def race(call: Call) -> Finding | None:
    """`outrun` has just found every tensor in bounds."""
    if not call.row.retries:
        return None
    return Finding(
        f"{call.title} found a storage too small, but it is large enough at a second look",
        "if another thread moves this tensor to shared memory, call share_memory_() beforehand",
        repair=Repair(
            "tried once more", run=lambda: call.guard.original(*call.args, **call.kwargs)
        ),
    )


@rule("storage", r"setStorage.*out of bounds")
def strided_past_the_end(call: Call) -> Finding | None:
    tensor = call.get("input")
    offset = call.get("storage_offset")
    offset = tensor.storage_offset() if offset is None else offset
    reach = offset + span(call.get("size"), call.get("stride"))
    has = tensor.untyped_storage().nbytes() // tensor.element_size()
    if reach <= has:
        return None
    return Finding(
        f"as_strided would reach {reach} elements into a storage that holds {has}",
        "make the size smaller; for sliding windows, tensor.unfold(dim, width, step) counts them",
        [f"size {tuple(call.get('size'))}, stride {tuple(call.get('stride'))}, offset {offset}"],
    )
