"""SQL over an archive's tables."""

from collections.abc import Callable, Mapping
from typing import Any

import duckdb

from otel_ml._base.errors import ArchiveError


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
                    connection.register(name, build())
            result: Any = connection.sql(query)
            if result is None:
                raise ArchiveError("The query returns no rows. Try: select * from trials")
            return result.to_arrow_table()
    except duckdb.Error as error:
        raise ArchiveError(f"{error}\nThe tables are: {', '.join(tables)}.") from None
