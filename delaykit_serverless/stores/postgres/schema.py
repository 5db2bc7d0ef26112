"""Builds the script that brings a schema up to date.

Tables change through the numbered files in `migrations`. The files in `functions` hold today's
definitions, and are applied again whenever the version rises. Old code must keep working on a
new schema, so a change may add columns, functions and JSON fields, but not take any away.
A new column of `jobs` must be nullable, and be added to `requested` in submit.sql.
"""

import re
from pathlib import Path

from ...errors import InvalidArgumentError, show

DEFAULT_SCHEMA = "delaykit_serverless"
VERSION = 1

_HERE = Path(__file__).parent
# Plans inside a function are kept by the server process, which is safe behind a pooler. These
# settings make them the same index probes whatever the statistics said when they were made.
_SETTINGS = (
    "set plan_cache_mode = force_generic_plan set enable_seqscan = off "
    "set enable_bitmapscan = off set jit = off"
)


def quote_schema(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,62}", name):
        raise InvalidArgumentError(
            f"schema={show(name)} must be up to 63 letters, digits, underscores or hyphens."
        )
    return f'"{name}"'


def migration_sql(schema: str = DEFAULT_SCHEMA) -> str:
    """One statement that migrates `schema`. It is safe to repeat, and to run from many places."""
    migrations = sorted((_HERE / "migrations").glob("*.sql"))
    steps = [
        f"if current < {version} then\n{path.read_text()}\n"
        f"insert into {{schema}}.migrations (version) values ({version});\nend if;"
        for version, path in enumerate(migrations, start=1)
    ]
    paths = sorted((_HERE / "functions").glob("*.sql"))
    script = (_HERE / "migrate.sql").read_text()
    for marker, text in {
        "{migrations}": "\n".join(steps),
        "{functions}": "\n".join(path.read_text() for path in paths),
        "{version}": str(VERSION),
        "{settings}": _SETTINGS,
        "{schema}": quote_schema(schema),
    }.items():
        script = script.replace(marker, text)
    return script
