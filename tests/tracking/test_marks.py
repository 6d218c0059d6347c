"""The carried RNN state: where a detach is right, and programs in which it would be wrong."""

import contextlib
import functools
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_explained, assert_repaired, found, needs_restore, seeded
from torch import nn

import safetorch
from safetorch._tracking import graph

LAYERS = {
    "RNN": lambda: nn.RNN(3, 4, nonlinearity="relu"),
    "GRU": lambda: nn.GRU(3, 4, 2, dropout=0.5, bidirectional=True),
    "LSTM": lambda: nn.LSTM(3, 4, 2, proj_size=2),
    "RNNCell": lambda: nn.RNNCell(3, 4),
    "GRUCell": lambda: nn.GRUCell(3, 4),
    "LSTMCell": lambda: nn.LSTMCell(3, 4),
}


def detached(state):
    if state is None or isinstance(state, torch.Tensor):
        return state if state is None else state.detach()
    return tuple(part.detach() for part in state)


def advance(layer, x, state):
    if isinstance(layer, nn.RNNBase):
        return layer(x, hx=state)
    state = layer(x, hx=state)
    return state[0] if isinstance(state, tuple) else state, state


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_carried_state_is_detached(name, retain):
    def program(fixed):
        layer, state = LAYERS[name](), None
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for batch in torch.randn(3, 4, 2, 3):
            state, loss = detached(state) if fixed else state, 0
            for x in batch:
                out, state = advance(layer, x, state)
                loss = loss + out.sum()
            optimizer.zero_grad()
            loss.backward(retain_graph=retain)
            optimizer.step()
        return list(layer.parameters())

    assert_repaired(program, "stale-state")


def test_output_carried_as_state_with_packed_input():
    def program(fixed):
        gru, state = nn.GRU(3, 4), None
        for _ in range(3):
            packed = nn.utils.rnn.pack_sequence([torch.randn(2, 3), torch.randn(2, 3)], False)
            out, _ = gru(packed, detached(state) if fixed else state)
            state = out.data[None, -2:]
            out.data.sum().backward()
        return [weight.grad for weight in gru.parameters()]

    assert_repaired(program, "stale-state")


@pytest.mark.parametrize("kept", [True, False])
def test_look_ahead_does_not_stop_the_repair(kept):
    def program(fixed):
        cell, state = nn.GRUCell(3, 4), None
        for x, following in torch.randn(3, 2, 2, 3):
            state = cell(x, detached(state) if fixed else state)
            bootstrap = cell(following, state) if kept else cell(following, state).detach()
            (state - bootstrap.detach()).square().sum().backward()
        return cell.weight_hh.grad

    assert_repaired(program, "stale-state")


def test_prefix_shared_by_two_continuations_is_not_detached():
    def program():
        gru = nn.GRU(3, 4)
        _, prefix = gru(torch.randn(2, 1, 3))
        for ending in torch.randn(2, 2, 1, 3):
            gru(ending, prefix)[0].sum().backward()

    assert_explained(program, "second-backward", "shared on purpose", "gru(ending, prefix)")


def test_no_late_repair_once_gradients_have_crossed_an_update():
    def program():
        cell, state = nn.GRUCell(3, 4), None
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        for x in torch.randn(4, 2, 3):
            state = cell(x, state)
            state.sum().backward(retain_graph=True)
            optimizer.step()

    assert_explained(program, "stepped-parameter", "across an optimizer update")


@needs_restore
def test_state_reset_in_place_keeps_its_history():
    def program(fixed):
        cell, state = nn.RNNCell(3, 4), None
        for x in torch.randn(3, 2, 3):
            state = cell(x, state)
            state = state.clone() if fixed else state
            state[0] = 0
            torch.ones(1, requires_grad=True).sum().backward()  # some other model's step
        state.sum().backward()
        return cell.weight_ih.grad

    assert_repaired(program, "overwritten")


def test_retained_graph_without_an_update_is_left_attached():
    def program():
        lstm, state = nn.LSTM(3, 4), None
        for x in torch.randn(3, 2, 1, 3):
            out, state = lstm(x, state)
            out.sum().backward(retain_graph=True)
        return lstm.weight_ih_l0.grad

    expected = seeded(program)
    safetorch.patch()
    assert seeded(program) == expected
    assert not found()


