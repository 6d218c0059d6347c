"""Something else where a tensor belongs."""

import re
from itertools import islice, pairwise
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

from safetorch._compat.layers import children
from safetorch._core.finding import Finding
from safetorch._core.operand import Operand, Unknown
from safetorch._core.operation import Operation
from safetorch._core.row import Trait, rule
from safetorch._core.templates import told
from safetorch._core.tensors import is_array, items_of, tensors_in
from safetorch._rules.checkpoints import into_a_model, is_saved_model
from safetorch._rules.datasets import from_a_loader
from safetorch._rules.modules import built_in_passing
from safetorch._source.values import Method, is_a, torch_name

_PAIRED = r"(?i)lstm|gru|rnn|attention|attn|\.(max|min|sort|topk|median|mode)\("
# Only a tensor would be asked for these.
_TORCHS_OWN = ("backward", "to", "cuda", "cpu", "detach", "unsqueeze", "permute", "long", "dim")
_DATA_ROLES = [
    "input",
    "other",
    "target",
    "index",
    "query",
    "key",
    "value",
    "src",
    "tgt",
    "tensors",
    "mask",
]
_AFTERWARDS = {"float64": ".float()", "uint8": ".float(), and divide pixels by 255"}


def _before(op: Operation) -> Any:
    """The layer that comes before this one in a Sequential."""
    for model in op.models():
        if isinstance(model, nn.Sequential):
            for earlier, later in pairwise(children(model).values()):
                if later is op.layer:
                    return earlier
    return None


