"""What two runs may spell differently and still mean the same."""

import re
from functools import lru_cache

from dumpwatch.graph import operators

_WRAPPERS = re.compile(r"_?(module|orig_mod|backbone|network|net|base_model|base_layer|model|\w+_wrapped_module)")
_WEIGHTS = {"gamma": "weight", "beta": "bias", "embedding_table": "weight", "kernel": "weight"}
_SYNONYMS = {
    "dense": "linear",
    "truediv": "div",
    "realdiv": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "reducemean": "mean",
    "reducesum": "sum",
    "batchmatmul": "matmul",
    "bmm": "matmul",
    "mm": "matmul",
    "concat": "cat",
    "crossentropyloss": "crossentropy",
}
_REFLECTED_OR_IN_PLACE = re.compile(r"(?:[ir]|inplace)(add|sub|mul|truediv|div|pow|matmul)")


@lru_cache(4096)
def family(op_type: str) -> str:
    """`__iadd__`, `add_` and `AddExt` as `add`, and `Dense` as `linear`."""
    name = operators.plain(op_type)
    name = match[1] if (match := _REFLECTED_OR_IN_PLACE.fullmatch(name)) else name
    return _SYNONYMS.get(name, name)


@lru_cache(1 << 14)
def unwrapped(path: str) -> str:
    """The path of a module or weight without the wrappers of parallel training, compilers and adapters."""
    return ".".join(_WEIGHTS.get(part, part) for part in path.split(".") if not _WRAPPERS.fullmatch(part))