@pytest.mark.parametrize("way", ["patch", "swap"])
def test_unrolling_looks_at_a_linear_number_of_nodes(way, monkeypatch):
    looks, is_leaf, condition = [], graph.is_leaf, graph.condition
    monkeypatch.setattr(graph, "is_leaf", lambda node: looks.append(1) or is_leaf(node))
    monkeypatch.setattr(graph, "condition", lambda node: looks.append(1) or condition(node))
    if way == "patch":
        safetorch.patch()

    def count(steps):
        looks.clear()
        cell, total = (safetorch.nn if way == "swap" else nn).GRUCell(3, 4), torch.zeros(1, 4)
        for x in torch.randn(steps, 1, 3):
            total = total + cell(x, total)
        return len(looks)

    assert 0 < count(400) < 20 * count(40)  # a walk of the whole graph would give 100


def test_step_by_a_fused_optimizer_spends_a_retained_state():
    def program(fixed):
        gru, state = nn.GRU(3, 4), None
        optimizer = torch.optim.Adam(gru.parameters(), fused=True)
        for batch in torch.randn(3, 4, 2, 3):
            out, state = gru(batch, detached(state) if fixed else state)
            optimizer.zero_grad()
            out.sum().backward(retain_graph=True)
            optimizer.step()
        return list(gru.parameters())

    assert_repaired(program, "stale-state")


def by_grad(total, wanted):
    return torch.autograd.grad(total, wanted)[0]


def by_backward(total, wanted):
    total.backward(inputs=[wanted])
    return wanted.grad


def on_a_thread(total, wanted):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: by_grad(total + 0, wanted)).result()


@pytest.mark.parametrize("ask", [by_grad, by_backward, on_a_thread])
def test_gradient_for_a_detached_state_raises_and_its_advice_gives_it(ask):
    def program(fixed):
        cell, x = nn.GRUCell(2, 2), torch.ones(2)
        state = cell(x)
        state.sum().backward()
        state = state.detach().requires_grad_() if fixed else state
        return ask((cell(x, state) + state).sum(), state)

    expected = seeded(program, False)
    with safetorch.patch():
        with pytest.raises(safetorch.SafeTorchError, match=r"state.detach\(\).requires_grad_"):
            program(False)
        assert seeded(program, True) == expected


def test_handler_around_the_call_and_its_backward_gets_the_error():
    def program():
        cell, state, resets = nn.GRUCell(1, 1), None, 0
        for _ in range(2):
            try:
                state = cell(torch.ones(1), state)
                state.backward()
            except RuntimeError:
                resets += 1
        return resets

    with safetorch.patch():
        assert program() == 1


def test_gradient_for_a_new_input_is_not_taken_for_the_states():
    def program(fixed):
        cell, layer, x = nn.GRUCell(2, 2), nn.Linear(2, 2), torch.ones(2)
        state = cell(x)
        state.sum().backward()
        features = layer(x)
        return torch.autograd.grad(
            cell(features, (state.detach() if fixed else state) * 1).sum(), features
        )

    assert_repaired(program, "stale-state")


def tracked(parts):
    return [part.requires_grad_() for part in parts]


def wanted_at_once(cell, x, state):
    return cell(x, state.requires_grad_())


def wanted_by_a_helper(cell, x, state):
    return cell(x, *tracked([state]))


def wanted_as_a_clone(cell, x, weighted):
    return cell(x, weighted.clone().requires_grad_())


def wants_another(cell, x, state):
    cell.requires_grad_(True)
    return cell(x.requires_grad_(), state)


@pytest.mark.parametrize(
    "call", [wanted_at_once, wanted_by_a_helper, wanted_as_a_clone, wants_another]
)
def test_swap_declines_where_requires_grad_may_be_for_the_state(call):
    cell, x = safetorch.nn.GRUCell(1, 1), torch.ones(1)
    state = cell(x)
    state.sum().backward()
    if call is wants_another:
        call(cell, x, state).sum().backward()
        assert found() == {("stale-state", "repaired")}
    else:
        with pytest.raises(RuntimeError, match="second time"):
            call(cell, x, state).sum().backward()