def _advice(op: Operation, one: Operand, attribute: str = "") -> tuple[str, str] | None:
    """What a value is, if it has to do with torch and is no tensor, and how to get one."""
    value = one.value
    each = f"item.{attribute}({'...' if attribute == 'to' else ''})"
    if type(value) is Method and is_a(value.owner, Tensor):
        return "a method that was not called", f"write {one}()"
    if advice := from_a_loader(op, one) if attribute in ("", *_TORCHS_OWN) else None:
        return advice
    holds = is_a(value, (list, tuple, dict)) and next(tensors_in(value), None) is not None
    if one.is_unknown and attribute:
        return _returned(op, one, attribute)
    if is_array(value) and attribute in ("numpy", "detach", "cpu"):
        return "already a NumPy array", f"drop .{attribute}(); np.asarray(...) takes both kinds"
    if is_array(value) and attribute == "backward":
        return "a NumPy array", "compute the loss with torch all the way: no gradient passes NumPy"
    if (found := re.search(r"\.(numpy|tolist)\(\)$", one.origin)) and type(value) is not Unknown:
        return (
            "a NumPy array (ndarray)" if is_array(value) else f"a {type(value).__name__}",
            f"keep the tensor: leave out the .{found[1]}() where it is made, and any .detach() if"
            " gradients should pass",
        )
    if is_array(value):
        return (
            "a NumPy array (ndarray)",
            f"convert it with torch.from_numpy({one}){_AFTERWARDS.get(value.dtype.name, '')}",
        )
    if is_a(value, PackedSequence) and "target" in op.arguments:
        return (
            "a PackedSequence",
            f"pass {one}.data, which leaves the padding out, with the .data of a target packed"
            " alike",
        )
    if is_a(value, PackedSequence):
        return (
            "a PackedSequence",
            f"unpack it first: padded, lengths = pad_packed_sequence({one}), with the batch_first"
            " it was packed with; if an RNN takes the result, pack that again",
        )
    if holds and is_a(value, dict):
        keys = [key for key in islice(dict.keys(value), 6) if type(key) is str]
        fix = (
            "pick the entry that you mean, such as"
            f" {one}[{next((k for k in keys if k in ('logits', 'out')), keys[0] if keys else 0)!r}]"
        )
        if attribute in ("to", "cuda", "cpu"):
            fix = f"apply it to each: {{key: {each} for key, item in {one}.items()}}"
        if is_saved_model(value):
            return "a dict of saved weights", into_a_model(one)
        return f"a dict with the keys {', '.join(keys)}", fix
    if holds:
        items, kind = list(items_of(value)), "tuple" if is_a(value, tuple) else "list"
        fix = (
            f"pick the one you mean, such as {one}[0], or, if they are items of one batch,"
            f" torch.stack({one})"
        )
        if one.origin.endswith(".saved_tensors"):
            names = f"{one}," if len(items) == 1 else f"{one}, ..."
            fix = f"saved_tensors is always a tuple: unpack it, as in {names} = {one.origin}"
        elif type(value).__module__ == "torch.return_types":
            fix = f"it holds the values and their positions: write {one}.values or {one}.indices"
        elif attribute in ("detach", "to", "cuda", "cpu", "clone", "float", "contiguous"):
            fix = f"apply it to each: {kind}({each} for item in {one})"
        elif found := re.fullmatch(r"([\w.]+) \* [\w.]+", one.origin):
            fix = f"`{found[1]}` is a {kind}, which * repeats: first pick a tensor, {found[1]}[0]"
        elif not one.text and (earlier := _before(op)) is not None:
            fix = (
                f"the {type(earlier).__name__} before it returns a {kind}, which Sequential passes"
                " on whole: write a module that unpacks it, as in out, _ = rnn(x)"
            )
        elif re.match(r"[\w.]*\bgrad\(", one.origin):
            fix = f"autograd.grad returns one gradient for each input: write {one}[0]"
        elif one.origin.endswith(")[1]") and is_a(_maker(op, one), nn.LSTM):
            fix = f"an LSTM's state is the pair (h, c): write {one}[0] for h"
        elif kind == "tuple" and (
            re.search(_PAIRED, one.origin) or is_a(_maker(op, one), nn.RNNBase)
        ):
            fix = f"`{one.origin}` returns a pair: unpack it, as in out, _ = ..., or write {one}[0]"
        elif type(items[0]) in (list, tuple) and items[0] and is_a(items[0][0], Tensor):
            fix = (
                f"its items are {type(items[0]).__name__}s too: pick one tensor, as in {one}[0][0]"
            )
        elif op["target"].shape[1:] == (len(items),) and one.role == "input":
            fix = (
                "if there is one output for each column of the target, add up the loss of each"
                f" {one}[i] with {op['target']}[:, i]; if not, pass the main one, such as {one}[0]"
            )
        elif op.row.rules and "target" in op.arguments and len(items) > 1:
            fix = (
                f"pass the main output, such as {one}[0]; if the others are auxiliary outputs, take"
                " a loss of each and add them"
            )
        elif one.role == "hx":
            fix = f"only an LSTM has a pair of states: pass {one}[0] alone"
        elif attribute in ("backward", "item") and len(items) > 1:
            fix = (
                f"if one of them is the total, unpack them and use that one, as in {one}[0]; if"
                f" they are all terms of it, add them up with sum({one})"
            )
        elif len(items) > 1 and all(is_a(item, Tensor) and not item.dim() for item in items):
            fix = f"join them into one tensor: torch.stack({one})"
        elif len(items) == 1 and one.origin.endswith(",)"):
            fix = f"remove the comma at the end of the line that assigns {one:name}"
        elif len(items) == 1:
            fix = f"take the tensor out of it: {one}[0]"
        if f"{one}[0]" in fix and op.scene.is_assigned_below(one.text):
            fix += f"; do so where it is made, since {one:name} is assigned again further down"
        return f"a {kind} of {len(items)} item{'s' * (len(items) > 1)}", fix
    if value is None and one.origin.endswith(".grad"):
        return "None", _missing_gradient(op, one.origin.removesuffix(".grad"))
    if value is None and (fix := _none(op, one)):
        return "None", fix
    is_torchs = attribute in _TORCHS_OWN or attribute == "item" and _among_tensors(op)
    if attribute and not (is_torchs or type(value).__module__.startswith("PIL.")):
        return None
    if type(value) is list:
        return "a list", f"convert it with torch.tensor({one})"
    if type(value).__module__.startswith("PIL."):
        return "a PIL image", "convert it first, with a ToTensor transform"
    if type(value).__module__.partition(".")[0] == "pandas":
        fix = f"write torch.tensor({one}.to_numpy()), and for features add .float()"
        return f"a pandas {type(value).__name__}", fix
    if type(value) in (float, int, bool):
        return "a Python number", _number(op, one, attribute)
    if is_a(value, nn.Module) and not any(children(value)) and (fix := built_in_passing(one)):
        return f"a {type(value).__name__} layer", fix
    if type(value) in (Method, MethodType, BuiltinFunctionType) or (
        is_a(value, nn.Module) and one.text
    ):
        return "a layer or method that was not called", f"call it: {one}(...)"
    if value is None and one.role in ("input", "target") and one.origin.endswith(")"):
        return ("None", f"check that `{one.origin}` ends in `return`, on every path")
    if value is None and one.role in ("input", "target") and not attribute:
        return "None", "give it a value before this line, or check for a missing `return`"
    if type(value) is str and re.search(r"\)\[\d\]$", one.origin):
        return (
            "a str",
            "unpacking a dict or a model's output object gives its keys: take the entries by name,"
            " or ask the model for a tuple",
        )
    if type(value) is tuple and all(type(item) in (int, float) for item in value):
        return "a tuple", f"convert it with torch.tensor({one}); for that shape, torch.zeros({one})"
    if type(value) in (str, tuple) and one.role in ("input", "target"):
        return (
            f"a {type(value).__name__}",
            "turn it into numbers first, such as class or token ids, and make a tensor of those",
        )
    return None


