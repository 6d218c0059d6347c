"""Handing old values to one backward pass, in whichever way torch allows for each tensor."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safetorch._compat.autograd import (
    Node,
    has_node_hooks,
    in_backward,
    is_custom,
    next_sequence_number,
    probing,
    reads_just_its_own,
    unhooked_slots,
)
from safetorch._compat.memory import (
    address,
    base_of,
    raw_version,
    set_version,
    undispatched,
    unobserved,
    use_count,
)
from safetorch._core import modes
from safetorch._core.failures import own_failure
from safetorch._core.finding import Finding, Repair
from safetorch._core.modes import mode_for
from safetorch._core.place import caller
from safetorch._core.row import FAILED, Args, Followup, Kwargs
from safetorch._core.switch import PATCH
from safetorch._core.tensors import PLAIN, lies_in
from safetorch._engine.outcome import settle
from safetorch._source.handlers import is_handled
from safetorch._tracking import functions, fused, graph, history, passes
from safetorch._tracking.journal import Journal, end_of_backward, journal_of, restorable
from safetorch._tracking.runs import Line
from safetorch._tracking.timeline import (
    STRANGER,
    Outdated,
    Timeline,
    copy_with_strides,
    restorable_in,
)
from safetorch._tracking.write_advice import changed_by_its_fix, finding_for

Lender = Callable[[Any], bool]  # given a node's gradients, it tells whether it has lent
NAME = "overwritten"
REPAIR = Repair("gave backward the values from before the write", edit="unshare", retries=False)
SEEN_WHILE_LENT = "a hook, a custom Function or a view's own gradient could tell it from its fix"
SECOND_ORDER = "not repaired: with create_graph=True, the second derivatives would be wrong"


# A restored tensor has its old values and its present history. These are the nodes of that, for the
# custom Functions of the running backwards, which could differentiate through it once more.
_histories: list[Node] = []
_barred: set["Restoration"] = set()  # running backwards that must use no old values at all


def meets_a_later_history(args: Args) -> bool:
    """For a backward inside another. A checkpoint detaches what it has saved, and so meets none."""
    if not (_histories and in_backward()):
        return False
    with unobserved():
        return not {*_histories}.isdisjoint(graph.walk(graph.roots_of(args[0])))


class Restoration:
    """Warnings wait until a node reads the old values: only then is it certain they are needed."""

    def __init__(self) -> None:
        self._used: dict[Journal, list[weakref.ref[Tensor]]] = {}
        self._announced: set[tuple[int, int]] = set()
        self._handles: list[Any] = []
        self._prehooks: set[int] = set()  # the ids of those that lend
        self._lenders: dict[Node, set[int]] = {}  # with the addresses of the tensors lent
        self._own_histories: list[Node] = []
        self._waiting: list[list[Node]] = []
        self._take_backs: list[Callable[[], None]] = []
        self.counts_on_failing = False  # at a node whose tensor has had another reader

    def prepare(self, outputs: Any) -> None:
        with unobserved(), undispatched():
            roots = graph.roots_of(outputs)
            for item, timeline, at in restorable_in(roots, partial(self._refuse_at, roots)):
                self._used.setdefault(timeline.journal, []).append(weakref.ref(item.tensor))
                if timeline.may_have_been_read(item, at):
                    timeline.journal.obstacle, self.counts_on_failing = STRANGER, True
                elif not self._hand_over(item, timeline, at):
                    timeline.journal.obstacle = SEEN_WHILE_LENT

    def _hand_over(self, item: Outdated, timeline: Timeline, at: int) -> bool:
        """Through hooks on its slot, or else by lending. False if its node could tell."""
        write = timeline.writes[at]
        old = values = timeline.values(item, at)
        finding = finding_for(item, write, REPAIR._replace(finish=write.line.note_repair))
        if item.slot is None:
            if may_lend := self._may_lend(item, timeline):
                self._during(item, self._lender_of_memory(item, timeline, at), finding, write.line)
            return may_lend
        later: list[Node] = []
        if is_custom(item.node):
            if functions.could_tell(item, write):
                return False
            values = copy_with_strides(old)  # it may write to them
            later = graph.roots_of([item.tensor]) or [item.node]  # as torch has it after detach_()
        read = self._reading(later)
        try:
            item.slot.register_hooks(*_hooks(values, finding, item, write.line, read))
        except RuntimeError:
            if not self._may_lend(item, timeline):
                return False
            read(None)
            self._during(item, self._lender_of_values(item, values), finding, write.line)
        else:
            if later:
                functions.check_afterwards(item, values, old)
        return True

    def _refuse_at(self, roots: list[Node], line: Line) -> None:
        """Have this backward raise, for a run of a repaired line that its fix would change."""

        def refuse(gradients: Any) -> None:
            if outcome := settle(NAME, changed_by_its_fix(line), line.place):
                outcome()

        self._handles += [root.register_prehook(refuse) for root in roots]

    def _reading(self, later: list[Node]) -> Callable[[Finding | None], None]:
        """What to do when a node reads old values. A retained graph keeps it beyond close()."""
        announced, histories = self._announced, self._own_histories
        self._waiting.append(later)

        def read(finding: Finding | None) -> None:
            histories.extend(later)
            _histories.extend(later)
            if finding is not None:
                _announce(finding, announced)

        return read

    def _may_lend(self, item: Outdated, timeline: Timeline) -> bool:
        """While a tensor is lent, none of the user's code may run that could reach it otherwise."""
        node = item.node
        if timeline.would_rebuild(item):
            return False
        if node not in self._lenders:
            may_tell = is_custom(node) and (vars(item.tensor) or not reads_just_its_own(node))
            if may_tell or has_node_hooks(node):
                return False
            self._lenders[node] = set()  # whose hooks are ours from here on
        return True

    def _lender_of_values(self, item: Outdated, values: Tensor) -> Lender:
        """torch refuses hooks on a tensor that joined the graph after it was saved, as `h` does
        in `h = zeros(); h += layer(h)`. So it points at its old values while its node runs."""
        tensor, storage, lent = item.tensor, item.tensor.untyped_storage(), self._lenders[item.node]
        lent.add(item.address)

        def lend(gradients: Any) -> bool:
            # An alias shares the version counter, and would pass the check with its new values.
            saved = (one for _, _, one in unhooked_slots(item.node) if lies_in(one, storage))
            if not lent.issuperset(map(address, saved)):
                return False
            own = tensor.data
            self._take_backs.append(lambda: setattr(tensor, "data", own))
            tensor.data = values
            return True

        def keep_lent_values(gradients: Any, _: Any) -> Any:
            # A custom Function may return the saved tensor itself as a gradient.
            return tuple(g.detach() if g is tensor else g for g in gradients)

        self._handles.append(item.node.register_hook(keep_lent_values))
        return lend

    def _lender_of_memory(self, item: Outdated, timeline: Timeline, at: int) -> Lender:
        """A hidden tensor cannot be reached, so its storage holds the old bytes meanwhile."""
        tensor, storage = item.tensor, timeline.storage

        def lend(gradients: Any) -> bool:
            given = [gradient for gradient in gradients if gradient is not None]
            if raw_version(tensor) != timeline.now or not given or lies_in(given[0], storage):
                return False
            # The rest comes from the present memory, which a hook may have changed through .data.
            if not (timeline.writes[at].covers_storage or timeline.journal.is_complete(storage)):
                return False
            old, own = timeline.storage_before(at), storage.clone()
            self._take_backs.append(lambda: storage.copy_(own))
            storage.copy_(old)
            return True

        return lend

    def _during(self, item: Outdated, lend: Lender, finding: Finding, line: Line) -> None:
        tensor, saved_at = item.tensor, item.version

        def before_node(gradients: Any) -> Any:
            with unobserved(), undispatched():
                version = raw_version(tensor)
                # As in out.backward(v), the gradient may be this very tensor, with its new values.
                gradients = tuple(g.detach() if g is tensor else g for g in gradients)
                # A checkpoint may have run the line again since this backward began.
                # And a hook that has been added since would run next, and see what is lent.
                is_alone = self._prehooks.issuperset(prehooks())
                if is_alone and not line.objection and lend(gradients):
                    self._take_backs.append(lambda: set_version(tensor, version))
                    set_version(tensor, saved_at)
                    _announce(finding, self._announced)
            return gradients

        handle = item.node.register_prehook(before_node)
        prehooks = handle.hooks_dict_ref
        self._prehooks.add(handle.id)
        self._handles += handle, item.node.register_hook(self._take_back)

    def _take_back(self, *gradients: Any) -> None:
        with unobserved(), undispatched():
            while self._take_backs:
                self._take_backs.pop()()

    def close(self) -> None:
        """Also after a failure: no tensor may be left holding what it was lent."""
        self._take_back()
        self._lenders.clear()
        while self._waiting:
            self._waiting.pop().clear()
        while self._handles:
            self._handles.pop().remove()
        while self._own_histories:
            _histories.remove(self._own_histories.pop())

    def finished_with(self) -> list[Journal]:
        """After the graph is freed: the journals used, unless a second graph holds their tensor."""
        with unobserved():
            held = {j for j, tensors in self._used.items() if any(_is_held(t()) for t in tensors)}
        return [used for used in self._used if used not in held]