def frozen_neighbour(nn):
    table, layers = nn.Embedding(5, 2), [nn.GRU(2, 2).requires_grad_(False), nn.GRU(2, 2)]
    optimizer, states = torch.optim.SGD([table.weight, *layers[1].parameters()]), [None, None]
    for ids in torch.randint(5, (2, 2, 1)):
        x = table(ids)
        for at, layer in enumerate(layers):
            x, states[at] = layer(x, states[at])
        x.sum().backward(retain_graph=True)
        optimizer.step()


def clamped_in_mid_sequence(nn):
    cell, state = nn.GRUCell(3, 2), None
    for x in torch.randn(4, 1, 3, requires_grad=True):
        with torch.no_grad():
            for weight in cell.parameters():
                weight.clamp_(-1, 1)
        state = cell(x, state)
        torch.autograd.grad(state.sum(), x, retain_graph=True)
    state.sum().backward()


def scaled_once_in_mid_sequence(nn):
    cell, x = nn.GRUCell(3, 2), torch.randn(3, 1, 3)
    state = cell(x[1], cell(x[0]))
    nn.Linear(3, 1)(x).sum().backward(retain_graph=True)  # some other model's
    with torch.no_grad():
        for weight in cell.parameters():
            weight.mul_(0.9)
    cell(x[2], state).sum().backward()


def stepped_after_other_weights(nn):
    table, layer, state = nn.Embedding(5, 2), nn.GRU(2, 2), None
    for step in range(4):
        output, state = layer(table(torch.tensor([[step]])), state)
        output.sum().backward(retain_graph=True)
        with torch.no_grad():
            for weight in (table.weight, *(layer.parameters() if step > 1 else ())):
                weight.sub_(weight.grad)
        layer.zero_grad()


def learned_start_after_a_step(nn, length, at, skipped=None):
    cell, start, state = nn.GRUCell(3, 3), nn.Parameter(torch.zeros(3)), torch.zeros(2, 3)
    optimizer = torch.optim.SGD([*cell.parameters(), start], 0.3)
    for step in range(4):
        if step == at:
            state = torch.where(torch.tensor([[True], [False]]), start, state * 0.9)
        for x in torch.randn(length, 2, 3):
            state = cell(x, state)
        optimizer.zero_grad()
        state.sum().backward(retain_graph=True)
        if step != skipped:
            optimizer.step()


def frozen_before_its_first_detach(nn):
    cell, steer, state = nn.GRUCell(3, 3), nn.Parameter(torch.zeros(3)), torch.zeros(3)
    optimizer = torch.optim.SGD([*cell.parameters(), steer], 0.3)
    for step in range(4):
        cell.requires_grad_(not step)
        state = cell(torch.ones(3), cell(torch.ones(3), state) + steer)
        optimizer.zero_grad()
        state.sum().backward(retain_graph=True)
        optimizer.step()


def freed_by_a_library(nn):
    gru, x = nn.GRU(2, 2), torch.randn(3, 2, 1, 2, requires_grad=True)
    output, state = gru(x[0])
    functools.partial(vars(torch.autograd)["grad"], output.sum())(x)
    gru(x[1])[0].sum().backward()
    gru(x[2], state)[0].sum().backward()


def gradient_only_changes(nn, change):
    lstm, x = nn.LSTM(2, 2), torch.randn(2, 3, 1, 2, requires_grad=True)
    lstm(x[0])[0].sum().backward()
    out, state = lstm(x[0])
    torch.autograd.grad(out.sum(), x)
    change(lstm)
    lstm(x[1], state)[0].sum().backward()