def _maker(op: Operation, one: Operand) -> Any:
    return op.scene.evaluate(one.origin.partition("(")[0])


def _among_tensors(op: Operation) -> bool:
    return any(is_a(value, (Tensor, nn.Module)) for _, value in op.scene.variables())


def missing_return(op: Operation, one: Operand) -> str:
    """For a None that a layer's call has given."""
    if one.origin.endswith(")") and is_a(model := _maker(op, one), nn.Module):
        return f"end the forward method of {type(model).__name__} in `return`, on every path"
    return ""


def _none(op: Operation, one: Operand) -> str:
    if fix := missing_return(op, one):
        return fix
    if re.search(r"\.(backward|step|zero_grad)\([^()]*\)$", one.origin):
        return f"`{one.origin}` returns nothing: call it on a line of its own"
    if re.search(r"\.(bias|weight)$", one.origin):
        return f"this layer was built without one: add `if {one} is not None`"
    return ""


def _number(op: Operation, one: Operand, attribute: str) -> str:
    if not attribute and one.role == "input" and any(x.tensor is not None for x in op.scene.given):
        return f"pass the tensor first; if the number is meant there, write torch.tensor({one})"
    if not attribute:
        return f"write torch.tensor({one})"
    if attribute != "backward":
        return f"drop .{attribute} here, or, for either kind, write torch.as_tensor({one}) first"
    if re.search(r"\.item\(\)|float\(|\.data\b", one.origin):
        return "keep the loss a tensor: drop the .item() or float() where it is made"
    losses = [
        f"`{name}`"
        for name, value in op.scene.variables()
        if type(value) is Tensor and value.dim() == 0 and value.grad_fn is not None
    ]
    if re.search(r"\[\d\]$", one.origin) and losses:
        return f"check the order in which those values are returned: the graph is on {losses[0]}"
    if one.value == 0:
        return "nothing has been added to it: check the loop or condition, or skip such a batch"
    return "compute the loss from tensors all the way, with no .item(), float() or NumPy"


def _returned(op: Operation, one: Operand, attribute: str) -> tuple[str, str] | None:
    """The result of a call, of which only the error tells the type."""
    if op.message.startswith("'numpy.ndarray'") and one.text.endswith(".numpy()"):
        return "a NumPy array", "drop the .numpy(), or make it the last step"
    if op.message.startswith("'numpy.ndarray'") and attribute in ("unsqueeze", "permute", "long"):
        return "a NumPy array", f"convert it with torch.from_numpy({one})"
    if op.message.startswith("'NoneType'") and (fix := _none(op, one)):
        return "None", fix
    kind = re.match(r"'(?:collections\.)?(tuple|list|dict|OrderedDict)'", op.message)
    if op.message.startswith("'torch.return_types."):
        return "a pair of values and positions", f"write {one}.values or {one}.indices"
    if kind and re.match(r"[\w.]*\bgrad\(", one.text):
        return "a tuple with one gradient for each input", f"write {one}[0]"
    owner = op.scene.evaluate(one.text.rpartition("[")[0]) if one.text.endswith("]") else None
    if kind and is_a(owner, Dataset):
        return (
            f"a whole sample, a {kind[1]}",
            "take the part that you mean from it, as in x, y = ...",
        )
    callee = op.scene.evaluate(one.text.partition("(")[0])
    if kind and callee is torch.load:
        return (
            "a dict of saved weights",
            "build the model first, and pass this to its load_state_dict",
        )
    if kind and (is_a(callee, nn.Module) or torch_name(callee)):
        part = f", such as {one}[0]" if kind[1] in ("tuple", "list") else ""
        return f"a {kind[1]}", f"take the part that you mean from it{part}"
    return None


