"""The insides of an nn.Module, read without running any of its code."""

import re
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from types import FrameType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import get_worker_info

from safetorch._compat.bytecode import variables
from safetorch._compat.lookup import is_from_torch, is_torchs_code

children = attrgetter("_modules")
own_parameters = attrgetter("_parameters")
REGISTRIES = ("_parameters", "_buffers", "_modules")  # where a module keeps its attributes
CALL_ENTRY, CALL_WITH_HOOKS = "_wrapped_call_impl", "_call_impl"  # the frames of Module.__call__
Convolution: Any = nn.modules.conv._ConvNd
_STEPS = ("_conv_forward", "_sa_block", "_mha_block", "_ff_block", "permute_hidden", "__getattr__")
_NOT_IN_FORWARD = (
    r"forward|__(?!getattr)\w+__|train|eval|to|cuda"
    r"|\w*(parameters|state|state_dict|repr|apply|name)"
)
_STATELESS = ("_WeightNorm", "_Orthogonal")  # among torch's parametrizations


def layers_in(model: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """As named_modules(), which a subclass may have overridden."""
    queue, seen = [(path, model)], {id(model)}
    for path, layer in queue:
        yield path, layer
        for name, child in vars(layer).get("_modules", {}).items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                queue.append((f"{path}.{name}".lstrip("."), child))


def leaves_in(model: Any) -> Iterator[Any]:
    """What a Sequential runs, in order and however it is nested; any other model itself."""
    if issubclass(type(model), nn.Sequential):
        for part in children(model).values():
            yield from leaves_in(part)
    else:
        yield model


def members(layer: Any, registries: Sequence[str] = REGISTRIES) -> dict[str, Any]:
    """The parameters, buffers and layers that are registered in one module."""
    return {k: v for registry in registries for k, v in vars(layer).get(registry, {}).items()}


def parameters_in(model: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    for prefix, layer in layers_in(model, path):
        for name, weight in members(layer, REGISTRIES[:1]).items():
            if weight is not None:
                yield f"{prefix}.{name}".lstrip("."), weight


def has_forward_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def has_pre_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_pre_hooks)


def users_hooks(layer: Any) -> list[Any]:
    """The forward hooks that run for a layer, less torch's own, as for weight_norm and pruning."""
    shared = vars(nn.modules.module)
    groups = [shared.get(f"_global_forward_{kind}", {}) for kind in ("pre_hooks", "hooks")]
    groups += [vars(layer).get(f"_forward_{kind}", {}) for kind in ("pre_hooks", "hooks")]
    hooks = (hook for group in groups for hook in group.values())
    return [one for one in hooks if not is_from_torch(one)]


def has_global_hooks() -> bool:
    hooks = vars(nn.modules.module)
    return bool(hooks.get("_global_forward_hooks") or hooks.get("_global_forward_pre_hooks"))


def has_buffer_hooks() -> bool:
    return bool(vars(nn.modules.module).get("_global_buffer_registration_hooks"))


def is_torchs_own(layer: nn.Module) -> bool:
    """Is it one of torch's layers, with its forward not wrapped on the class or on the instance?"""
    steps = (getattr(type(layer), name) for name in ("__call__", CALL_WITH_HOOKS, "forward"))
    is_wrapped = "forward" in vars(layer) or not all(map(is_torchs_code, steps))
    return type(layer).__module__.startswith("torch.nn.") and not is_wrapped


def has_stateful_parametrization(layer: Any) -> bool:
    """May computing one of its weights draw a random number, or update a buffer?"""
    return any(
        type(step).__name__ not in _STATELESS + ("_SpectralNorm",) * (not step.training)
        for steps in layer._modules.get("parametrizations", {}).values()
        for step in steps
    )


def overrides_a_step(layer: nn.Module) -> bool:
    """Has a subclass, or an assignment, put other code inside torch's forward?"""
    return not vars(layer).keys().isdisjoint(_STEPS) or any(
        not is_torchs_code(member)
        if name in _STEPS
        else isinstance(member, property)
        and re.search("weight|bias", name)
        and not is_from_torch(kind)
        for kind in type(layer).__mro__
        for name, member in vars(kind).items()
    )


def runs_own_code(layer: nn.Module) -> bool:
    """Might torch's forward reach a method or a property that is not torch's?"""
    kinds = type(layer).__mro__
    theirs = {name for kind in kinds if is_from_torch(kind) for name in vars(kind)}
    own = [vars(layer), *(vars(kind) for kind in kinds[:-1] if not is_from_torch(kind))]

    def may_run(name: str, member: Any) -> bool:
        kind = type(member)
        if kind in (FunctionType, MethodType):
            return (name in theirs or name.startswith("__getattr")) and not is_torchs_code(member)
        # An attribute that torch assigns, such as `stride`, gives way only to one with a setter.
        return hasattr(kind, "__get__" if re.search("weight|bias", name) else "__set__")

    pairs = (pair for members in own for pair in members.items())
    return any(may_run(*pair) and not re.fullmatch(_NOT_IN_FORWARD, pair[0]) for pair in pairs)


def has_replaced_projections() -> bool:
    names = ("_in_projection", "_in_projection_packed")
    return not all(is_torchs_code(vars(nn.functional).get(name)) for name in names)


def chooses_fast_path(frame: FrameType) -> bool:
    """Is this the forward of attention that is in eval mode? It first asks its input for dim()."""
    kinds = ("MultiheadAttention", "TransformerEncoder", "TransformerEncoderLayer")
    is_theirs = frame.f_code.co_qualname.removesuffix(".forward") in kinds
    layer = variables(frame).get("self") if is_theirs else None
    return layer is not None and not all(part.training for _, part in layers_in(layer))


def is_collating(frame: FrameType) -> bool:
    """A loader's worker asks for a sample's storage, only to make a shared one of its kind."""
    return frame.f_back is not None and frame.f_back.f_code.co_name == "collate_tensor_fn"


def is_being_sent(frames: Iterable[FrameType]) -> bool:
    """To another process, which shares the memory. A loader's worker hands its samples over."""
    is_sent = any(one.f_globals.get("__name__") == "multiprocessing.reduction" for one in frames)
    return is_sent and get_worker_info() is None


def being_saved(frames: Iterable[FrameType]) -> Any:
    """What torch.save was given, if one of these frames is its own."""
    own = (one for one in frames if one.f_globals.get("__name__") == "torch.serialization")
    return next((variables(one)["obj"] for one in own if one.f_code.co_name == "save"), None)


def has_hooks_with_keywords(layer: Any) -> bool:
    names = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
    shared = vars(nn.modules.module).get("_global_forward_hooks_with_kwargs")
    return bool((shared or any(map(vars(layer).get, names))) and users_hooks(layer))


def has_backward_hooks(layer: Any) -> bool:
    return bool(vars(nn.modules.module).get("_global_backward_hooks") or layer._backward_hooks)


def last_hook_run(frame: FrameType) -> Any:
    """The last of the user's hooks, if this frame is Module.__call__ at work."""
    hook = variables(frame).get("hook") if CALL_WITH_HOOKS in frame.f_code.co_qualname else None
    return None if is_from_torch(hook) else hook
