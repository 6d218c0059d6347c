"""Every row of the table meets a healthy call and at least one fault."""

import copy
import pkgutil
from operator import attrgetter

import numpy as np
import pytest
import torch
from support import found, seeded, text_of
from torch import nn

import safetorch
from safetorch._core.row import Trait
from safetorch._table import ROWS

# A scenario takes the row's callable and `ok`, and makes its mistake when `ok` is false.
# Each is (scenario, rule, what happens); "silent" is explained, where plain torch runs on.
SCENARIOS = {}


def scenario(names, rule, action, program):
    for name in names.split():
        SCENARIOS.setdefault(name, []).append((program, rule, action))


def repaired(names, rule, program):
    scenario(names, rule, "repaired", program)


def explained(names, rule, program):
    scenario(names, rule, "explained", program)


def data(ok, *shape):
    values = torch.rand(*shape, dtype=torch.float64)
    return values.float() if ok else values


def whole(ok, values, dtype=torch.float32):
    return torch.tensor(values, dtype=torch.int64 if ok else dtype)


def strided(ok, *shape):
    tensor = torch.rand(*reversed(shape)).permute(*reversed(range(len(shape))))
    return tensor.contiguous() if ok else tensor


def released(ok):
    tensor = torch.rand(2, 3)
    tensor.untyped_storage().resize_(24 if ok else 0)
    return tensor


def backwards(ok):
    array = np.arange(3.0)[::-1]
    return array.copy() if ok else array


def grid():
    return torch.rand(2, 3)


def mask(ok):
    return torch.tensor([1, 0, 1], dtype=torch.bool if ok else torch.int64)


repaired("view", "view-copy", lambda f, ok: f(strided(ok, 2, 3), -1) + 1)
repaired("view_as", "view-copy", lambda f, ok: f(strided(ok, 2, 3), other=torch.ones(6)) + 1)
repaired("view_as_complex", "view-copy", lambda f, ok: f(input=strided(ok, 3, 2)) + 1)
explained("view reshape", "shape", lambda f, ok: f(grid(), (6 if ok else 5,)))
explained("view_as reshape_as", "shape", lambda f, ok: f(grid(), torch.ones(6 if ok else 5)))
scenario("detach", "storage", "raised", lambda f, ok: f(input=released(ok)))
scenario(
    "reshape", "storage", "raised", lambda f, ok: f(grid() if ok else released_transposed(), (6,))
)
repaired("stack", "stack-items", lambda f, ok: f(tensors=(list if ok else iter)([grid()]), axis=1))
explained("stack", "shape", lambda f, ok: f([grid()] * ok))
explained("as_strided as_strided_", "storage", lambda f, ok: f(grid(), (6 if ok else 7,), (1,)))
repaired("as_tensor", "negative-stride", lambda f, ok: f(data=backwards(ok)))
repaired("asarray", "negative-stride", lambda f, ok: f(backwards(ok)))
explained("from_numpy", "negative-stride", lambda f, ok: f(backwards(ok)))
scenario("UntypedStorage.resize_", "storage", "raised", lambda f, ok: torch.stack([released(ok)]))

repaired("gather", "index-dtype", lambda f, ok: f(grid(), axis=1, index=whole(ok, [[2], [0]])))
explained("gather", "index-range", lambda f, ok: f(grid(), 1, torch.tensor([[3 - ok]])))
explained("gather", "shape", lambda f, ok: f(grid(), 1, torch.tensor([[1]] if ok else [1])))
repaired("index_select", "index-dtype", lambda f, ok: f(grid(), 1, whole(ok, [2], torch.int16)))
explained("index_select", "index-range", lambda f, ok: f(grid(), 1, torch.tensor([3 - ok])))
for names, extra in {
    "scatter scatter_ scatter_add scatter_add_": (),
    "scatter_reduce scatter_reduce_": ("sum",),
}.items():
    repaired(
        names, "index-dtype", lambda f, ok, e=extra: f(grid(), 1, whole(ok, [[1]]), grid(), *e)
    )
    repaired(
        names,
        "value-dtype",
        lambda f, ok, e=extra: f(grid(), 1, whole(True, [[1]]), data(ok, 2, 3), *e),
    )
    explained(
        names,
        "index-range",
        lambda f, ok, e=extra: f(grid(), 1, whole(True, [[3 - ok]]), grid(), *e),
    )
for names, extra in {
    "index_add index_add_ index_copy index_copy_": (),
    "index_reduce index_reduce_": ("prod",),
}.items():
    repaired(
        names, "index-dtype", lambda f, ok, e=extra: f(grid(), 0, whole(ok, [1, 0]), grid(), *e)
    )
    repaired(
        names,
        "value-dtype",
        lambda f, ok, e=extra: f(grid(), 0, whole(True, [1, 0]), data(ok, 2, 3), *e),
    )
