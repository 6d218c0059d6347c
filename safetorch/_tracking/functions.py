"""Old values for a custom Function, whose backward is Python and may do anything with them.

Each of its slots gets a copy of its own. The backward must not be able to tell that from the tensor
that it would get after the fix: what cannot be ruled out in its code is checked after it has run.
"""

import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from safetorch._compat.autograd import held_tensors, own_backward, reads_just_its_own
from safetorch._compat.memory import (
    address,
    raw_version,
    set_version,
    storage_holders,
    undispatched,
    unobserved,
)
from safetorch._core.place import caller, outwards
from safetorch._core.tensors import bits, lies_in, share_storage
from safetorch._source import telltales
from safetorch._source.sight import is_in_sight
from safetorch._source.values import Scope
from safetorch._tracking.journal import Write
from safetorch._tracking.timeline import Outdated


def could_tell(item: Outdated, write: Write) -> bool:
    tensor, storage, callers = item.tensor, item.tensor.untyped_storage(), [*outwards(caller())]
    if vars(tensor) or type(tensor) is not Tensor:
        return True
    if sum(lies_in(one, storage) for _, one, _ in held_tensors(item.node)) > 1:
        return True
    if write.outside_graph and tensor.requires_grad and not reads_just_its_own(item.node):
        return True
    # After the fix, a tensor that was detached before the write would be handed over so.
    if write.outside_graph and is_in_sight(callers, telltales.detaches_in_place):
        return True
    function = own_backward(item.node)
    own = [Scope.ahead_of(function, None).frame] if type(function) is FunctionType else []
    if is_in_sight(own, telltales.marks_a_tensor) or is_in_sight(own, telltales.may_write_unseen):
        return True
    # The copy of a part has shorter gaps, and nothing around it.
    tests = telltales.reaches_a_base, telltales.reads_a_layout
    return tensor.nbytes < storage.nbytes() and (
        not own or any(is_in_sight([*own, *callers], test) for test in tests)
    )


def check_afterwards(item: Outdated, copy: Tensor, old: Tensor) -> None:
    """Call this once its slot holds the copy. The hook stays for a retained graph's next pass."""
    weakref.finalize(copy, id, old)  # which thus lives as long as the copy, and not as the node
    holders = storage_holders(copy) if item.tensor.requires_grad else None
    tensors = weakref.ref(copy), weakref.ref(old)
    item.node.register_hook(partial(_check, tensors, raw_version(copy), holders, item.error))


def _check(
    tensors: tuple[Callable[[], Any], ...],
    version: int,
    holders: int | None,
    error: str,
    returned: Any,
    _: Any,
) -> None:
    copy, old = (one() for one in tensors)
    if copy is None:
        return
    with unobserved(), undispatched():
        # After the fix, a write that moves no version would reach the other nodes that saved it.
        if raw_version(copy) == version and not torch.equal(bits(old), bits(copy)):
            raise RuntimeError(error)
        gradients = {address(g) for g in returned if g is not None and share_storage(g, copy)}
        # A backward that keeps it could differentiate through its later history.
        if holders is not None and storage_holders(copy) > holders + len(gradients):
            raise RuntimeError(error)
        if gradients:  # a .grad may take it over, so a second pass must not trust it
            set_version(copy, raw_version(copy) + 1)
