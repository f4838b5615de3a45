"""The tables of docs/conditions.md. `python -m dumpwatch.watchpoints.reference` prints them."""

from collections.abc import Iterable

from dumpwatch.watchpoints.conditions import CONDITIONS, DEFAULT_SETTINGS, STATISTICS, Condition


def _table(*rows: Iterable[object]) -> str:
    header, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([header, "|---" * (header.count("|") - 1) + "|", *body])


def _parameters(condition: Condition) -> str:
    defaults = DEFAULT_SETTINGS | dict([condition.default] if condition.default else [])
    names = ("limit",) if condition.is_comparison else condition.limits + condition.settings
    return ", ".join(f"`{name}` ({defaults[name]:g})" if name in defaults else f"`{name}`" for name in names)


def markdown() -> str:
    conditions = _table(
        ("Id", "Name", "Hits when", "Parameters (default)", "Other names"),
        *(
            (c.id, f"`{c.name}`", c.hits_when, _parameters(c), ", ".join(f"`{a}`" for a in c.aliases))
            for c in CONDITIONS
        ),
    )
    statistics = _table(("Statistic", "Value"), *((f"`{name}`", text) for name, text in STATISTICS.items()))
    return f"{conditions}\n\n{statistics}\n"


if __name__ == "__main__":
    print(markdown(), end="")
