# Written by tests/generate_stubs.py. Other releases of torch lack some of these names.
# mypy: ignore-errors
# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from . import data as data
from torch.utils import (
    ThroughputBenchmark as ThroughputBenchmark, backcompat as backcompat,
    backend_registration as backend_registration, checkpoint as checkpoint,
    cmake_prefix_path as cmake_prefix_path, collect_env as collect_env,
    cpp_backtrace as cpp_backtrace, deterministic as deterministic, dlpack as dlpack,
    generate_methods_for_privateuse1_backend as generate_methods_for_privateuse1_backend,
    get_cpp_backtrace as get_cpp_backtrace, hooks as hooks,
    rename_privateuse1_backend as rename_privateuse1_backend, set_module as set_module,
    swap_tensors as swap_tensors, throughput_benchmark as throughput_benchmark, torch as torch,
    weak as weak
)
