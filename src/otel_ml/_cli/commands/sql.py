"""`otel-ml sql`"""

from datetime import datetime
from typing import Annotated, Any

import typer
from rich.text import Text

from otel_ml._base.errors import ConfigError
from otel_ml._cli import common, render

_MAX_ROWS = 1_000


def command(
    archive: common.OptionalArchiveArgument = None,
    query: Annotated[
        str | None, typer.Argument(metavar="QUERY", help="The query, in DuckDB's SQL.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Query the recorded data with SQL.

    The tables are trials, attempts, metrics, curves, summary, media, samples, spans, events,
    stacks, logs, findings and goodput. The query "describe trials" lists a table's columns. Up to
    1,000 rows are printed, or all with `--json`.

    Example: `otel-ml sql "select trial, name, best from summary"`
    """
    import pyarrow as pa

    uri, query = common.archive_and(archive, query)
    if not query or not query.strip():
        example = common.command_line("sql", uri, "select * from trials")
        raise ConfigError(f"Give a query, as in: {example}")
    result = common.open_archive(uri).sql(query)
    if as_json:
        render.print_json(common.rows(result.rename_columns(_distinct(result.column_names))))
        return

    columns = [common.values(column) for column in result.slice(0, _MAX_ROWS).columns]
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    table = render.grid(
        result.column_names,
        ([_cell(value) for value in row] for row in zip(*columns, strict=True)),
        right={at for at, kind in enumerate(result.schema.types) if any(f(kind) for f in numeric)},
    )
    out = render.console()
    out.print(table, soft_wrap=True)
    total = render.count(result.num_rows, "row")
    if result.num_rows > _MAX_ROWS:
        total = f"The first {_MAX_ROWS:,} of {total}. Use --json for all."
    render.console(stderr=True).print(total, style="dim")


def _distinct(names: list[str]) -> list[str]:
    """A join can repeat a column's name, and a JSON object would keep only one."""
    taken: list[str] = []
    for name in names:
        candidate, copy = name, 0
        while candidate in taken or (copy and candidate in names):
            copy += 1
            candidate = f"{name}_{copy}"
        taken.append(candidate)
    return taken


def _cell(value: Any) -> Text:
    if value is None:
        return Text("NULL", "dim")
    if isinstance(value, float):
        return Text(render.number(value, 6))
    if isinstance(value, datetime):
        return Text(render.jsonable(value))
    return Text(render.param(render.jsonable(value)))
