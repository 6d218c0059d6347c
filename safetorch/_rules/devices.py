"""Data left on the CPU when the layer is on an accelerator, and lengths left on the accelerator."""

from __future__ import annotations

from torch import nn

from safetorch._call import Call
from safetorch._finding import Change, Finding, Repair, rule
from safetorch._rules.dtypes import weights_of

_DEVICE_ERRORS = (
    r"same device|found at least two devices|should be the same|on different devices"
    r"|[Ee]xpected .*device|Tensor on device"
)


@rule("device", _DEVICE_ERRORS)
def left_behind(call: Call) -> Finding | None:
    weights = [] if "target" in call.parameters else weights_of(call)
    anchors = weights or [tensor for _, tensor in call.tensors("input", "query")]
    devices = {tensor.device for tensor in anchors} | {
        t.device for _, t in call.tensors() if t.dim()
    }
    if len(devices) < 2 or not anchors:
        return None
    home = anchors[0].device
    # A layer that is guarded through its functional has passed its weights as arguments.
    movable = {id(t) for _, t in call.read_only_tensors() if not isinstance(t, nn.Parameter)}
    movable -= set(map(id, anchors))
    astray = [(n, t) for n, t in call.tensors() if t.device != home and (t.dim() or not t.is_cpu)]
    names = list(dict.fromkeys(name for name, _ in astray))
    owner = "its weights are" if weights else "its input is"
    if not astray or any(anchor.device != home for anchor in anchors):
        what = f"the weights of {call.title_in_model()} are on more than one device"
        return Finding(what, "move the whole model with model.to(device)")
    what = f"was given `{'`, `'.join(names)}` on {astray[0][1].device}, but {owner} on {home}"
    if home.type in ("cpu", "meta") or not all(t.is_cpu and id(t) in movable for _, t in astray):
        fix = "move the model with model.to(device), and each tensor with tensor.to(device)"
        why = (
            "not moved: only read-only data goes to the device, never parameters or written tensors"
        )
        return Finding(f"{call.title_in_model()} {what}", fix, [why])
    code = "{}" + f".to({str(home)!r})"
    changes = [Change(name, tensor, lambda old: old.to(home), code) for name, tensor in astray]
    fix = "pass " + " and ".join(f"{name}.to(device)" for name in names)
    return Finding(f"{call.title} {what}", fix, repair=Repair(f"copied to {home}", changes))


@rule("device", r"'lengths' argument should be a 1D CPU int64 tensor")
def lengths_on_device(call: Call) -> Finding | None:
    lengths = call.tensor("lengths")
    if lengths is None or lengths.is_cpu or lengths.is_meta:
        return None
    change = Change("lengths", lengths, lambda old: old.cpu(), "{}.cpu()")
    return Finding(
        f"{call.title} needs `lengths` on the CPU, but they are on {lengths.device}",
        "pass lengths.cpu()",
        repair=Repair("copied the lengths to the CPU", [change]),
    )
