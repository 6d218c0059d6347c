"""A fused optimizer's step, whose kernel moves no version counter.

With that done here, torch's own check stops a backward that needs the old weights, as it does after
any other step.
"""

import weakref
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from safetorch._compat import memory
from safetorch._compat.memory import address, base_of, storage_holders, use_count
from safetorch._core.tensors import PLAIN, live_tensors
from safetorch._tracking.by_owner import ByOwner
from safetorch._tracking.sweep import young_tensors

_views = ByOwner()  # for each optimizer, and each count of its weights' holders: the views found


def count_step(optimizer: Any, weights: list[Tensor]) -> None:
    if _has_written(optimizer):
        spared = _with_views_alone(optimizer, weights)
        memory.count_writes([one for one in weights if address(one) not in spared])


def _has_written(optimizer: Any) -> bool:
    """A wrapper leaves that to the optimizer inside it, and a GradScaler's flag stops the kernel.
    On a GPU, reading that flag would synchronise."""
    own = vars(optimizer)
    flag = own.get("found_inf")
    is_skipped = type(flag) is Tensor and flag.is_cpu and bool(flag)
    return not (is_skipped or any(issubclass(type(one), Optimizer) for one in own.values()))


def _with_views_alone(optimizer: Any, weights: list[Tensor]) -> Collection[int]:
    """Those that no graph holds, and of which the program keeps views. A new version would rebuild
    the views' nodes without their hooks, or make torch refuse the views."""
    plain = (one for one in weights if type(one) in PLAIN and memory.COUNTS_HOLDERS)
    # Python holds a weight, and so may the node that adds up its gradient. Views are the rest.
    shared = {
        address(one): others
        for one in plain
        if memory.has_own_memory(one) and (others := storage_holders(one) - 1)
        if others < use_count(one) <= others + 2
    }
    if not shared:
        return ()
    known, key = _views.note(optimizer, {}), (*shared.items(),)
    last = known.get(key)
    found = {} if last == {} else _loose(shared, _at_hand(last or {}))
    # The whole heap is searched only for new counts, or for views that have been there before.
    if last is None or not last.keys() <= found.keys():
        found = _loose(shared, live_tensors())
    known[key] = (last or {}) | {at: list(map(weakref.ref, views)) for at, views in found.items()}
    return found.keys()


def _at_hand(last: dict[int, list[weakref.ref[Tensor]]]) -> list[Any]:
    return [*young_tensors(), *(view() for views in last.values() for view in views)]


def _loose(shared: dict[int, int], tensors: list[Any]) -> dict[int, list[Tensor]]:
    """The views that only Python holds, for each weight that has no others."""
    views = defaultdict(list)
    for one in {id(one): one for one in tensors if type(one) is Tensor}.values():
        if base_of(one) is not None and use_count(one) == 1:
            views[address(base_of(one))].append(one)
    return {at: views[at] for at, others in shared.items() if len(views[at]) == others}
