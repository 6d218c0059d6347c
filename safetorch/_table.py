"""Which name in torch gets which rules. The swap, patch() and the manual all read this."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from safetorch._call import BLINDLY, WARILY, Row
from safetorch._finding import Rule
from safetorch._rules import (
    attached,
    backward,
    devices,
    dtypes,
    history,
    indices,
    journal,
    layout,
    losses,
    overwritten,
    shapes,
    stack_items,
    state,
    storage,
    view_copy,
)

Rules = tuple[Rule, ...]


def with_common_rules(rules: Rules) -> Rules:
    """Storage comes first, because every other rule may read the tensors' values."""
    first = (storage.outrun, indices.ruined_context, attached.inference_tensor, shapes.not_a_tensor)
    return (*first, *rules, layout.not_contiguous, storage.race)


def _torch(names: str, rules: Rules, parameters: str, **options: Any) -> list[Row]:
    return [Row(f"torch:{n}", rules, parameters, swap=True, **options) for n in names.split()]


def _methods(names: str, rules: Rules, parameters: str, **options: Any) -> list[Row]:
    return [Row(f"torch:Tensor.{n}", rules, parameters, **options) for n in names.split()]


def _both(names: str, rules: Rules, parameters: str, **options: Any) -> list[Row]:
    return _torch(names, rules, parameters, **options) + _methods(
        names, rules, parameters, **options
    )


def _functional(names: str, rules: Rules, parameters: str = "", **options: Any) -> list[Row]:
    paths = (f"torch.nn.functional:{name}" for name in names.split())
    return [Row(path, rules, parameters, swap=True, **options) for path in paths]


def _layers(names: str, rules: Rules, **options: Any) -> list[Row]:
    return [Row(f"torch.nn:{name}.forward", rules, **options) for name in names.split()]


_VIEW = (view_copy.forbidden_view, shapes.element_count)
_INDEXED = (devices.left_behind, indices.wrong_dtype, indices.out_of_range)
_SCATTER = (*_INDEXED, dtypes.written_values, shapes.mismatch)
_ASSIGN = (
    indices.wrong_dtype,
    indices.assigned_out_of_range,
    dtypes.written_values,
    shapes.mismatch,
)
_MASKED = (devices.left_behind, dtypes.boolean_mask, dtypes.written_values, shapes.mismatch)
_LAYER = (devices.left_behind, dtypes.layer_input, shapes.layer_input)
_ATTENTION_MASKS = (dtypes.integer_attention_mask, dtypes.attention_mask)
_LOSS = (losses.class_weights, shapes.mismatch)
_CLASS_LOSS = (devices.left_behind, losses.class_target, indices.out_of_range, *_LOSS)
_FLOAT_LOSS = (devices.left_behind, losses.float_target, losses.unit_range, *_LOSS)
_WRITE = (
    attached.write_to_leaf,
    attached.write_to_special_view,
    layout.expanded_target,
    layout.overlapping_source,
)
_BACKWARD = (
    overwritten.stepped,
    overwritten.not_restored,
    backward.second_time,
    backward.no_graph,
    backward.cudnn_in_eval,
    losses.mixture_in_backward,
)
_AT_LAUNCH: Any = {"check": indices.check_before_launch}

# In-place operations with rules of their own, beside those of every write.
_SPECIAL_WRITES = {
    name: (rules, parameters)
    for names, rules, parameters in [
        ("__setitem__", _ASSIGN, "input indices values"),
        ("index_put_", _ASSIGN, "input indices values accumulate"),
        ("scatter_ scatter_add_ scatter_reduce_", _SCATTER, "input dim index src"),
        ("index_add_ index_copy_ index_reduce_", _SCATTER, "input dim index source"),
        ("index_fill_", _SCATTER, "input dim index value"),
        ("masked_fill_", _MASKED, "input mask value"),
        ("masked_scatter_", _MASKED, "input mask source"),
        ("as_strided_", (storage.strided_past_the_end,), "input size stride storage_offset"),
        ("resize_ resize_as_", (storage.failed_resize,), "input size"),
    ]
    for name in names.split()
}
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_NOT_WRITES = ("detach_", "requires_grad_", "share_memory_", "rename_")


def _writes() -> Iterator[Row]:
    """Everything with a trailing underscore, so that a new torch needs no new rows.

    Layers and functionals with inplace=True end in one of these.
    """
    operators = [f"__i{name}__" for name in _OPERATORS.split()] + ["__setitem__"]
    owners = {"torch:Tensor.": torch.Tensor, "torch:": torch, "torch._C._nn:": torch._C._nn}
    for prefix, owner in owners.items():
        names = [n for n in dir(owner) if n[-1] == "_" and n[0] != "_" and "sparse" not in n]
        for name in names + operators if owner is torch.Tensor else names:
            if name not in _NOT_WRITES:
                rules, parameters = _SPECIAL_WRITES.get(name, ((), "input other value"))
                options: Any = {"writes": True, "retries": name not in journal.REPLACING}
                yield Row(
                    prefix + name, _WRITE + rules, parameters, journal.watcher(name), **options
                )


