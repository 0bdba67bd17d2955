"""SQL over an archive's tables."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import duckdb

from otel_ml._base.errors import ArchiveError
from otel_ml._base.strict_json import json_text
from otel_ml._model.nesting import flatten
from otel_ml._read import arrow


def run(query: str, tables: Mapping[str, Callable[[], Any]]) -> Any:
    """Builds only the tables that the query names. It can reach no file and no network."""
    config: dict[str, Any] = {
        "enable_external_access": False,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
    }
    asks_what_exists = query.lstrip().lower().startswith("show")
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("set TimeZone = 'UTC'; set lock_configuration = true")
            for name, build in tables.items():
                if asks_what_exists or name in query.lower():
                    connection.register(name, _with_flat_params(build(), query))
            result: Any = connection.sql(query)
            if result is None:
                raise ArchiveError("The query returns no rows. Try: select * from trials")
            return result.to_arrow_table()
    except duckdb.Error as error:
        raise ArchiveError(f"{error}\nThe tables are: {', '.join(tables)}.") from None


def _with_flat_params(table: Any, query: str) -> Any:
    """Let `params->>'model.n_embd'` find a nested parameter, as `ls` spells it.

    To DuckDB that is a single key. Only those that the query quotes are added, so that `params` is
    otherwise as it was given.
    """
    if "params" not in table.column_names or "." not in query:
        return table
    unescaped, texts = query.replace("''", "'"), []
    for text in table["params"].to_pylist():
        params = json.loads(text)
        quoted = {
            name: value
            for name, value in flatten(params, ".", keep_empty=True).items()
            if name not in params and (f"'{name}'" in unescaped or f'"{name}"' in unescaped)
        }
        texts.append(json_text(params | quoted) if quoted else text)
    position = table.column_names.index("params")
    return table.set_column(position, "params", arrow.column(texts, arrow.TEXT))