@pytest.mark.parametrize("way", ["patch", "swap"])
@pytest.mark.parametrize(
    "program",
    [
        frozen_neighbour,
        clamped_in_mid_sequence,
        scaled_once_in_mid_sequence,
        stepped_after_other_weights,
        lambda nn: learned_start_after_a_step(nn, 1, 1),
        lambda nn: learned_start_after_a_step(nn, 3, 1, skipped=0),
        lambda nn: learned_start_after_a_step(nn, 3, 2, skipped=1),
        frozen_before_its_first_detach,
        freed_by_a_library,
        lambda nn: gradient_only_changes(nn, lambda lstm: lstm.zero_grad(set_to_none=False)),
        lambda nn: gradient_only_changes(nn, lambda lstm: lstm.weight_ih_l0.grad.mul_(2)),
    ],
)
def test_state_that_no_training_step_has_spent_raises(program, way):
    if way == "patch":
        safetorch.patch()
    with pytest.raises(RuntimeError, match=r"safetorch \[|inplace operation|second time"):
        program(safetorch.nn if way == "swap" else nn)


@pytest.mark.parametrize("way", ["patch", "swap"])
def test_backward_for_each_direction_in_turn_is_left_alone(way):
    def program(nn):
        gru, x = nn.GRU(2, 2, bidirectional=True), torch.randn(2, 3, 1, 2)
        weights = list(gru.parameters())
        out, state = gru(x[0])
        out.sum().backward(inputs=weights[:4])
        torch.optim.SGD(weights[:4]).step()
        torch.ones(1, requires_grad=True).backward()
        gru(x[1], state)[0].sum().backward(inputs=weights[4:])
        return weights[4].grad

    expected = seeded(program, nn)
    if way == "patch":
        safetorch.patch()
    assert seeded(program, safetorch.nn if way == "swap" else nn) == expected and not found()


@pytest.mark.parametrize("name", LAYERS)
def test_swap_detaches_stacked_layers_from_a_kept_graph(name):
    def program(nn, fixed):
        layers, states = [getattr(nn, name)(3, 3) for _ in range(2)], [None, None]
        optimizer = torch.optim.SGD([w for layer in layers for w in layer.parameters()], lr=0.1)
        for batch in torch.randn(3, 4, 2, 3, requires_grad=True):
            states, loss = list(map(detached, states)) if fixed else states, 0
            for x in batch:
                for at, layer in enumerate(layers):
                    x, states[at] = advance(layer, x, states[at])
                loss = loss + x.sum()
            loss.backward(retain_graph=True)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.param_groups[0]["params"]

    assert seeded(program, safetorch.nn, False) == seeded(program, nn, True)


@pytest.mark.parametrize("way", ["patch", "swap"])
def test_detach_that_no_training_needs_leaves_other_graphs_alone(way):
    def program(nn):
        cell, critic, watched, seen = nn.GRUCell(3, 3), nn.GRU(3, 4), None, []
        optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
        for _ in range(3):
            fake = cell(torch.randn(2, 3), cell(torch.randn(2, 3)))
            for x in torch.randn(2, 3, 2, 3, requires_grad=True):
                score, watched = critic(x, watched)
                seen += torch.autograd.grad(score.sum(), x) if len(seen) == 4 else [None]
                critic(fake.detach())[0].sum().backward()
                optimizer.step()
            critic(fake)[0].sum().backward()
        return seen, cell.bias_hh.grad

    expected = seeded(program, nn)
    if way == "patch":
        safetorch.patch()
    assert seeded(program, safetorch.nn if way == "swap" else nn) == expected


@pytest.mark.parametrize(
    "way, is_frozen", [("patch", True), ("patch", False), ("swap", True), ("swap", False)]
)
def test_state_that_has_crossed_updates_of_other_weights_is_not_detached(way, is_frozen):
    if way == "patch":
        safetorch.patch()
    embed, state = nn.Embedding(9, 3), None
    layer = (safetorch.nn if way == "swap" else nn).GRU(3, 4).requires_grad_(not is_frozen)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        for step in range(6):
            weights = [embed.weight, *(layer.requires_grad_().parameters() if step > 2 else ())]
            output, state = layer(embed(torch.randint(9, (2, 2))), state)
            output.sum().backward(retain_graph=True)
            with torch.no_grad():
                for weight in weights:
                    weight.sub_(weight.grad)
            if way == "patch":
                layer.zero_grad()
    assert step == 4


