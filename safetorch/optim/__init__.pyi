# Written by tests/generate_stubs.py. Other releases of torch lack some of these names.
# mypy: ignore-errors
# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from . import lr_scheduler as lr_scheduler
from torch.optim import (
    ASGD as ASGD, Adadelta as Adadelta, Adafactor as Adafactor, Adagrad as Adagrad, Adam as Adam,
    AdamW as AdamW, Adamax as Adamax, LBFGS as LBFGS, Muon as Muon, NAdam as NAdam,
    Optimizer as Optimizer, RAdam as RAdam, RMSprop as RMSprop, Rprop as Rprop, SGD as SGD,
    SparseAdam as SparseAdam, swa_utils as swa_utils,
    swap_in_optimizer_params_and_state as swap_in_optimizer_params_and_state
)
