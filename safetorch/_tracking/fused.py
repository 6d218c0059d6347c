"""The kernels of fused optimizers, which move no version counter.

With that done here, torch's own check stops a backward that needs the old weights, as it does after
any other step.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor

from safetorch._compat import memory
from safetorch._compat.memory import (
    address,
    base_of,
    root_of,
    storage_address,
    storage_holders,
    use_count,
)
from safetorch._compat.tracing import is_tracing
from safetorch._core.modes import mode_for
from safetorch._core.row import FAILED, Args, Followup, Kwargs
from safetorch._core.tensors import live_tensors
from safetorch._tracking.holders import FROZEN_AT_START
from safetorch._tracking.journal import journal_of
from safetorch._tracking.sweep import young_tensors

# In older torch, a view that only a graph holds looks like one that only Python holds.
_FINDS_VIEWS = memory.COUNTS_HOLDERS and memory.KEEPS_OBJECTS
Counts = dict[int, int]  # for the address of a weight's storage, how many other tensors share it
_views: dict[tuple[Any, ...], dict[int, list[weakref.ref[Tensor]]]] = {}  # as found, by counts


def check(args: Args, kwargs: Kwargs) -> Followup | None:
    # A GradScaler's flag stops the kernel. On a GPU, reading it would synchronise.
    flag = kwargs.get("found_inf")
    if mode_for("stepped-parameter") == "off" or is_tracing():
        return None
    is_skipped = type(flag) is Tensor and flag.is_cpu and bool(flag)
    return None if is_skipped else (None, partial(_count, args[0]))


def _count(weights: list[Tensor], result: Any) -> None:
    if result is not FAILED:
        with memory.unobserved():
            spared = _spared(weights)
            memory.count_writes([one for one in weights if address(one) not in spared])


def _spared(weights: list[Tensor]) -> set[int]:
    """A new version would rebuild the nodes of a weight's views without their hooks, or make torch
    refuse the views. So a weight keeps its version if the program keeps a view of its memory."""
    counts: Counts = {}
    plain, viewed = list(filter(memory.has_own_memory, weights)), set()
    for one in plain:
        if (journal := journal_of(one)) is not None and journal.has_hooked_view:
            viewed.add(storage_address(one))
        elif _FINDS_VIEWS and use_count(root_of(one)) > 1 and (others := storage_holders(one) - 1):
            counts[storage_address(one)] = others
    viewed.update(_with_kept_views(counts, weights) if counts else ())
    return {address(one) for one in plain if storage_address(one) in viewed} if viewed else viewed


def _with_kept_views(counts: Counts, weights: list[Tensor]) -> Collection[int]:
    if gc.get_freeze_count() > FROZEN_AT_START:  # they could not be found
        return counts
    if len(_views) > 256:
        _views.clear()
    last = _views.get(key := (*counts.items(),))
    remembered = (view() for views in (last or {}).values() for view in views)
    found = _loose(counts, weights, [*young_tensors(), *remembered])
    # The whole heap is searched only for new counts, or for views that have been there before.
    if last is None or not last.keys() <= found.keys():
        found = _loose(counts, weights, live_tensors())
    _views[key] = (last or {}) | {at: list(map(weakref.ref, views)) for at, views in found.items()}
    return found.keys()


def _loose(counts: Counts, weights: list[Tensor], tensors: list[Any]) -> dict[int, list[Tensor]]:
    """The views that only Python holds, for each storage that has some. A weight may be a view."""
    views, own = defaultdict(list), set(map(id, weights))
    for one in {id(one): one for one in tensors if one is not None and id(one) not in own}.values():
        if base_of(one) is not None and use_count(one) == 1 and one.requires_grad:
            views[storage_address(one)].append(one)
    return {at: views[at] for at in counts if views[at]}