ROWS = [
    # Shapes and memory. The method `detach` reads nothing and cannot fail, so it has no row.
    *_methods("view view_as", _VIEW, "input"),
    *_torch("reshape", (shapes.element_count,), "input shape", reads=BLINDLY),
    *_methods("reshape reshape_as", (shapes.element_count,), "input", reads=BLINDLY),
    *_torch("detach", (), "input", reads=BLINDLY),
    *_torch(
        "stack", (stack_items.wrong_types, stack_items.unequal_items), "tensors dim", reads=BLINDLY
    ),
    *_torch("view_as_complex", (view_copy.forbidden_view,), "input"),
    *_both("as_strided", (storage.strided_past_the_end,), "input size stride storage_offset"),
    *_torch("as_tensor from_numpy", (layout.reversed_array,), "data"),
    *_torch("asarray", (layout.reversed_array,), "obj"),
    Row("torch:UntypedStorage.resize_", (), "storage size", storage.watch_resize, retries=False),
    # Indices, masks and means.
    *_both(
        "gather index_select",
        (*_INDEXED, shapes.mismatch),
        "input dim index",
        reads=BLINDLY,
        **_AT_LAUNCH,
    ),
    *_both("scatter scatter_add scatter_reduce", _SCATTER, "input dim index src", **_AT_LAUNCH),
    *_both("index_add index_copy index_reduce", _SCATTER, "input dim index source", **_AT_LAUNCH),
    *_both("index_fill", _SCATTER, "input dim index value", **_AT_LAUNCH),
    *_both("index_put", _ASSIGN, "input indices values accumulate"),
    *_both("masked_fill masked_select", _MASKED, "input mask value"),
    *_both("masked_scatter", _MASKED, "input mask source"),
    *_both("mean", (dtypes.mean_of_integers,), "input"),
    *_functional("one_hot", _INDEXED[1:], "input num_classes", **_AT_LAUNCH),
    # Layers. Linear, Embedding, the norms and the losses are guarded through their functionals.
    *_layers(
        "RNN LSTM GRU RNNCell LSTMCell GRUCell",
        (devices.left_behind, dtypes.layer_input, shapes.recurrent, state.stale),
        check=state.check,
        reads=BLINDLY,
        swap=True,
    ),
    Row("torch.nn.utils.rnn:pack_padded_sequence", (devices.lengths_on_device,), swap=True),
    *_functional("linear", _LAYER, "input weight bias", reads=WARILY),
    *_functional("bilinear", _LAYER, "input1 input2 weight bias", reads=WARILY),
    *_functional(
        "embedding embedding_bag",
        (*_INDEXED, dtypes.sample_weights, shapes.mismatch),
        reads=WARILY,
        **_AT_LAUNCH,
    ),
    *_functional("batch_norm instance_norm layer_norm group_norm rms_norm", _LAYER, reads=WARILY),
    *_layers(
        "modules.batchnorm._BatchNorm modules.instancenorm._InstanceNorm",
        (shapes.layer_input,),
        retries=False,
    ),
    *_layers(
        "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        _LAYER,
        check=dtypes.check_parametrized_input,
        reads=WARILY,
    ),
    *_layers(
        "MultiheadAttention",
        (*_LAYER[:2], *_ATTENTION_MASKS, shapes.layer_input),
        check=dtypes.check_parametrized_input,
    ),
    *_layers(
        "Transformer TransformerEncoder TransformerDecoder TransformerEncoderLayer"
        " TransformerDecoderLayer",
        (dtypes.layer_input, dtypes.integer_attention_mask, shapes.layer_input),
        check=dtypes.check_transformer_input,
        retries=False,
    ),
    *_functional(
        "scaled_dot_product_attention",
        (dtypes.attention_inputs, *_ATTENTION_MASKS, shapes.mismatch),
        "query key value attn_mask",
    ),
    # Losses.
    *_functional("cross_entropy nll_loss multi_margin_loss", _CLASS_LOSS, **_AT_LAUNCH),
    *_functional("multilabel_margin_loss", (losses.class_target, shapes.mismatch)),
    *_functional("ctc_loss", (losses.sequence_lengths,)),
    *_functional(
        "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss",
        _FLOAT_LOSS,
        check=losses.check_target,
    ),
    *_functional(
        "binary_cross_entropy binary_cross_entropy_with_logits kl_div poisson_nll_loss"
        " multilabel_soft_margin_loss hinge_embedding_loss",
        _FLOAT_LOSS,
    ),
    # Autograd. Tensor.backward, autograd.backward and autograd.grad all pass through the first two.
    Row("torch.autograd:_make_grads", (backward.not_a_scalar,), retries=False),
    Row(
        "torch.autograd:_engine_run_backward",
        _BACKWARD,
        "",
        overwritten.before_backward,
        retries=False,
    ),
    Row("torch.optim:Optimizer._optimizer_step_code", (), "", history.note_step, retries=False),
    *_methods("numpy", (attached.to_numpy,), "input"),
    *_methods("__deepcopy__", (attached.deep_copy,), "input", retries=False),
    Row("torch.nn:Module.load_state_dict", (layout.expanded_target,), retries=False),
    *_writes(),
]

RULE_NAMES = sorted({rule.name for row in ROWS for rule in with_common_rules(row.rules)})