def _is_named(value: Any, message: str) -> bool:
    """What max or topk returns fails as a tuple when it is indexed, and by its name otherwise."""
    is_indexed = is_a(value, tuple) and message.startswith("tuple indices")
    return is_indexed or type(value).__name__ in message.replace("'int' object", "ndarray")


def _missing_gradient(op: Operation, owner: str) -> str:
    tensor = op.scene.evaluate(owner)
    if isinstance(tensor, Tensor) and not tensor.is_leaf:
        return (
            f"`{owner}` is the result of an operation, and only leaves keep a gradient: if it is to"
            " be learned, make it with (...).detach().requires_grad_() and update it in place under"
            f" no_grad; just to look at it, call {owner}.retain_grad() before backward"
        )
    if isinstance(tensor, Tensor) and not tensor.requires_grad:
        return (
            f"`{owner}` does not require grad: call {owner}.requires_grad_() before the forward"
            " pass, or skip it if it is frozen"
        )
    return (
        f"no backward has reached `{owner}` since it was made or zero_grad() ran: read it after"
        " backward; if you do, and it should learn, look for an argmax, .detach() or unused layer"
        f" between it and the loss; if it is unused on purpose, test `if {owner}.grad is not None`"
    )


@rule(
    "not-a-tensor",
    r"must be (a )?Tensor|invalid combination of arguments|object has no attribute"
    r"|not supported between instances of '(tuple|list)'"
    r"|unsupported operand type|can't multiply sequence|can only concatenate"
    r"|indices must be integers or slices, not tuple|'(int|NoneType)' object is not (callable"
    r"|subscriptable)|expected .*Tensor.* but (got|found)",
)
def not_a_tensor(op: Operation) -> Finding | None:
    if op.has(Trait.NESTS):  # the error is that of a hook or a custom Function
        return None
    is_torchs = op.scene.inside or re.search(r"\(\)|Tensor", op.message) or op.row.rules
    if op.has(Trait.LOOKS_UP) and not is_torchs:
        name = op.get("name")
        is_shared = is_array(op.get("input")) and name in ("values", "apply", "index", "type")
        advice = _advice(op, op["input"], name) if hasattr(Tensor, name) and not is_shared else None
        return advice and Finding(
            f"{op['input']:name} is {advice[0]}, not a tensor, so it has no .{name}", advice[1]
        )
    suspects = [
        op[role]
        for role, value in op.arguments.items()
        if role != "self" and _is_named(value, op.message)
    ]
    told_type = re.search(
        r"argument '(\w+)'.* must be Tensor, not (numpy.ndarray|list|tuple|float|int)", op.message
    )
    if told_type and not suspects and (one := op[told_type[1]]).is_unknown and one.text:
        fix = (
            f"pick the part that you mean, such as {one}[0]"
            if told_type[2] == "tuple"
            else f"convert it with torch.as_tensor({one.text}), or use the NumPy or math function"
        )
        return Finding(f"{op.title} needs a tensor, but {one:name} is a {told_type[2]}", fix)
    asked = re.search(r"has no attribute '(\w+)'", op.message)
    wants_tensor = asked and hasattr(Tensor, asked[1]) and op.scene.inside
    for one in suspects:
        is_data = one.role in _DATA_ROLES or f"'{one.role}'" in op.message
        is_data |= bool(wants_tensor and one.text)
        has_tensors = next(tensors_in(one.value), None) is not None or one.origin.endswith(".grad")
        if "invalid combination" in op.message and type(one.value) in (int, float):
            continue  # another of its signatures may have been meant
        if one.role == "tensors" or not (is_data and is_torchs or has_tensors):
            continue
        if one.role == "other" and not (
            is_array(one.value)
            or has_tensors
            or "'other'" in op.message
            or op.row.parameters[:2] == ("input", "other")
            and "unsupported operand" in op.message
        ):
            continue
        if advice := _advice(op, one):
            is_weights = is_a(one.value, dict) and is_saved_model(one.value)
            need = "a model" if is_weights and not op.layer else "a tensor"
            return Finding(
                f"{op.full_title} needs {need}, but {one:name} is {advice[0]}", advice[1]
            )
    return None


