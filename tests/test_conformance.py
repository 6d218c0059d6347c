"""torch's own samples for the guarded operations. conformance.py runs all of them."""

import pytest

from safetorch._table import ROWS

pytest.importorskip("expecttest")
import conformance

NAMES = {row.name.rpartition(".")[2].rstrip("_") for row in ROWS}
LAYERS = (
    "Linear",
    "Bilinear",
    "Embedding",
    "Norm",
    "Loss",
    "Conv",
    "RNN",
    "LSTM",
    "GRU",
    "Transf",
    "Multihead",
)
GUARDED = [op for op in conformance.op_db if op.name.rpartition(".")[2] in NAMES]
GUARDED += [m for m in conformance.module_db if any(word in m.name for word in LAYERS)]


@pytest.mark.parametrize("info", GUARDED, ids=lambda info: info.name)
def test_samples(info):
    counts, problems = conformance.check(info)
    assert not problems
    if not counts["samples"]:
        pytest.skip("torch has no float32 or int64 sample of it on the CPU")