repaired("index_fill index_fill_", "index-dtype", lambda f, ok: f(grid(), 1, whole(ok, [-1]), 2))
repaired(
    "index_put index_put_", "value-dtype", lambda f, ok: f(grid(), (whole(True, [1]),), data(ok, 3))
)
repaired(
    "__setitem__", "index-dtype", lambda f, ok: [x := grid(), f(x, (slice(1), whole(ok, [1])), 2)]
)
explained("__setitem__", "index-range", lambda f, ok: f(grid(), torch.tensor([2 - ok]), 2))
repaired("masked_fill masked_fill_", "mask-dtype", lambda f, ok: f(grid(), mask(ok), 2))
repaired("masked_select", "mask-dtype", lambda f, ok: f(grid(), mask=mask(ok)))
repaired(
    "masked_scatter masked_scatter_",
    "value-dtype",
    lambda f, ok: f(grid(), mask(True), data(ok, 4)),
)
repaired("mean", "mean-dtype", lambda f, ok: f(mask(True).float() if ok else mask(True)))
repaired("one_hot", "index-dtype", lambda f, ok: f(whole(ok, [2, 0])))
explained("one_hot", "index-range", lambda f, ok: f(torch.tensor([ok - 1])))

RECURRENT = "RNN LSTM GRU RNNCell LSTMCell GRUCell"
repaired(RECURRENT, "input-dtype", lambda f, ok: f(3, 4)(input=data(ok, 2, 3)))
explained(RECURRENT, "shape", lambda f, ok: f(3, 4)(torch.rand(2, 4 - ok)))
repaired("linear", "input-dtype", lambda f, ok: f(data(ok, 2, 3), weight=grid()))
explained("linear", "shape", lambda f, ok: f(torch.rand(2, 4 - ok), grid()))
repaired("bilinear", "input-dtype", lambda f, ok: nn.Bilinear(3, 3, 2)(grid(), data(ok, 2, 3)))
repaired("embedding embedding_bag", "index-dtype", lambda f, ok: f(whole(ok, [[1, 0, 1]]), grid()))
explained(
    "embedding embedding_bag", "index-range", lambda f, ok: f(torch.tensor([[2 - ok]]), grid())
)
NORMS = {
    "batch_norm modules.batchnorm._BatchNorm": lambda: nn.BatchNorm1d(3),
    "instance_norm modules.instancenorm._InstanceNorm": lambda: nn.InstanceNorm1d(
        3, affine=True, track_running_stats=True
    ),
    "layer_norm": lambda: nn.LayerNorm((3, 4)),
    "group_norm": lambda: nn.GroupNorm(1, 3),
}
for names, make in NORMS.items():
    repaired(
        names,
        "input-dtype",
        lambda f, ok, make=make: [(m := make())(data(ok, 2, 3, 4)), m.state_dict()],
    )
    explained(names, "shape", lambda f, ok, make=make: make()(torch.rand(2, 4 - ok, 4)))
explained("rms_norm", "shape", lambda f, ok: f(torch.rand(2, 4 - ok), (3,)))
for rank in (1, 2, 3):
    names, size = f"Conv{rank}d ConvTranspose{rank}d", (3,) * rank
    repaired(names, "input-dtype", lambda f, ok, s=size: f(2, 2, 2)(data(ok, 1, 2, *s)))
    explained(names, "shape", lambda f, ok, s=size: f(2, 2, 2)(torch.rand(1, 3 - ok, *s)))