def _is_held(tensor: Any) -> bool:
    return tensor is not None and use_count(tensor) > 1


def _announce(finding: Finding, announced: set[tuple[int, int]]) -> None:
    """Once for each write's line and backward pass."""
    place = finding.place
    if place is not None and (key := (id(place.code), place.offset)) not in announced:
        announced.add(key)
        if outcome := settle(NAME, finding, place):
            outcome()


def _hooks(
    values: Tensor, finding: Finding, item: Outdated, line: Line, read: Callable[[Finding], None]
) -> Any:
    error, is_read_by_python = item.error, is_custom(item.node)  # the item would hold its node
    version, parting = raw_version(values), line.parting  # which the finding has advised for

    def unpack(old: Tensor) -> Tensor:
        if probing.get():
            return old
        if line.objection or line.parting > parting or _barred or not in_backward():
            raise RuntimeError(error)
        if is_read_by_python and (
            raw_version(old) != version or is_handled(caller(), RuntimeError)
        ):
            raise RuntimeError(error)
        # A retained graph can get here again later, in another mode or with create_graph=True,
        # which turns grad mode on.
        if PATCH.on and mode_for(NAME) == "repair" and not torch.is_grad_enabled():
            read(finding)
            return old
        failure, late = RuntimeError(error), finding
        if torch.is_grad_enabled():
            late = finding._replace(notes=[*finding.notes, SECOND_ORDER], repair=None)
        if PATCH.on and late.place and (outcome := settle(NAME, late, late.place, failure)):
            outcome()
        raise failure

    return lambda _: values, unpack