@pytest.fixture(params=["patch", "swap"])
def guarded_nn(request):
    if request.param == "patch":
        safetorch.patch()
    return safetorch.nn if request.param == "swap" else nn


def test_new_data_for_a_detached_state_raises(guarded_nn):
    cell, x = guarded_nn.GRUCell(2, 2), torch.ones(1, 2)
    state = cell(x)
    state.sum().backward()
    output = cell(x, state)
    functools.partial(setattr, state, "data")(torch.zeros(1, 2))
    with pytest.raises(safetorch.SafeTorchError, match=r"\.data has been replaced"):
        output.sum().backward()


@pytest.mark.parametrize("retain", [False, True])
def test_a_window_does_not_keep_earlier_ones_alive(guarded_nn, retain):
    cell, state, memories = guarded_nn.GRUCell(2, 2), None, []
    optimizer = torch.optim.SGD(cell.parameters())
    for window in torch.randn(5, 3, 1, 2):
        for x in window:
            state = cell(x, state)
        memories.append(weakref.ref(state.untyped_storage()))
        state.sum().backward(retain_graph=retain)
        optimizer.step()
    assert [memory() for memory in memories[:2]] == [None, None]


def test_gradient_for_some_weights_that_torch_could_give_is_not_cut_in_silence(guarded_nn):
    def program(nn, around=contextlib.nullcontext):
        cell, x = nn.RNNCell(2, 2), torch.ones(1, 2)
        state = cell(x, torch.ones(1, 2, requires_grad=True))
        state.sum().backward(retain_graph=True)
        torch.optim.SGD(cell.parameters()).step()
        with around():
            output = cell(x, state)
        return functools.partial(vars(torch.autograd)["grad"], output.sum())(cell.bias_ih)

    with safetorch.off():
        expected = seeded(program, nn)
    with pytest.raises(safetorch.SafeTorchError, match="for just some weights"):
        program(guarded_nn)
    assert seeded(program, guarded_nn, lambda: safetorch.off("stale-state")) == expected


@needs_restore
def test_the_swap_leaves_a_state_whose_layer_a_step_may_have_passed_by():
    cell, head, state = safetorch.nn.GRU(2, 2), nn.Linear(2, 1), None
    optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()])
    with pytest.raises(RuntimeError, match="modified by an inplace") as caught:
        for trained in (cell, cell, head, cell):
            _, state = cell(torch.ones(3, 2), state)
            head(state).backward(inputs=list(trained.parameters()), retain_graph=True)
            optimizer.step()
    assert "a step may have passed this layer by" in safetorch.explain(caught.value)


def assert_unchanged(program, guarded_nn):
    with safetorch.off():
        expected = seeded(program, nn)
    assert seeded(program, guarded_nn) == expected


def test_spent_state_whose_gradient_is_asked_for_stays_attached(guarded_nn):
    def program(nn):
        cell, x = nn.GRUCell(2, 2), torch.ones(2)
        state = cell(x)
        state.sum().backward()
        return torch.autograd.grad((cell(x, state) + state).sum(), state)

    assert_unchanged(program, guarded_nn)
    assert not found()


def test_update_of_the_head_alone_leaves_later_sequences_whole(guarded_nn):
    def program(nn):
        cell, head, x = nn.GRUCell(2, 2), nn.Linear(2, 1), torch.ones(2)
        optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()])
        state = cell(x)
        state.sum().backward(retain_graph=True)
        optimizer.step()
        head(cell(x, state)).backward(inputs=list(head.parameters()))
        optimizer.zero_grad()
        state = cell(x)
        optimizer.step()
        cell(x, state).sum().backward()
        return cell.weight_ih.grad

    assert_unchanged(program, guarded_nn)