@rule("not-a-tensor", r"expected Tensor as element \d+")
def odd_item(op: Operation) -> Finding | None:
    items, at = op.get("tensors", op.get("sequences")), op.numbers()[0]
    if type(items) not in (list, tuple) or at >= len(items):
        return None
    one = op.scene.operand(items[at], "input")
    each = "make each item a tensor, as with [torch.as_tensor(item) for item in ...]"
    advice = _advice(op, one) or (f"a {type(one.value).__name__}", each)
    if type(one.value) is list and next(tensors_in(one.value), None) is None:
        advice = "a list", each
    return (
        None
        if one.is_unknown
        else Finding(f"item {at} given to {op.title} is {advice[0]}, not a tensor", advice[1])
    )


@rule("not-a-tensor", r"unsupported operand type(?=.*'Tensor').*'(NoneType|\w*method)'")
def missing_operand(op: Operation) -> Finding | None:
    others = [one for one in op.scene.given if one.tensor is None]
    others = [one for one in others if one.value is None] or others  # before one that is not known
    if len(others) != 1 or (one := others[0]).text in ("", "None"):
        return None
    if "method'" in op.message:
        return Finding(f"{one:name} is a method that was not called", f"write {one}()")
    fix = (
        "give it a value before this line, or check for a missing `return`; if it is optional, as"
        f" a bias is, use it only `if {one} is not None`"
    )
    return Finding(f"{one:name} is None, not a tensor", _none(op, one) or fix)


def _builds_from_tensors(op: Operation) -> bool:
    builders = ("Parameter.__new__", "Embedding.from_pretrained", "TensorDataset.__init__")
    return any(frame.f_code.co_qualname in builders for frame in op.scene.inside)


RULES = (
    not_a_tensor,
    told(
        "not-a-tensor",
        r"can't assign a (\S+) to a torch",
        "only a tensor or a number can be assigned into {x:shape}, and {values:name} is a {0}",
        "write torch.as_tensor({values})",
    ),
    told(
        "not-a-tensor",
        r"cannot assign '(list|tuple|numpy.ndarray|float|int)' object to buffer '(\w+)'",
        "`{1}` must be a tensor, and was given a {0}",
        "convert it with torch.tensor(..., dtype=torch.float32)",
    ),
    told(
        "not-a-tensor",
        r"Variable data has to be a tensor, but got (\S+)",
        "a {0} was given where a tensor belongs",
        "convert it with torch.as_tensor(..., dtype=torch.float32)",
    ),
    told(
        "not-a-tensor",
        r"type Tensor doesn't define __round__",
        "Python's round() does not take {x:shape}",
        "for one value, write round(x.item(), n); for all, x.round(decimals=n)",
    ),
    odd_item,
    missing_operand,
    told(
        "not-a-tensor",
        r"^(\w+)\(\) received an invalid combination of arguments - got \(Tensor, numpy.ndarray\)",
        "{0} was given a NumPy array beside a tensor",
        "convert the array with torch.from_numpy(...)",
    ),
    told(
        "not-a-tensor",
        r"unexpected keyword argument '(dim|keepdim)'",
        "{called} is the method of a NumPy array, and {0} is torch's word",
        "convert the array with torch.from_numpy(...), or write NumPy's axis and keepdims",
        when=lambda op: is_array(op.scene.evaluate(op.scene.callee.text.rpartition(".")[0])),
    ),
    told(
        "not-a-tensor",
        r"unsupported operand type.*('numpy.ndarray' and 'Tensor'|'Tensor' and 'numpy.ndarray')",
        "this mixes a NumPy array with a tensor",
        "convert the array with torch.from_numpy(...)",
    ),
    told(
        "not-a-tensor",
        r"'(numpy.ndarray|list|float|int)' object has no attribute '(detach|dim|size)'",
        "{called} takes tensors, and was given a value of type {0}",
        "convert it with torch.as_tensor(...), and weights or features with .float() too",
        when=_builds_from_tensors,
    ),
    told(
        "not-a-tensor",
        r"argument '(\w+)'.* must be Tensor, not (numpy\.(?:float|int)\d+|float|int)$",
        "{called} takes its {0} as a tensor, and was given a {1}",
        "wrap it in torch.tensor(...)",
    ),
)