repaired("MultiheadAttention", "input-dtype", lambda f, ok: f(4, 2, 0.5)(*[data(ok, 3, 2, 4)] * 3))
explained("MultiheadAttention", "shape", lambda f, ok: f(4, 2)(*[torch.rand(3, 2, 5 - ok)] * 3))
TRANSFORMERS = {
    "TransformerEncoderLayer": (lambda f: f(4, 2, 8), 1),
    "TransformerDecoderLayer": (lambda f: f(4, 2, 8), 2),
    "TransformerEncoder": (
        lambda f: f(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
        1,
    ),
    "TransformerDecoder": (lambda f: f(nn.TransformerDecoderLayer(4, 2, 8), 2), 2),
    "Transformer": (lambda f: f(4, 2, 1, 2, 8, batch_first=True), 2),
}
for name, (make, count) in TRANSFORMERS.items():
    repaired(
        name,
        "input-dtype",
        lambda f, ok, make=make, n=count: make(f)(
            *[torch.rand(2, 2, 4)] * (n - 1), data(ok, 2, 2, 4)
        ),
    )
    explained(
        name, "shape", lambda f, ok, make=make, n=count: make(f)(*[torch.rand(2, 2, 5 - ok)] * n)
    )
ATTENTION = "scaled_dot_product_attention"
repaired(ATTENTION, "mask-dtype", lambda f, ok: f(*[torch.rand(1, 2, 4)] * 3, data(ok, 2, 2), 0.5))
explained(
    ATTENTION, "mask-meaning", lambda f, ok: f(*[torch.rand(1, 3, 4)] * 3, mask(ok).expand(3, 3))
)
explained(ATTENTION, "input-dtype", lambda f, ok: f(data(ok, 1, 2, 4), *[torch.rand(1, 2, 4)] * 2))

CLASS_LOSSES = "cross_entropy nll_loss multi_margin_loss"
repaired(CLASS_LOSSES, "target-dtype", lambda f, ok: f(grid(), whole(ok, [2, 0])))
repaired(
    CLASS_LOSSES, "target-dtype", lambda f, ok: f(grid(), whole(True, [2, 0]), weight=data(ok, 3))
)
explained(CLASS_LOSSES, "index-range", lambda f, ok: f(grid(), torch.tensor([3 - ok, 0])))
repaired("cross_entropy", "target-dtype", lambda f, ok: f(grid(), whole(not ok, [[0, 1, 0]] * 2)))
repaired(
    "multilabel_margin_loss", "target-dtype", lambda f, ok: f(grid(), whole(ok, [[2, -1, 0]] * 2))
)
repaired(
    "ctc_loss",
    "target-dtype",
    lambda f, ok: f(torch.rand(3, 1, 2), whole(True, [[1]]), whole(ok, [3]), whole(True, [1])),
)
repaired(
    "binary_cross_entropy binary_cross_entropy_with_logits kl_div",
    "target-dtype",
    lambda f, ok: f(grid(), whole(not ok, [[0, 1, 1]] * 2), reduction="sum"),
)
explained("binary_cross_entropy", "target-range", lambda f, ok: f(grid(), grid() + (not ok)))
repaired("huber_loss", "target-dtype", lambda f, ok: gradient(lambda x: f(x, data(ok, 2, 3))))
explained(
    "mse_loss l1_loss smooth_l1_loss soft_margin_loss poisson_nll_loss"
    " hinge_embedding_loss multilabel_soft_margin_loss",
    "shape",
    lambda f, ok: f(grid(), torch.ones(2, 4 - ok)),
)

explained(
    "_make_grads", "non-scalar-backward", lambda f, ok: gradient(torch.sum if ok else torch.sin)
)
explained(
    "_engine_run_backward", "no-graph", lambda f, ok: torch.ones((), requires_grad=ok).backward()
)
explained("Optimizer._optimizer_step_code", "stepped-parameter", lambda f, ok: stepped(ok))


def fused_step(kind, ok):
    weight = nn.Parameter(torch.ones(2))
    weight.grad, loss = torch.ones(2), weight.square().sum()
    steps = [loss.backward, kind([weight], fused=True).step]
    return [step() for step in steps[:: 1 if ok else -1]], weight


for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
    scenario(
        f"_fused_{kind.__name__.lower()}_",
        "stepped-parameter",
        "silent",
        lambda f, ok, kind=kind: fused_step(kind, ok),
    )
explained("numpy", "attached-tensor", lambda f, ok: f(torch.ones(1, requires_grad=not ok)))
explained(
    "__deepcopy__",
    "attached-tensor",
    lambda f, ok: copy.deepcopy(torch.ones(1, requires_grad=not ok) * 2),
)
explained("Module.load_state_dict", "expanded-write", lambda f, ok: loaded(ok))
# These cannot be repaired or explained. What their check is for is in test_restore.py.
scenario("requires_grad_", None, None, lambda f, ok: f(torch.ones(1)))
scenario("retain_grad", None, None, lambda f, ok: f(torch.ones(1, requires_grad=True) * 2))
scenario(
    "register_hook", None, None, lambda f, ok: f(torch.ones(1, requires_grad=True), abs).remove()
)
# Its fault needs a second device, and is in test_devices.py.
scenario("pack_padded_sequence", None, None, lambda f, ok: f(torch.rand(3, 2, 1), [3, 2]))


def released_transposed():
    tensor = torch.rand(2, 3).t()
    tensor.untyped_storage().resize_(0)
    return tensor


def gradient(loss):
    x = grid().requires_grad_()
    loss(x).backward()
    return x.grad


def stepped(ok):
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    weight.grad = None if ok else torch.ones(2)
    torch.optim.SGD([weight], lr=1).step()
    loss.backward()


def loaded(ok):
    layer = nn.Linear(2, 2)
    layer.bias = nn.Parameter(torch.ones(2) if ok else torch.ones(1).expand(2))
    layer.load_state_dict(nn.Linear(2, 2).state_dict())


def resolve(row, torch_module):
    module, _, name = row.path.removesuffix(".forward").partition(":")
    return attrgetter(f"{module}.{name}".removeprefix("torch."))(torch_module)


def plain_failure(program):
    try:
        seeded(program)
    except Exception as error:
        return type(error), str(error)


def cases():
    for row in ROWS:
        for at, entry in enumerate(SCENARIOS.get(row.name.removeprefix("Tensor."), [])):
            for way in ("patch", "swap")[: 1 + row.swap]:
                yield pytest.param(row, way, *entry, id=f"{row.path}-{at}-{way}")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row, way, program, rule, action", list(cases()))
def test_row(row, way, program, rule, action):
    def run(module, ok):
        return lambda: program(resolve(row, module), ok)

    expected = seeded(run(torch, True))
    is_ours, action = action in ("raised", "silent"), "explained" if action == "silent" else action
    failure = None if is_ours else plain_failure(run(torch, False))
    module = safetorch if way == "swap" else torch
    if way == "patch" or row.name.endswith(("_norm", "bilinear")):  # these call it through a layer
        safetorch.patch()
    assert seeded(run(module, True)) == expected
    assert not found()
    if not is_ours and failure is None:
        assert rule is None or not torch.__version__.startswith("2.13")
        return
    if action == "repaired":
        assert seeded(run(module, False)) == expected
    else:
        with pytest.raises(Exception) as caught:
            seeded(run(module, False))
        assert f"safetorch [{rule}]" in text_of(caught.value)
        assert failure is None or failure == (caught.type, str(caught.value))
    assert found() == {(rule, action)}


# What may follow the target in an in-place call. The first that plain torch accepts is used.
def tails():
    x, whole_numbers = torch.rand(3, 3) + 1, torch.ones(3, 3, dtype=torch.int64)
    return [
        (),
        (x,),
        (1,),
        (whole_numbers,),
        (0.5,),
        (x, x),
        (0, 1),
        (0.5, True),
        (2, 0, 1),
        (x[0], x[0]),
        (x[None], x[None]),
        ((3,), (1,)),
        ((3, 3),),
        (whole_numbers[0, :1], x[0, :1]),
        ((whole_numbers[0],), x),
        (x[:, :1].expand(3, 3), x[0]),
        (whole_numbers[0], 1.0, 2.0),
        (abs,),
        (x, max),
        (x, x, max),
    ]


def write_with(row, target, tail):
    return pkgutil.resolve_name(row.path)(target, *tail)


def healthy_write(row):
    targets = (
        lambda: torch.rand(3, 3) + 1,
        lambda: torch.randint(1, 9, (3, 3)),
        lambda: torch.rand(3),
        lambda: torch.rand(1, 3, 3),
        lambda: torch.rand(3, 3).double(),
    )
    for make in targets:
        for at in range(len(tails())):

            def program(prepare=lambda target: target, make=make, at=at):
                return write_with(row, prepare(make()), tails()[at])

            if plain_failure(program) is None and program() is not NotImplemented:
                return program
    raise AssertionError(f"no arguments are known for {row.path}")


def as_inference(target):
    with torch.inference_mode():
        return target.clone()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_other_in_place_row():
    """Each is tried on a leaf and on an inference tensor, and torch refuses at least one."""
    rows = [
        r
        for r in ROWS
        if Trait.WRITES in r.traits
        and r.name.removeprefix("Tensor.") not in SCENARIOS
        or r.name.endswith(("resize_", "resize_as_"))
        and Trait.WRITES in r.traits
    ]
    faults = {"illegal-write": torch.Tensor.requires_grad_, "inference-tensor": as_inference}
    trials = []
    for row in rows:
        program = healthy_write(row)
        failures = {rule: plain_failure(lambda p=program, f=f: p(f)) for rule, f in faults.items()}
        failures = {
            r: f for r, f in failures.items() if f and ("leaf" in f[1] or "nference" in f[1])
        }
        trials.append((row, program, seeded(program), failures))
    # These write without autograd's knowledge, or change nothing, so there is no fault to make.
    faultless = {row.name.removeprefix("Tensor.") for row, *_, failures in trials if not failures}
    assert faultless <= {"apply_", "map_", "map2_", "conj_physical_", "resize_as_"}
    safetorch.patch()
    for row, program, expected, failures in trials:
        assert seeded(program) == expected, row.path
        for rule, failure in failures.items():
            with pytest.raises(failure[0]) as caught:
                program(faults[rule])
            assert str(caught.value) == failure[1]
            assert f"safetorch [{rule}]" in text_of(caught.value), row.path


def test_no_row_is_left_untried():
    untried = [
        r.path
        for r in ROWS
        if Trait.WRITES not in r.traits and r.name.removeprefix("Tensor.") not in SCENARIOS
    ]
    assert not untried
