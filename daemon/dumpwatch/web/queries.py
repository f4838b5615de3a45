"""The query parameters of each path. Anything else is refused, since a misspelt filter would silently match all."""

from typing import Annotated, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request

from dumpwatch.model import Direction
from dumpwatch.runs import Overview, RunView

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(min_length=1, max_length=4096)]


class Nothing(Struct, frozen=True, kw_only=True):
    pass


class Runs(Struct, frozen=True, kw_only=True):
    run: Name | None = None


class Incidents(Runs, frozen=True, kw_only=True):
    state: Literal["open", "closed"] | None = None


class Hits(Runs, frozen=True, kw_only=True):
    watchpoint: Name | None = None
    rank: Number | None = None
    iteration: Number | None = None
    node: Name | None = None
    after: Number = 0
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100


class History(Runs, frozen=True, kw_only=True):
    node: Name
    rank: Number | None = None
    io: Direction | None = None
    slot: Number | None = None
    last: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    format: Literal["json", "csv"] = "json"


class Tensors(Runs, frozen=True, kw_only=True):
    start: Number = 0
    limit: Annotated[int, Meta(ge=1, le=50_000)] = 1000


class Map(Runs, frozen=True, kw_only=True):
    incident: Number | None = None
    rank: Number | None = None


class Rank(Runs, frozen=True, kw_only=True):
    rank: Number = 0


class Curves(Rank, frozen=True, kw_only=True):
    first: Number = 0
    last: Number = 2**63 - 1


class Series(Runs, frozen=True, kw_only=True):
    tensor: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    rank: Number


Q = TypeVar("Q", bound=Struct)


def parse(request: Request, kind: type[Q]) -> Q:
    """Raises HTTPException, with status 400."""
    given, fields = request.query_params, msgspec.structs.fields(kind)
    names = [field.name for field in fields]
    for name in given:
        if name not in names:
            raise HTTPException(400, f"unknown parameter {name!r}; this path takes {', '.join(names) or 'none'}")
        if len(given.getlist(name)) > 1:
            raise HTTPException(400, f"parameter {name!r} is given more than once")
    values = {}
    for field in fields:
        if field.name in given:
            # Without the `| None`, for which msgspec would take the word "null".
            wanted = get_args(field.type)[0] if get_origin(field.type) is Union else field.type
            try:
                values[field.name] = msgspec.convert(given[field.name], wanted, strict=False)
            except msgspec.ValidationError as error:
                raise HTTPException(400, f"parameter {field.name!r} must be {_expected(wanted)}") from error
        elif field.required:
            raise HTTPException(400, f"parameter {field.name!r} is required")
    return kind(**values)


def _expected(annotation: object) -> str:
    match msgspec.inspect.type_info(annotation):
        case msgspec.inspect.IntType(ge=least, le=most):
            return f"a whole number from {least} to {most}"
        case msgspec.inspect.LiteralType(values=values):
            return " or ".join(map(str, values))
    return "a name of 1 to 4096 characters"


def runs(overview: Overview, name: str | None) -> list[RunView]:
    """The run of this name, or all. Raises HTTPException, with status 404."""
    found = [view for view in overview.runs if name in (None, view.status.name)]
    if name is not None and not found:
        known = ", ".join(repr(view.status.name) for view in overview.runs[:20]) or "none yet"
        raise HTTPException(404, f"no run is named {name!r}; the runs are: {known}")
    return found


def one_run(overview: Overview, name: str | None) -> RunView:
    """`name` may be left out if there is only one."""
    found = runs(overview, name)
    if len(found) != 1:
        raise HTTPException(400, f"parameter 'run' is required, since there are {len(found)} runs")
    return found[0]
