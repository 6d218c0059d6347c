"""Finding the tensors over one storage that Python holds outside variables, as in a list.

Views are younger than their base. So while the base is young, the garbage collector's young
generations list them all, and the whole heap need not be searched.
"""

import gc
import sys
import threading
from collections.abc import Collection
from functools import lru_cache
from itertools import chain, compress
from typing import Any, NamedTuple
from weakref import getweakrefcount

from torch import Tensor

from safetorch._compat.autograd import is_custom, next_sequence_number, sequence_number
from safetorch._compat.memory import (
    KEEPS_OBJECTS,
    address,
    root_of,
    share_counter,
    storage_address,
    unobserved,
    use_count,
    version,
)
from safetorch._core.tensors import PLAIN, Geometry, lies_in, live_tensors, overlap, tensor_kinds
from safetorch._tracking.graph import anchored

_MOST_WRITES = 8  # to look back through, for the node that made a base


class _Youth(threading.local):  # as sequence numbers are
    collections = -1  # of the young generations, when they were last counted
    since = 0  # nothing made from this sequence number on has grown old


_youth = _Youth()


def maker_of(root: Tensor) -> Any:
    """The node of torch's that gave a base its memory, if that is known."""
    writes = version(root)
    node: Any = root.grad_fn if writes <= _MOST_WRITES else None
    for _ in range(writes):  # a write's first edge leads to what it has written over
        node = node and next((child for child, _ in anchored(node).next_functions), None)
    return None if is_custom(node) else node


def _is_made_lately(root: Tensor, collections: int) -> bool:
    if collections != _youth.collections:
        _youth.collections, _youth.since = collections, next_sequence_number()
    node = maker_of(root)
    return node is not None and _youth.since <= sequence_number(node) < next_sequence_number()


def collections_so_far() -> int:
    """Those that move young objects among the old."""
    return sum(one["collections"] for one in gc.get_stats()[1:])


def young_tensors() -> list[Any]:
    """Listed, picked and let go in one call of C code, during which no other thread runs.

    The young objects may include a tuple that another thread is filling, which it could not resize.
    """
    young: list[Any] = []
    fill: Any = filter(None, map(young.extend, map(gc.get_objects, (0, 1))))
    picks = map({*map(id, tensor_kinds())}.__contains__, map(id, map(type, young)))
    return list(chain(fill, compress(young, picks), iter(young.clear, None)))


@lru_cache(maxsize=1)
def _old_storages(collections: int) -> set[int]:
    """Those of the tensors that have grown old, which none does until the next collection."""
    young = set(map(id, young_tensors()))
    return {storage_address(one) for one in live_tensors() if id(one) not in young}


def _escapes_the_check(alias: Tensor, root: Tensor, region: Geometry) -> bool:
    is_seen = root_of(alias) is not root and overlap(Geometry.of(alias), region)
    return is_seen and (alias.is_inference() or not share_counter(root, alias))


class Aliases(NamedTuple):
    in_python: list[Tensor]
    # Of those that only C++ holds, the ones that it holds more than once: address and count.
    shared: tuple[tuple[int, int], ...] = ()
    has_subclass: bool = False  # whose holders are not counted
    is_unchecked: bool = False  # one has a version counter of its own, as .data has


class Sweep:
    def __init__(self) -> None:
        self._collections = -1  # at the last search of the whole heap
        self._in_containers: list[Geometry] = []  # the views that it found, which may be by now

    def aliases(
        self, root: Tensor, known: Collection[int], region: Geometry, is_held: bool, unnamed: int
    ) -> Aliases | None:
        """None if one that an earlier search found is in the way, and may still be there.

        Unless a variable holds it, the base may have only just got its Python object.
        """
        storage = root.untyped_storage()
        tensors = young_tensors()
        collections = collections_so_far()
        is_young = {*known} <= {*map(id, tensors)} and (
            is_held or _is_made_lately(root, collections)
        )
        with unobserved():
            # A young detach() may stand for an old tensor, unless the young ones are all there is.
            if is_young and maker_of(root) is None:
                young = sum(id(one) not in known and lies_in(one, storage) for one in tensors)
                is_young = unnamed <= young or address(storage) not in _old_storages(collections)
            searches = not is_young and collections != self._collections
            tensors = live_tensors() if searches else tensors
            if any(
                type(one) not in PLAIN and storage_address(one) == address(storage)
                for one in tensors
            ):
                return Aliases([], has_subclass=True)
        found = [one for one in tensors if id(one) not in known and lies_in(one, storage)]
        # A new object in the same two lists shows what this release of Python counts for them.
        # In newer torch the graph holds one more reference.
        found.append(object())
        tensors.append(found[-1])
        *counts, ours = map(sys.getrefcount, found)
        pairs = zip(found, counts, strict=False)
        held = [
            one
            for one, n in pairs
            if n > ours + (KEEPS_OBJECTS and use_count(one) > 1) or getweakrefcount(one)
        ]
        keys = {id(found[-1]), *map(id, held)}
        if any(_escapes_the_check(one, root, region) for one in found if id(one) not in keys):
            return Aliases([], is_unchecked=True)
        shared = [one for one in found if id(one) not in keys and use_count(one) > 2]
        if searches:
            self._collections = collections
            views = (one for one in tensors[:-1] if id(one) in known and one is not root)
            self._in_containers = [Geometry.of(one) for one in (*held, *shared, *views)]
        elif not is_young and any(overlap(one, region) for one in self._in_containers):
            return None
        seeing = (one for one in shared if overlap(Geometry.of(one), region))
        return Aliases(held, tuple((address(one), use_count(one) - 1) for one in seeing))
