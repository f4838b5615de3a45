"""What is known of operator types, whichever framework spells them."""

import re
from functools import lru_cache

SOFTMAX = 1
"""Gives no weight to minus infinity, so it absorbs a mask."""
FILLS = 2
"""Puts a given value in chosen places, which makes a mask or takes a bad value out."""
MIXES = 4
"""Sums products of its inputs. No mask is made so, and none survives it."""
WEIGHTED = 8
"""Takes data first and weights after it."""
LOSS = 16
REDUCES = 32
CHECKS = 64
"""Asks whether its input is finite."""
VIEW = 128
"""Hands on its input's values, perhaps only some of them or in another type."""
COLLECTIVE = 256
OVERWRITES = 512
"""Does not read what its first argument held."""
ALLOCATES = 1024
"""Its output is uninitialised."""
GRADIENT = 2048
SCALES = 4096
ADDS = 8192
FETCHES = 16384
"""Takes the batch from the data queue."""
ACTIVATES = 32768
GUARDS = 1 << 16
"""Leaves a bad value out or bounds it, by clamping, choosing or skipping NaN."""
INVERTS = 1 << 17
"""Gives zero for an infinite divisor."""
PLACES = 1 << 18
"""Writes into a part of its first argument, which may well be fresh memory."""
KEEPS_STATISTICS = 1 << 19
"""A normalisation that may have running statistics."""
COMPARES = 1 << 20

# Matched against the type in lower case, with no underscores and no suffix such as `Ext` or `V2`.
_TRAITS = {
    SOFTMAX: r".*softmax(?!grad|backward).*|.*attention(?!.*grad).*|logsumexp|(sparse)?crossentropy(loss)?",
    FILLS: r"select|where|maskedfill|fill|full(like)?|newfull|tri[ul]|filldiagonal|indexfill|setitem|nantonum"
    r"|(constant)?pad|scatter(value)?|index(copy|put)|maskedscatter|inplacemaskedfill(scalar|tensor)",
    MIXES: r"(batch)?matmul|r?matmul|b?mm|b?addb?mm|baddbmm|(bi)?linear|dense|einsum|conv(transpose)?\dd(transpose)?",
    WEIGHTED: r"(bi)?linear|dense|conv(transpose)?\dd(transpose)?|embedding(bag)?|(layer|batch|group|instance|rms)norm"
    r"|prelu|multiheadattentionforward",
    LOSS: r".*loss|.*crossentropy(withlogits)?|kldiv",
    REDUCES: r"(reduce)?(mean|sum)",
    CHECKS: r"is(finite|nan|inf)|allfinite|(npuget)?floatstatus|.*nonfinitecheck.*",
    VIEW: r"reshape(as)?|view(as)?|flatten|(un)?squeeze|expand(dims|as)?|transpose|permute|t|contiguous|clone|detach"
    r"|getitem|(strided)?slice|narrow|chunk|split|unbind|tile|broadcastto|identity|cast|to|type(as)?|float|half|double"
    r"|bfloat16|transdata|tensormove|stopgradient",
    COLLECTIVE: r"(dist(comm)?)?(all(reduce|gather|to)|reducescatter|neighborexchange|batchisend).*|broadcast|i?recv"
    r"|receive|i?send",
    OVERWRITES: r"(inplace)?(fill|zero|copy|normal|uniform|bernoulli|random|exponential)|.*like|new[a-z]+",
    ALLOCATES: r"(new)?empty(like|strided)?",
    GRADIENT: r".*(?<!stop)(?<!ada)grad|.*backprop.*|.*backward.*",
    SCALES: r"[ir]?(mul|muls|multiply|div|divs|divide|realdiv|truediv)",
    ADDS: r"[ir]?add[ns]?",
    FETCHES: r"(dynamic)?getnext",
    ACTIVATES: r"(p|leaky)?relu6?|(fast)?gelu|[sc]?elu|silu|mish|h?swish|(h|log)?sigmoid|tanh|(log)?softmax",
    GUARDS: r"(clamp|clip)(min|max|byvalue|scalar|tensor)?|hardtanh|(reduce|arg|a|f)?(min|max)(imum|withvalue)?|topk"
    r"|nan[a-z]+|index(select)?|gather(nd|d)?|maskedselect|xlogy",
    COMPARES: r"eq|ne|[lg][te]|(not)?equal|(less|greater)(equal)?",
    INVERTS: r"[ir]?(div|divs|divide|realdiv|truediv|pow)|divnonan|reciprocal|inv|rsqrt|addcdiv|clipbynorm",
    PLACES: r"setitem|index(copy|put)|(masked)?scatter",
    KEEPS_STATISTICS: r"(native|cudnn|sync)?(batch|instance)norm(\dd|legit)?",
}
_PATTERNS = [(trait, re.compile(pattern)) for trait, pattern in _TRAITS.items()]


@lru_cache(4096)
def plain(op_type: str) -> str:
    """`__truediv__`, `masked_fill_` and `SumExt` as `truediv`, `maskedfill` and `sum`."""
    return re.sub(r"(?<=[a-z\d])(Ext|V\d|View)+$", "", op_type[:200]).replace("_", "").lower()


@lru_cache(4096)
def traits(op_type: str) -> int:
    name = plain(op_type)
    return sum(trait for trait, pattern in _PATTERNS if pattern.fullmatch(name))
