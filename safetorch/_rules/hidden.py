"""Tensors saved by an in-place operation on a view, as by ReLU(inplace=True) on a 3-D Linear.

torch wraps that operation's node in a CopySlices, which shows no saved tensors. So what was saved
is worked out from the reference counts before and after the call, and noted on the wrapper.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetorch import _internals
from safetorch._internals import Node, storage_holders
from safetorch._tensors import PLAIN, Geometry, root_of

_KEY = "safetorch.saved"


class _Saved(NamedTuple):
    counter: Tensor  # shares the version counter and no memory, so it keeps nothing alive
    storage: weakref.ref[torch.UntypedStorage]
    geometry: Geometry
    version: int
    root: int


def watch(view: Tensor, operands: Any) -> Callable[[Any], None]:
    """Call this before the write, and what it returns after."""
    holders = storage_holders(view)
    before = [(t, t._use_count(), _internals.version(t)) for t in operands if type(t) in PLAIN]

    def finish(result: Any) -> None:
        saved = [
            (tensor, version) for tensor, uses, version in before if tensor._use_count() > uses
        ]
        if storage_holders(view) > holders:
            saved.append((view, view._version))
        # With hooks active, as in a checkpoint, torch compares no versions and needs no help.
        if saved and not (_internals.saving_through_hooks() or _internals.is_tracing()):
            with _internals.undispatched():
                notes = [_note(*entry) for entry in saved if _internals.has_own_memory(entry[0])]
            root_of(view).grad_fn.metadata[_KEY] = notes

    return finish


def _note(tensor: Tensor, version: int) -> _Saved:
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    storage = weakref.ref(tensor.untyped_storage())
    return _Saved(counter, storage, Geometry.of(tensor), version, root_of(tensor)._cdata)


def outdated_in(node: Node) -> Iterator[tuple[Tensor, int, int]]:
    """For each tensor written since: an alias, the version it was saved at, and its root."""
    if type(node).__name__ == "CopySlices":
        for saved in node.metadata.get(_KEY, ()):
            storage = saved.storage()
            if storage is not None and saved.counter._version != saved.version:
                alias = saved.counter.detach()
                alias.data = saved.geometry.over(storage)
                yield alias, saved.version, saved.root
