import gc
import importlib

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import freeze_heap

import safetorch

importlib.import_module("torch._dynamo")  # every optimizer does, so do it before the freeze
collect_ignore = ["cases"]
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    safetorch.set_mode("repair")
    safetorch.report(clear=True)
    yield
    safetorch.unpatch()


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    gc.collect()
    freeze_heap()


@pytest.fixture
def patched():
    safetorch.patch()


def pytest_configure(config):
    # Tests that care about the warning ask for it.
    config.addinivalue_line("filterwarnings", "ignore::safetorch.RepairWarning")
