import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import safetorch
from safetorch._core.failures import LOUD

os.environ[LOUD] = "1"  # a bug of ours fails the test, in child processes too
importlib.import_module("torch._dynamo")  # or the first optimizer would, inside some test
collect_ignore = ["cases"]
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # compile turns it off
    safetorch.set_mode("repair")
    safetorch.report(clear=True)
    yield
    safetorch.unpatch()


@pytest.fixture
def patched():
    safetorch.patch()


def pytest_configure(config):
    # Tests that care about the warning ask for it.
    config.addinivalue_line("filterwarnings", "ignore::safetorch.RepairWarning")
