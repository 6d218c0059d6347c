"""The copy that stands in for a forbidden view, watched for as long as it matters.

The program asked for an alias. So a write to the copy, or a use of it after its source has
changed, raises. The program holds a proxy without memory, so every way to the copy passes through
this file. Once nothing else can reach the source, a last proxy becomes the plain copy.
"""

import sys
from collections.abc import Callable
from functools import cached_property, partial
from itertools import takewhile
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from safetorch._compat import memory
from safetorch._compat.autograd import (
    has_saved,
    has_users_pack_hook,
    in_backward,
    in_custom_forward,
    in_forward_ad,
    next_sequence_number,
    running_node,
    sequence_number,
)
from safetorch._compat.bytecode import variables
from safetorch._compat.layers import being_saved, chooses_fast_path, parameters_in
from safetorch._compat.lookup import is_operator
from safetorch._compat.tracing import is_tracing, with_dropped_arguments
from safetorch._core.finding import Finding
from safetorch._core.modes import strict
from safetorch._core.place import MACHINERY, Place, caller, outwards, owners
from safetorch._core.tensors import (
    PLAIN,
    Proxy,
    bits,
    items_of,
    lies_in,
    plain,
    share_storage,
    tensors_in,
)
from safetorch._engine.outcome import settle
from safetorch._source.inference import is_basic_index
from safetorch._source.liveness import RESHAPING
from safetorch._tracking.bounds import outruns
from safetorch._tracking.escapes import (
    foreign_handling,
    hands_out_memory,
    is_only_compared,
    overrides,
)
from safetorch._tracking.heap import held_by
from safetorch._tracking.journal import is_lent_out
from safetorch._tracking.meetings import is_taken, note_taken

_OWN = ("behind", "source_link", "outline", "watch_token")  # the attributes of a proxy
_READS_NO_VALUES = {
    "__get__",
    "size",
    "dim",
    "numel",
    "stride",
    "__len__",
    "is_contiguous",
    "is_floating_point",
    "__hash__",
}
_ONLY_VIEWS = {
    "__getitem__",
    "select",
    "narrow",
    "t",
    "transpose",
    "permute",
    "unsqueeze",
    "squeeze",
    "unbind",
    "chunk",
    "split",
}
_CLOSES_FAST_PATH = "an attention layer in eval mode would compute otherwise on a watched copy"
_ASKS_GRADIENT = {"register_hook", "retain_grad", "grad", "backward"}


class _Token:
    """Lives as long as one proxy, to which a weak reference would break swap_tensors."""


class Link:
    """Ties a copy to its source. Shared by every view of the copy."""

    def __init__(self, source: Tensor, copy: Tensor, place: Place, parent: "Link | None") -> None:
        self.source: Any = source.detach()
        self.copy: Any = copy.detach()
        self.place, self.version = place, memory.version(source)
        self.parent = parent  # if the source is itself such a copy
        self.proxies: WeakSet[_Token] = WeakSet()
        # A custom Function has returned it, and may have saved it; or a second may have taken it
        # before it was rejoined.
        self.is_forked = False

    @cached_property
    def _positions(self) -> Tensor:
        return torch.arange(self.copy.numel(), device=self.copy.device)

    def verify(self, part: Tensor | None, index: Any = ...) -> None:
        """Refuse if the source has been written, or differs in the part about to be read."""
        if self.source is None or is_tracing():
            return
        if self.parent is not None:
            self.parent.verify(None if part is None else self.source)
        if part is not None and outruns(self.source):
            self.refuse("the storage of the tensor it was taken from has been released")
        # Writes through .data or NumPy move no version counter, so the values are compared too.
        source, copy = self.source, self.copy
        if (
            part is not None
            and part.dtype is copy.dtype
            and (index is not ... or 8 * part.numel() < copy.numel())
        ):
            at = memory.RawTensor.as_strided(
                self._positions, part.shape, part.stride(), part.storage_offset()
            )[index]
            source, copy = source.take(at), copy.take(at)
        if memory.version(self.source) != self.version or (
            part is not None and not torch.equal(bits(source), bits(copy))
        ):
            self.refuse(
                "the copy and the tensor it was taken from no longer agree: one was written"
            )

    def release_if_alone(self) -> None:
        if self.parent is not None:
            self.parent.release_if_alone()  # until then, its own hold on the source is counted
        source = self.source
        if source is None or not memory.COUNTS_HOLDERS or memory.storage_holders(source) > 1:
            return
        # Those holders are not counted.
        if not (memory.is_storage_kept(source) or is_lent_out(source.untyped_storage())):
            self.verify(self.copy)
            self.source = self.copy = None

    def refuse(self, why: str) -> None:
        _refuse(self.place, why)


