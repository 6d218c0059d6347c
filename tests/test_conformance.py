"""torch's own samples for the guarded operations. conformance.py runs all of them."""

import re

import pytest
from support import ROOT, python


def test_samples_of_the_guarded_operations():
    pytest.importorskip("expecttest")
    # In a process of its own, because importing torch's samples locks its global flags.
    done = python(ROOT / "tests" / "conformance.py", "--guarded")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) samples", done.stdout)[1]) > 5000
