"""Which name in torch gets which rules. The swap, patch() and the manual all read this."""

import pkgutil
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from safetorch._compat import lookup
from safetorch._compat.lookup import MPS_NORM_ABORTS
from safetorch._core.row import Args, Row, Rule, Trait, unless
from safetorch._rules import (
    accelerators,
    arguments,
    attached,
    attention,
    axes,
    backward,
    bad_values,
    broadcasting,
    calls,
    channels,
    checkpoint_files,
    checkpoints,
    collate,
    conversions,
    custom_functions,
    datasets,
    devices,
    dtypes,
    indices,
    joins,
    layout,
    losses,
    misuse,
    mixtures,
    modules,
    optimizers,
    options,
    overwritten,
    products,
    recurrent,
    shapes,
    stack_items,
    state,
    storage,
    subscripts,
    targets,
    transforms,
    unpacking,
    upstream,
    values,
    view_copy,
    windows,
)
from safetorch._tracking import bounds, cuts, fused, history, marks, meetings, writes
from safetorch._tracking.restore import before_backward, meets_a_later_history

Rules = tuple[Rule, ...]
T = Trait
# A device's error comes first and storage next, because every other rule may read the tensors.
_FIRST = (
    *accelerators.LATE,
    *collate.FIRST,
    storage.outrun,
    attached.inference_tensor,
    arguments.swapped,
    values.not_a_tensor,
    upstream.reshaped_to_a_fixed_batch,
)
# What torch's message selects, whatever the operation.
_GENERAL = (
    *accelerators.LATE,
    *collate.FIRST,
    *accelerators.RULES,
    view_copy.handed_on,
    devices.two_devices,
    *checkpoints.RULES,
    *checkpoint_files.RULES,
    *optimizers.RULES,
    *datasets.RULES,
    *arguments.RULES,
    *options.RULES,
    *transforms.RULES,
    *calls.RULES,
    *modules.RULES,
    *misuse.RULES,
    *values.RULES,
    *conversions.RULES,
    upstream.emptied,
    upstream.regrouped,
    *broadcasting.RULES,
    *products.RULES,
    *subscripts.RULES,
    *channels.RULES,
    *shapes.RULES,
    *windows.RULES,
    joins.uneven_ranks,
    *axes.RULES,
    *joins.RULES,
    *unpacking.RULES,
    *mixtures.RULES,
    *bad_values.RULES,
    *attached.RULES,
    *backward.RULES,
    *custom_functions.RULES,
    options.unusable,
    options.refused_number,
)
_LAST = (layout.not_contiguous, storage.race)


_GUARDED = (*_GENERAL, shapes.mismatch)


def _rows(
    path: str,
    names: str,
    rules: Rules = (),
    parameters: str = "",
    traits: Trait = T.NONE,
    **settings: Any,
) -> list[Row]:
    every = (*_FIRST, *rules, *_LAST)
    settings["general"] = _GUARDED
    return [
        Row(path.format(n), every, tuple(parameters.split()), traits, **settings)
        for n in names.split()
    ]


_torch = partial(_rows, "torch:{}", swap=True)
_methods = partial(_rows, "torch:Tensor.{}")
_functional = partial(_rows, "torch.nn.functional:{}", swap=True)
_layers = partial(_rows, "torch.nn:{}.forward")
_one = partial(_rows, "{}")


def _both(*description: Any, **settings: Any) -> list[Row]:
    return _torch(*description, **settings) + _methods(*description, **settings)