def _refuse(place: Place, why: str) -> None:
    """Inside off() too: plain torch would have stopped at the view."""
    with strict("view-copy"):
        if outcome := settle("view-copy", needs_sharing(why), place):
            outcome()


def needs_sharing(why: str) -> Finding:
    return Finding(
        "this view had to be a copy, and the program relies on it sharing memory",
        "make the tensor contiguous where it is created; or, if no sharing is meant, write"
        " .reshape(...)",
        [why],
    )


class _Stand(torch.autograd.Function):
    """Puts a proxy in the graph, for custom Functions, which take it as it is."""

    @staticmethod
    def forward(ctx: Any, inner: Tensor, place: Place) -> Any:
        ctx.set_materialize_grads(False)
        ctx.place = place
        return _hollow(inner)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if gradient is not None and not is_taken(ctx):
            _refuse(ctx.place, "a custom Function gives it a gradient without having read it")
        return _first_order(ctx, gradient)


class _Rejoin(torch.autograd.Function):
    """Gives the copy the history that a custom Function has given to its proxy, by returning it."""

    @staticmethod
    def forward(ctx: Any, inner: Any, place: Place) -> Any:
        ctx.set_materialize_grads(False)
        ctx.place = place
        return inner.behind.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _first_order(ctx, gradient)