def kept_windows(nn, fixed, update, restarts=False):
    table, layer, state = nn.Embedding(6, 2), nn.GRU(2, 2), None
    optimizer = torch.optim.SGD([*table.parameters(), *layer.parameters()], lr=0.1)
    for step in range(6):
        output, state = layer(
            table(torch.tensor([[step]])), None if restarts and step == 2 else state
        )
        output.sum().backward(retain_graph=True)
        if step < 2:
            optimizer.step()
        if step < 2 or update(optimizer, layer, step):
            optimizer.zero_grad()
            state = state.detach() if fixed else state
    return list(layer.parameters())


def skipped(optimizer, layer, step):
    return True


def through_data(optimizer, layer, step):
    return [weight.data.sub_(weight.grad) for weight in layer.parameters()]


def through_data_unzeroed(optimizer, layer, step):
    through_data(optimizer, layer, step)
    return False  # so that no gradient is ever cleared


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("update", [skipped, through_data, through_data_unzeroed])
def test_unseen_step_after_a_repair_raises(guarded_nn, update, restarts):
    with pytest.raises(safetorch.SafeTorchError, match="a skipped one too"):
        kept_windows(guarded_nn, False, update, restarts)


def test_gradients_that_are_added_up_keep_the_repair(guarded_nn):
    def every_other(optimizer, layer, step):
        return step % 2 and [optimizer.step()]

    with safetorch.off():
        expected = seeded(kept_windows, nn, True, every_other)
    if guarded_nn is nn:
        assert seeded(kept_windows, nn, False, every_other) == expected
    else:  # the swap cannot see whose weights the other steps have updated
        with pytest.raises(RuntimeError, match="inplace operation"):
            kept_windows(guarded_nn, False, every_other)


def test_gradient_for_one_part_of_a_state_leaves_both_attached(guarded_nn):
    def program(nn):
        cell, x = nn.LSTMCell(2, 2), torch.ones(1, 2, requires_grad=True)
        h, c = cell(x, cell(x))
        h.sum().backward(retain_graph=True)
        torch.optim.SGD(cell.parameters()).step()
        return torch.autograd.grad(cell(x, (h, c))[0].sum(), c)

    assert_unchanged(program, guarded_nn)


def test_second_layer_left_attached_by_the_last_backward_raises(guarded_nn):
    layers, states = [guarded_nn.LSTM(3, 3), guarded_nn.GRU(3, 3)], [None, None]
    optimizer = torch.optim.SGD([one for layer in layers for one in layer.parameters()])
    with pytest.raises(safetorch.SafeTorchError, match="past the detach"):
        for step, x in enumerate(torch.randn(2, 1, 2, 3)):
            outputs, states = zip(
                *(layer(x, h) for layer, h in zip(layers, states, strict=True)), strict=True
            )
            sum(outputs).sum().backward(retain_graph=not step)
            optimizer.step()


def test_kept_graphs_on_the_meta_device(guarded_nn):
    layer, state = guarded_nn.GRU(3, 3, device="meta"), None
    for _ in range(3):
        output, state = layer(torch.empty(4, 2, 3, device="meta"), state)
        output.sum().backward(retain_graph=True)
    assert state.is_meta and not found()


def test_gradient_for_a_state_that_is_named_later_raises(guarded_nn):
    cell, x = guarded_nn.GRUCell(2, 2), torch.ones(2)
    before, state = x, cell(x)
    state.sum().backward()
    before, state = state, cell(x, state)
    torch.save(before, io.BytesIO())
    with pytest.raises(safetorch.SafeTorchError, match="asks for the gradient of an RNN state"):
        torch.autograd.grad((before + state).sum(), before)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_earlier_sequence_that_has_crossed_steps_stops_the_repair(guarded_nn, is_frozen):
    table, layer = nn.Embedding(2, 2), guarded_nn.GRU(2, 2)
    optimizer = torch.optim.SGD([table.weight, *layer.parameters()])
    with pytest.raises(RuntimeError, match="inplace operation"):
        for epoch in range(2):
            state = None
            for weight in layer.parameters():
                weight.requires_grad = bool(epoch) or not is_frozen
            for _ in range(3):
                output, state = layer(table(torch.tensor([[0]])), state)
                optimizer.zero_grad()
                output.sum().backward(retain_graph=True)
                if epoch or is_frozen:
                    optimizer.step()
    assert epoch == 1