_VIEW = (view_copy.forbidden_view, shapes.element_count)
_STRIDED = (storage.strided_past_the_end,)
_INDEXED = (devices.left_behind, indices.wrong_dtype, indices.out_of_range)
_SCATTER = (*_INDEXED, dtypes.written_values)
_ASSIGN = (indices.wrong_dtype, dtypes.written_values)
_MASKED = (devices.left_behind, dtypes.boolean_mask, dtypes.written_values)
_LAYER = (devices.left_behind, dtypes.layer_input)
_ATTENTION_MASKS = (dtypes.integer_attention_mask, dtypes.attention_mask)
_LOSS = (losses.class_weights, targets.uneven)
_CLASS_LOSS = (devices.left_behind, losses.class_target, indices.out_of_range, *_LOSS)
_CLASS_LIST_LOSS = (losses.class_target,)
_FLOAT_LOSS = (devices.left_behind, losses.float_target, losses.unit_range, *_LOSS)
_WRITE = (
    overwritten.failed_in_place,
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


# Functions and not lambdas, which would stay in dynamo's sight.
def _differs_for_a_cut(args: Args) -> object:
    is_suspect = cuts.live or marks.cut_at_steps or (args[4] and history.clock.has_cut)
    return is_suspect and state.after_a_detach(args[0], args[4])


def _sums_otherwise(args: Args) -> object:
    return meetings.taken and meetings.reordered(args[0])


# torch would go on in silence where a repair has left a gradient's way other than the fix's.
_BEFORE_BACKWARD = unless(
    before_backward,
    (_differs_for_a_cut, state.differs),
    (_sums_otherwise, view_copy.gradients_meet),
    (meets_a_later_history, overwritten.recomputed),
)
_AT_LAUNCH: Any = {"check": indices.before_launch(indices.out_of_range)}
_IN_BRACKETS: Any = {"check": indices.before_launch(indices.in_brackets)}
_READS: Any = {"outruns": bounds.any_outruns}  # it would crash, or read foreign memory
_WEIGHTS: Any = {"traits": T.REFUSES_RELEASED, **_READS}

# In-place operations with rules of their own, beside those of every write.
_SPECIAL_WRITES = {
    name: description
    for names, *description in [
        ("__setitem__", _ASSIGN, "input indices values", T.ASSIGNS),
        ("index_put_", _ASSIGN, "input indices values accumulate", T.NONE),
        (
            "scatter_ scatter_add_ scatter_reduce_",
            _SCATTER,
            "input dim index src",
            T.PICKS_ELEMENTS | T.ACCUMULATES,
        ),
        ("index_add_ index_copy_ index_reduce_", _SCATTER, "input dim index source", T.ACCUMULATES),
        ("index_fill_", _SCATTER, "input dim index value", T.PICKS_SLICES | T.WRAPS),
        ("masked_fill_", _MASKED, "input mask value", T.NONE),
        ("masked_scatter_", _MASKED, "input mask source", T.NONE),
        ("as_strided_", _STRIDED, "input size stride storage_offset", T.NO_RETRY),
        ("resize_ resize_as_", (storage.failed_resize,), "input size", T.NO_RETRY),
        ("__imul__ mul_ multiply_", (), "input other", T.SCALES),
        ("set_", (), "input source", T.NO_RETRY),
    ]
    for name in names.split()
}
_INDEX_CHECKS = {_SCATTER: indices.out_of_range, _ASSIGN: indices.in_brackets}
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_NOT_WRITES = ("detach_", "requires_grad_", "share_memory_", "rename_")


def _writes() -> Iterator[Row]:
    """Everything with a trailing underscore, so that a new torch needs no new rows.

    Layers and functionals with inplace=True end in one of these.
    """
    operators = [f"__i{name}__" for name in _OPERATORS.split()] + ["__setitem__"]
    for prefix in ("torch:Tensor.", "torch:", lookup.NATIVE_FUNCTIONALS + ":"):
        owner = pkgutil.resolve_name(prefix.rstrip("."))
        names = [n for n in dir(owner) if n[-1] == "_" and n[0] != "_" and "sparse" not in n]
        for name in names + operators if owner is torch.Tensor else names:
            if name not in _NOT_WRITES:
                own: Any = _SPECIAL_WRITES.get(name, ((), "input other value", T.NONE))
                check = writes.watcher(name, overwritten.seen_after_repair)
                if own[0] in _INDEX_CHECKS:
                    check = indices.before_launch(_INDEX_CHECKS[own[0]], check)
                yield from _one(
                    prefix + name, _WRITE + own[0], own[1], own[2] | T.WRITES, check=check
                )


def _on_a_mac(weight_at: int) -> Any:
    return partial(dtypes.check_before_abort, weight_at) if torch.backends.mps.is_built() else None


def _transformers(names: str, sequences: int) -> list[Row]:
    rules = (dtypes.layer_input, dtypes.integer_attention_mask, attention.wrong_shape)
    return _layers(
        names,
        rules,
        traits=T.NO_RETRY,
        check=partial(dtypes.check_transformer_input, sequences, devices.sequence_left_behind),
    )


ROWS = [
    # Shapes and memory. The method `detach` reads nothing and cannot fail, so it has no row.
    *_methods("view", _VIEW, "input *shape", T.ALIASES),
    *_methods("view_as", _VIEW, "input other", T.ALIASES),
    *_torch("reshape", (shapes.element_count,), "input shape", **_READS),
    *_methods("reshape", (shapes.element_count,), "input *shape", T.MAY_NOT_COPY, **_READS),
    *_methods("reshape_as", (shapes.element_count,), "input other", T.MAY_NOT_COPY, **_READS),
    *_torch("detach", (), "input", T.ALIASES, **_READS),
    *_torch("stack", (stack_items.wrong_types, stack_items.unequal_items), "tensors dim", **_READS),
    *_torch("view_as_complex", (view_copy.forbidden_view,), "input", T.ALIASES),
    *_both("as_strided", _STRIDED, "input size stride storage_offset", T.ALIASES),
    *_torch("as_tensor", (layout.reversed_array,), "data", T.CONVERTS),
    *_torch("from_numpy", (layout.reversed_array,), "data", T.ALIASES | T.CONVERTS),
    *_torch(
        "asarray", (layout.reversed_array,), "obj", T.CONVERTS, check=view_copy.check_converted
    ),
    *_one(
        "torch:UntypedStorage.resize_", (), "storage size", T.NO_RETRY, check=bounds.watch_resize
    ),
    # Indices, masks and means.
    *_both("gather", _INDEXED, "input dim index", T.PICKS_ELEMENTS, **_READS, **_AT_LAUNCH),
    *_both("index_select", _INDEXED, "input dim index", T.PICKS_SLICES, **_READS, **_AT_LAUNCH),
    *_both(
        "scatter scatter_add scatter_reduce",
        _SCATTER,
        "input dim index src",
        T.PICKS_ELEMENTS | T.ACCUMULATES,
        **_AT_LAUNCH,
    ),
    *_both(
        "index_add index_copy index_reduce",
        _SCATTER,
        "input dim index source",
        T.ACCUMULATES,
        **_AT_LAUNCH,
    ),
    *_both("index_fill", _SCATTER, "input dim index value", T.PICKS_SLICES | T.WRAPS, **_AT_LAUNCH),
    *_both("index_put", _ASSIGN, "input indices values accumulate", **_IN_BRACKETS),
    *_both("masked_fill masked_select", _MASKED, "input mask value"),
    *_both("masked_scatter", _MASKED, "input mask source"),
    *_both("mean", (dtypes.mean_of_integers,), "input dim"),
    *_functional("one_hot", _INDEXED[1:], "input num_classes", **_AT_LAUNCH),
    # Layers. Linear, Embedding, the norms and the losses are guarded through their functionals.
    *_layers(
        "RNN LSTM GRU RNNCell LSTMCell GRUCell",
        (devices.left_behind, dtypes.layer_input, recurrent.wrong_shape, state.stale),
        check=state.check,
        outruns=bounds.layer_outruns,
        swap=True,
    ),
    *_one("torch.nn.utils.rnn:pack_padded_sequence", (devices.lengths_on_device,), swap=True),
    *_functional(
        "linear",
        _LAYER,
        "input weight bias",
        T.PROJECTS | T.REFUSES_RELEASED,
        **_READS,
        check=_on_a_mac(weight_at=1),
    ),
    *_functional("bilinear", _LAYER, "input1 input2 weight bias", **_WEIGHTS),
    *_functional(
        "embedding embedding_bag",
        (*_INDEXED, dtypes.sample_weights),
        traits=T.PICKS_ROWS | T.REFUSES_RELEASED,
        **_READS,
        **_AT_LAUNCH,
    ),
    *_functional(
        "batch_norm", _LAYER, **_WEIGHTS, check=_on_a_mac(weight_at=1) if MPS_NORM_ABORTS else None
    ),
    *_functional("instance_norm layer_norm group_norm rms_norm", _LAYER, **_WEIGHTS),
    *_layers(lookup.NORM_BASES, (channels.norm_channels,), traits=T.NO_RETRY),
    *_layers(
        "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        _LAYER,
        traits=T.REFUSES_RELEASED,
        check=dtypes.check_parametrized_input,
        outruns=bounds.layer_outruns,
    ),
    *_layers(
        "MultiheadAttention",
        (*_LAYER, *_ATTENTION_MASKS, attention.wrong_shape),
        check=dtypes.check_parametrized_input,
    ),
    *_transformers("TransformerEncoder TransformerEncoderLayer", sequences=1),
    *_transformers("Transformer TransformerDecoder TransformerDecoderLayer", sequences=2),
    *_functional(
        "scaled_dot_product_attention",
        (dtypes.attention_inputs, *_ATTENTION_MASKS),
        "query key value attn_mask",
    ),
    # Losses.
    *_functional("cross_entropy", _CLASS_LOSS, "", T.CLASS_TARGET | T.SOFT_TARGET, **_AT_LAUNCH),
    *_functional("nll_loss multi_margin_loss", _CLASS_LOSS, "", T.CLASS_TARGET, **_AT_LAUNCH),
    *_functional("multilabel_margin_loss", _CLASS_LIST_LOSS, "", T.LISTS_CLASSES),
    *_functional("ctc_loss", (losses.sequence_lengths,)),
    *_functional(
        "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss",
        _FLOAT_LOSS,
        check=losses.check_target,
    ),
    *_functional(
        "binary_cross_entropy",
        _FLOAT_LOSS,
        "",
        T.UNIT_TARGET,
        check=indices.before_launch(losses.unit_range),
    ),
    *_functional("binary_cross_entropy_with_logits", _FLOAT_LOSS, "", T.UNIT_TARGET),
    *_functional(
        "kl_div poisson_nll_loss multilabel_soft_margin_loss hinge_embedding_loss", _FLOAT_LOSS
    ),
    # Autograd. Tensor.backward, autograd.backward and autograd.grad all pass through the first two.
    *_one(lookup.MAKE_GRADS, (backward.not_a_scalar,), "outputs gradients", T.NO_RETRY),
    *_one(
        lookup.RUN_BACKWARD,
        _BACKWARD,
        "outputs gradients retain_graph create_graph inputs",
        T.NO_RETRY | T.NESTS,  # a backward inside a checkpoint has a graph of its own
        check=_BEFORE_BACKWARD,
    ),
    *_one(lookup.AFTER_STEP, (), "self", T.NO_RETRY, check=history.note_step),
    *_rows("torch:{}", lookup.FUSED_STEPS, (), "weights", T.NO_RETRY, check=fused.check),
    *_methods("register_hook retain_grad", (), "input", T.NO_RETRY, check=writes.watch_hook),
    *_methods("requires_grad_", (), "input", T.NO_RETRY, check=marks.note_wanted),
    *_methods("numpy", (attached.to_numpy,), "input", T.ALIASES),
    *_methods("__deepcopy__", (attached.deep_copy,), "input", T.NO_RETRY),
    *_one("torch.nn:Module.load_state_dict", (layout.expanded_target,), traits=T.NO_RETRY),
    *_writes(),
]

# Operations without a guard, which are known only from a traceback.
ANY = Row("torch:", (), ("input", "other", "third", "fourth"), general=_GENERAL)
_UNGUARDED = [
    ANY._replace(path=f"torch:{name}", parameters=tuple(parameters.split()), traits=traits)
    for names, parameters, traits in [
        (
            "matmul mm bmm mv dot Tensor.matmul Tensor.mm Tensor.bmm Tensor.mv Tensor.dot"
            " Tensor.__matmul__",
            "input other",
            T.MULTIPLIES,
        ),
        ("mul multiply Tensor.mul Tensor.multiply Tensor.__mul__", "input other", T.SCALES),
        (
            "div divide true_divide floor_divide Tensor.div Tensor.divide Tensor.true_divide"
            " Tensor.floor_divide Tensor.__truediv__ Tensor.__floordiv__",
            "input other",
            T.DIVIDES,
        ),
        ("cat concat concatenate hstack vstack", "tensors dim", T.NONE),
        ("conv1d conv2d conv3d", "input weight bias stride padding dilation groups", T.NONE),
        ("conv_transpose1d conv_transpose2d conv_transpose3d", "input weight bias", T.NONE),
        ("einsum", "*operands", T.NONE),
        (
            "tensor Tensor FloatTensor DoubleTensor LongTensor IntTensor ByteTensor",
            "input",
            T.CONVERTS,
        ),
        ("TensorDataset.__init__", "self *tensors", T.NONE),
        ("Tensor.__getitem__", "input indices", T.READS_ITEMS),
        ("Tensor.__getattr__", "input name", T.LOOKS_UP),
        ("pad_sequence", "sequences", T.NONE),
        ("Tensor.unpack", "input count", T.NONE),
    ]
    for name in names.split()
]
_BY_NAME = {re.sub(r"modules\.\w+\.", "", row.name): row for row in ROWS + _UNGUARDED}


def row_named(name: str) -> Row:
    return _BY_NAME.get(name, ANY)