def _first_order(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    """What a Function has saved of a proxy comes back with a history that is pieced together."""
    if gradient is not None and torch.is_grad_enabled():
        _refuse(ctx.place, "it passes a custom Function in a backward with create_graph=True")
    return gradient, None


_stand: Any = _Stand.apply
_rejoin: Any = _Rejoin.apply


def _hollow(inner: Tensor) -> Any:
    made = memory.hollow(WatchedCopy, inner)
    made.behind = inner
    return made


def watch(inner: Tensor, link: Link) -> Any:
    with torch.inference_mode(inner.is_inference()), torch.enable_grad():
        is_in_graph = inner.requires_grad and not inner.is_inference()
        proxy = _stand(inner, link.place) if is_in_graph else _hollow(inner)
    proxy.source_link, proxy.outline, proxy.watch_token = link, _outline(inner), _Token()
    link.proxies.add(proxy.watch_token)
    return proxy


def hand_on_plain_gradients() -> None:
    """For a copy made by a hook or a custom backward, which may return it to the engine."""
    if (node := running_node()) is None:
        return

    def unwrapped(gradients: Any) -> Any:
        with memory.unobserved():
            for proxy in (one for one in gradients if type(one) is WatchedCopy):
                _keep_in_step(proxy)
        return tuple(map(plain, gradients))

    def after_node(gradients: Any, _: Any) -> Any:
        for handle in handles:
            handle.remove()
        return unwrapped(gradients)

    handles = node.register_prehook(unwrapped), node.register_hook(after_node)


def _become_plain(proxy: Any) -> None:
    """A write could then go unseen by other proxies, and by a custom Function that saved this."""
    inner = proxy.behind
    if len(proxy.source_link.proxies) > 1 or memory.use_count(proxy) > 1 or memory.has_hooks(inner):
        return
    token = proxy.watch_token  # has just the references that `inner` has, unless a hook saved that
    by_torch = memory.KEEPS_OBJECTS and memory.use_count(inner) > 1
    if sys.getrefcount(inner) - by_torch > sys.getrefcount(token):
        return
    try:
        memory.exchange(proxy, inner)
    except RuntimeError:  # as with a weak reference to it
        return
    for key in _OWN:
        del vars(proxy)[key]
    proxy.__class__ = Tensor


def _follow_node(proxy: Any) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        proxy.behind, proxy.outline = _rejoin(proxy, proxy.source_link.place), ()


def _keep_in_step(proxy: Any) -> None:
    """The proxy has a shape and a place in the graph of its own, which must follow the copy's."""
    node, link = proxy.grad_fn, proxy.source_link
    for name in vars(proxy).keys() - _OWN:  # set through its __dict__, they pass no __setattr__
        vars(proxy.behind)[name] = vars(proxy)[name]
    if node is not None and node.name() != f"{_Stand.__name__}Backward":
        note_taken(node, link.place, proxy.behind.dim())
        is_late = next_sequence_number() > sequence_number(node) + 1
        # A Function that has saved its output gets it back as another proxy.
        link.is_forked |= is_late or has_saved(node)
        if proxy.outline or proxy.behind.grad_fn.next_functions[0][0] is not node:
            _follow_node(proxy)
        # A running Function knows its input by the tensor, and would give a new one its own node.
        if memory.use_count(proxy) > 1 and in_custom_forward():
            return
    elif proxy.requires_grad and not proxy.outline[1]:
        has_gradient = node is None and proxy.grad is not None  # of a non-leaf, torch would warn
        if in_custom_forward() or memory.use_count(proxy) > 1 or has_gradient:
            link.refuse("it was made a leaf and given to a custom Function or a checkpoint")
        if node is None:  # Variable(copy, requires_grad=True)
            proxy.behind.requires_grad_()
        else:  # it has come back from a pack hook detached, and has been given its old node
            _follow_node(proxy)
    elif proxy.outline[1] and not (proxy.requires_grad or proxy.behind.is_inference()):
        proxy.source_link.refuse("torch has cut its history, as for a custom Function's output")
    has_joined = proxy.outline and not proxy.outline[1] and proxy.behind.requires_grad
    if has_joined and len(proxy.source_link.proxies) > 1 and memory.use_count(proxy.behind) > 1:
        proxy.source_link.refuse("a custom Function would not see that its views now require grad")
    if proxy.outline != _outline(proxy.behind):
        fresh = watch(proxy.behind, proxy.source_link)
        memory.exchange(proxy, fresh)
        proxy.outline = fresh.outline


def _outline(inner: Tensor) -> tuple[Any, ...]:
    return inner.shape, inner.requires_grad, memory.version(inner), inner.dtype


def _mapped(change: Callable[[Any], Any], value: Any, depth: int = 4) -> Any:
    if issubclass(type(value), Tensor):
        return change(value)
    if not depth or next(tensors_in(value, depth), None) is None:
        return value
    if type(value) is dict:
        return {key: _mapped(change, item, depth - 1) for key, item in value.items()}
    items = [_mapped(change, item, depth - 1) for item in items_of(value)]
    if all(new is old for new, old in zip(items, items_of(value), strict=True)):
        return value
    return (
        type(value)(*items)
        if hasattr(value, "__match_args__") and not hasattr(value, "n_fields")
        else type(value)(items)
    )


class WatchedCopy(Proxy):
    source_link: Link
    outline: Any  # what the copy was like when the proxy was made

    def __setattr__(self, name: str, value: Any) -> None:
        if name == memory.PARAMETER_FLAG:
            self.source_link.refuse("it was made a Parameter, which is written at every step")
        if name not in _OWN and not hasattr(Tensor, name):
            vars(self.behind)[name] = value  # which is what is saved or pickled
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        vars(self.behind).pop(name, None)
        super().__delattr__(name)

    def __copy__(self) -> Tensor:
        twin = self.detach().requires_grad_(self.requires_grad)  # a leaf, as torch makes
        for name in vars(self).keys() - _OWN:
            setattr(twin, name, vars(self)[name])
        return twin

    def as_subclass(self, cls: Any) -> Any:
        alias = self[...]
        return alias if cls is Tensor else Tensor.as_subclass(alias, cls)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by what bypasses __torch_function__: Variable(), set_(), vmap, scripted code."""
        if str(func) == memory.ASKS_DEVICE:
            return args[0].behind.device
        if func.__name__ in memory.PLAIN_READS:  # torch.tensor() and Variable()
            args[0].source_link.verify(args[0].behind)
            result = func(args[0].behind, *args[1:], **(kwargs or {}))
            return (
                watch(result.requires_grad_(False), args[0].source_link)
                if func.__name__.startswith("detach")
                else result
            )
        # Some of torch's formulas round otherwise for a gradient that is a subclass.
        why = (
            "it is used as a gradient"
            if in_backward()
            else "it was handed to something that could write to it unwatched, such as set_(),"
            " vmap or scripted code"
        )
        for proxy in tensors_in((args, kwargs)):
            if type(proxy) is WatchedCopy:
                proxy.source_link.refuse(why)
        return func(*_mapped(plain, args), **_mapped(plain, kwargs or {}))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = with_dropped_arguments(caller(), func, args, kwargs)
        name, given = getattr(func, "__name__", ""), list(tensors_in((args, kwargs), depth=5))
        proxies = [tensor for tensor in given if type(tensor) is WatchedCopy]
        if not proxies:  # it lies deeper in the arguments, and __torch_dispatch__ will meet it
            with memory.without_subclasses():
                return func(*args, **kwargs)
        if why := foreign_handling(func, takewhile(lambda kind: kind is not cls, types)):
            proxies[0].source_link.refuse(why)
        with memory.unobserved():
            for proxy in proxies:
                _keep_in_step(proxy)
                if in_custom_forward():
                    note_taken(proxy.grad_fn, proxy.source_link.place, proxy.behind.dim())
            watched = _before(func, name, args, proxies)
        # deepcopy's memo is written to, so it must go on as it is.
        handed = (plain(args[0]), *args[1:]) if name == "__deepcopy__" else _mapped(plain, args)
        result = func(*handed, **_mapped(plain, kwargs))
        with memory.unobserved():
            for proxy, version in watched:
                is_first = bool(args) and proxy is args[0]
                _after(name, proxy, version, is_trusted=is_first and not is_operator(func))
            for proxy in (one for one in proxies if type(one) is WatchedCopy):
                _keep_in_step(proxy)
            return (
                _mapped(partial(_watched_too, [proxy for proxy, _ in watched]), result)
                if watched
                else result
            )


def _operator(name: str, reflected: str, compares: bool) -> Callable[[Any, Any], Any]:
    def operate(proxy: Any, other: Any) -> Any:
        """Python asks the right operand first if its class derives from the left one's."""
        inner, link = proxy.behind, proxy.source_link
        if overrides(type(other), reflected):
            link.refuse(f"the other operand's own {reflected} would be passed over")
        result = getattr(Tensor, name)(proxy, other)
        # So `a < copy` arrives as `copy > a`, and the first operand lays out the result.
        if compares and isinstance(other, Tensor) and type(other) is not WatchedCopy:
            with memory.unobserved():
                if other.dim() > 1 and getattr(other, reflected)(inner).stride() != result.stride():
                    link.refuse("it is compared with a tensor of another layout")
        return result

    return operate


_COMPARISONS = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
for _word in (*_COMPARISONS, *_ARITHMETIC.split()):
    _names = f"__{_word}__", f"__{_COMPARISONS.get(_word, 'r' + _word)}__"
    setattr(WatchedCopy, _names[0], _operator(*_names, _word in _COMPARISONS))


def _before(func: Any, name: str, args: Any, proxies: list[Any]) -> list[tuple[Any, int]]:
    """Those that must still be watched, each with its version."""
    if name == "__array__" and is_only_compared():
        proxies[0].source_link.verify(proxies[0].behind)
        return []
    escapes = hands_out_memory(func, name, args, proxies[0].source_link.source)
    if name == "__reduce_ex__" and _is_saved_with_its_source(proxies[0].source_link):
        proxies[0].source_link.refuse("it is saved with the original, and the two would load apart")
    attribute = getattr(getattr(func, "__self__", None), "__name__", "")
    if attribute == "grad_fn" and _is_rejoined(proxies[0]):
        proxies[0].source_link.refuse("its grad_fn is not the custom Function's that made it")
    # Attention's fast path is closed to a tensor subclass, and the other fills padding differently.
    is_choosing = name == "dim" and chooses_fast_path(caller())
    for proxy in proxies if name not in _READS_NO_VALUES or is_choosing else ():
        if type(proxy) is not WatchedCopy:  # it is among the arguments twice
            continue
        link = proxy.source_link
        if not torch.is_grad_enabled() and _is_weight_of_attention(proxy):
            link.refuse(_CLOSES_FAST_PATH)
        if is_tracing() and not torch.compiler.is_compiling():
            link.refuse("a trace would take it for a constant")
        link.release_if_alone()
        if link.is_forked and name in _ASKS_GRADIENT:
            link.refuse("its gradient would miss a custom Function that has used it")
        if link.source is None and not link.is_forked:
            _become_plain(proxy)
        if type(proxy) is not WatchedCopy:
            continue
        if is_choosing:
            link.refuse(_CLOSES_FAST_PATH)
        elif in_forward_ad():
            link.refuse("a custom Function would not see its forward-mode tangent")
        elif name == "register_post_accumulate_grad_hook" or _may_be_packed():
            link.refuse("a hook would be given another tensor in its place")
        elif escapes and link.source is not None:
            link.refuse(f"{name}() hands out its memory, where a write could not be seen")
        elif name not in _ONLY_VIEWS or proxy is not args[0]:
            link.verify(proxy.behind)
        elif name == "__getitem__" and not is_basic_index(args[1]):
            link.verify(proxy.behind, _mapped(plain, args[1]))
        else:
            link.verify(None)
    return [(p, memory.version(p.behind)) for p in proxies if type(p) is WatchedCopy]


def _is_rejoined(proxy: Any) -> bool:
    node = proxy.behind.grad_fn
    return node is not None and node.name() == f"{_Rejoin.__name__}Backward"


def _may_be_packed() -> bool:
    return torch.is_grad_enabled() and has_users_pack_hook()


def _is_saved_with_its_source(link: Link) -> bool:
    """Within one file, torch.save keeps the sharing of memory. A second copy stands for it too."""
    if link.source is None:
        return False
    storage = link.source.untyped_storage()
    for one in held_by(being_saved(outwards(caller()))):
        other = one.source_link if type(one) is WatchedCopy else link
        if lies_in(one if other is link else other.source, storage):
            return True
    return False


def _is_weight_of_attention(proxy: Any) -> bool:
    """As through functional_call. When it is used, the fast path has been passed over."""
    frames = takewhile(lambda f: owners[f.f_code.co_filename] is MACHINERY, outwards(caller()))
    layers = (variables(frame)["self"] for frame in frames if chooses_fast_path(frame))
    return any(weight is proxy for layer in layers for _, weight in parameters_in(layer))


def _after(name: str, proxy: Any, version: int, is_trusted: bool) -> None:
    inner, link = proxy.behind, proxy.source_link
    if name in RESHAPING and (memory.use_count(proxy) > 1 or len(link.proxies) > 1):
        link.refuse(f"{name} changed its shape, and a custom Function may have saved it")
    if memory.version(inner) != version and name not in RESHAPING:
        other = "what else holds it" if link.source is None else "the original"
        link.refuse(f"{name} wrote to the copy, and {other} would never see that")
    # An inference tensor has no version counter. apply_ does not move it, nor do the operators that
    # write to a later argument, such as running statistics, and an extension's need not.
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in RESHAPING
    unseen = is_in_place or not (is_trusted or name in _READS_NO_VALUES)
    if unseen or (inner.is_inference() and name not in _READS_NO_VALUES | _ONLY_VIEWS):
        link.verify(inner)


def _watched_too(proxies: list[Any], result: Any) -> Any:
    """A result that shares the copy's memory is watched as the copy is."""
    for proxy in proxies:
        if result is proxy.behind:
            return proxy
        if (
            type(result) is WatchedCopy
            and result.source_link is not proxy.source_link
            and result.source_link.source is not None
        ):
            if share_storage(result.source_link.source, proxy.behind):
                result.source_link.parent = proxy.source_link
        elif (
            type(result) in PLAIN
            and memory.has_own_memory(result)
            and share_storage(result, proxy.behind)
        ):
            return watch(result, proxy.source_link)
        elif proxy.source_link.source is not None and lies_in(
            memory.root_of(memory.innermost(result)), proxy.behind.untyped_storage()
        ):
            proxy.source_link.refuse(
                "a subclass, a wrapper or a nested tensor shares it, unwatched"
            )
    return result
