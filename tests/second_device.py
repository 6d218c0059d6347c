"""A second device, "xdev", with real data on CPU-only torch.

It rests on an experimental API and must be imported before the process's first backward(), so it
runs in a subprocess. It raises torch's own RNN device errors; the other device errors below are
imitations. It knows nothing of cuDNN or of device-side asserts, and its tensors are a subclass.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("xdev")
aten, DEV = torch.ops.aten, torch.device("xdev", 0)


class XTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=DEV,
        )
        self.host = host
        return self

    def __repr__(self):
        return f"XTensor({self.host})"

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        kwargs = dict(kwargs or {})
        if func is aten._pack_padded_sequence.default:
            return _pack(*args)
        if func not in (
            aten.copy_.default,
            aten._to_copy.default,
            aten.index.Tensor,
            aten.index_put_.default,
        ) and any(
            isinstance(t, torch.Tensor) and not isinstance(t, cls) and t.dim()
            for t in tree_leaves((args, kwargs))
        ):
            raise RuntimeError(
                "Expected all tensors to be on the same device, "
                "but found at least two devices, xdev:0 and cpu!"
            )
        stays = torch.device(kwargs.get("device") or DEV).type == "xdev"
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        a, k = tree_map_only(cls, lambda t: t.host, (args, kwargs))
        out = func(*a, **k)
        if func is aten.copy_.default:
            return args[0]
        if not stays:
            return out
        return return_and_correct_aliasing(
            func, args, kwargs, tree_map_only(torch.Tensor, cls, out)
        )


def _pack(data, lengths, batch_first):
    if isinstance(lengths, XTensor):
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor, but got 1D xdev:0")
    packed, batch_sizes = aten._pack_padded_sequence(data.host, lengths, batch_first)
    return XTensor(packed), batch_sizes


@torch.library.impl("aten::empty.memory_format", "privateuseone")
def _empty(size, *, dtype=None, memory_format=None, **_):
    return XTensor(torch.empty(size, dtype=dtype, memory_format=memory_format))


@torch.library.impl("aten::empty_strided", "privateuseone")
def _empty_strided(size, stride, *, dtype=None, **_):
    return XTensor(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def _copy_from(src, dst, non_blocking=False):  # torch.tensor(..., device="xdev")
    getattr(dst, "host", dst).copy_(getattr(src, "host", src))
    return dst


# LSTM and GRU call fused cells on PrivateUse1; those have no CPU kernel. Decompose above autograd.
@torch.library.impl("aten::_thnn_fused_lstm_cell", "AutogradPrivateUse1")
def _lstm_cell(ig, hg, cx, ib=None, hb=None):
    gates = ig + hg if ib is None else ig + hg + ib + hb
    i, f, g, o = gates.chunk(4, 1)
    cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
    return o.sigmoid() * cy.tanh(), cy, gates


@torch.library.impl("aten::_thnn_fused_gru_cell", "AutogradPrivateUse1")
def _gru_cell(ig, hg, hx, ib=None, hb=None):
    if ib is not None:
        ig, hg = ig + ib, hg + hb
    (ir, iz, i_n), (hr, hz, hn) = ig.chunk(3, 1), hg.chunk(3, 1)
    n = (i_n + (ir + hr).sigmoid() * hn).tanh()
    return n + (iz + hz).sigmoid() * (hx - n), ig