def before_backward(args: Args, kwargs: Kwargs) -> Followup | None:
    """The check on the engine's entry: outputs, gradients, retain_graph, create_graph, inputs."""
    history.clock.ticks += 1
    frees = not (args[2] or in_backward())
    number = next_sequence_number()
    new_step = number != history.clock.backward_at
    if args[2]:
        history.clock.retained_at = history.clock.ticks
        if history.is_for_weights(args[4]):
            passes.note_kept(args[0])
    if kwargs.get("accumulate_grad"):
        history.clock.accumulated_at = history.clock.ticks
    if frees and args[0]:
        history.note_backward(args[0][0], number, bool(args[4]))
    around = modes.scopes.get()
    if not (restorable or around or fused.unmoved):
        return None, _tick
    restoration = Restoration()
    # In any other case torch is left to fail, if it needs the values, and the rules speak.
    is_barred = bool(restorable) and (
        any(map(_is_rebased, args[4] or ())) or is_handled(caller(), RuntimeError)
    )
    if restorable and not (is_barred or args[3]) and modes.mode_for(NAME) == "repair":
        try:
            restoration.prepare(args[0])
        except Exception as error:  # a tensor that gets no old values makes torch fail, as it would
            restoration.close()
            own_failure(error)
    if restoration.counts_on_failing and args[4]:  # a backward for some inputs may skip that node
        restoration.close()
        is_barred = True
    is_checked = fused.unmoved and mode_for("stepped-parameter") != "off"
    handles = fused.move_for_older_nodes(args[0]) if is_checked else []
    modes.lent.append(around)
    if is_barred:
        _barred.add(restoration)

    def finish(result: Any) -> None:
        _tick(result)
        modes.lent.remove(around)
        _barred.discard(restoration)
        restoration.close()
        for handle in handles:
            handle.remove()
        if frees and result is not FAILED:
            end_of_backward(restoration.finished_with(), new_step)

    return None, finish


def _is_rebased(wanted: Any) -> bool:
    """A write gives each view a new node, and a gradient for that misses the earlier uses."""
    if not isinstance(wanted, Tensor):  # a gradient edge, which may be a view's
        return not graph.is_leaf(wanted.node)
    with unobserved():
        is_view = type(wanted) in PLAIN and base_of(wanted) is not None and not wanted.is_leaf
        return is_view and journal_of(wanted) in restorable


def _tick(result: Any) -> None:
    history.clock.ticks += 1  # again, for the marks that other threads made meanwhile
