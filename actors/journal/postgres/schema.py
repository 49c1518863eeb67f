"""Making a journal's schema, and bringing it up to date."""

from importlib.resources import files

import asyncpg

from remit.actors.journal.postgres.link import Endpoint, PostgresLink
from remit.protocol.errors import JournalError

# The scripts that lead to each format from the one before. The first format in PostgreSQL is 2.
MIGRATIONS = {2: ("tables.sql",), 3: ("types.sql", "erasures.sql", "functions.sql")}
# A session keeps its plans, and those made while the tables were small must not scan them once they are large.
_SETTINGS = """LANGUAGE plpgsql SET search_path = "{schema}", pg_temp SET plan_cache_mode = force_generic_plan
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
    SET jit = off"""
_LOOK = (
    """SELECT pg_backend_pid(), EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'remit_format')"""
)
_MIGRATE = """SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
DO $migrate$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('remit'), hashtext('{schema}'));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
        CREATE SCHEMA "{schema}";
    END IF;
    SET LOCAL search_path = "{schema}", pg_temp;
    CREATE TABLE IF NOT EXISTS remit_format AS SELECT 0 AS number;
    IF (SELECT number FROM remit_format) < {format} THEN
        EXECUTE $script$ {script} $script$;
        ALTER TABLE remit_format REPLICA IDENTITY FULL;  -- Or a publication of all tables would forbid the update.
        UPDATE remit_format SET number = {format};
    END IF;
END $migrate$"""


async def prepare(server: Endpoint, create: bool) -> None:
    """It does not wait for a server that is down, since a wrong URL looks the same."""
    schema, link = server.address.schema, PostgresLink(server)

    async def read_format(connection: asyncpg.Connection) -> int:
        [(process, exists)] = await connection.fetch(_LOOK, schema)
        server.is_direct = process == connection.get_server_pid()  # A pooler makes up a number of its own.
        return await connection.fetchval(f'SELECT number FROM "{schema}".remit_format') if exists else 0

    async def migrate(connection: asyncpg.Connection) -> int:
        steps = []
        for format, names in MIGRATIONS.items():
            if format > found:
                script = "".join(files(__package__).joinpath(name).read_text() for name in names)
                script = script.replace("OWN_SCHEMA", f'"{schema}"')
                script = script.replace("WITH SETTINGS", _SETTINGS.format(schema=schema))
                steps.append(_MIGRATE.format(schema=schema, format=format, script=script))
        await connection.execute(";\n".join(steps))  # One transaction, since only the last script has the functions.
        return await read_format(connection)

    try:
        found, newest = await link.attempt(max(2 * server.lease, 10), read_format), max(MIGRATIONS)
        if found < newest and create:
            found = await link.attempt(max(server.patience, 60), migrate)
    finally:
        link.close()
    if found > newest:
        raise JournalError(
            f"The journal {server.address} is from a newer version: it has format {found}, "
            f"and this Remit reads {newest}. Upgrade Remit."
        )
    if found < newest:
        state = f"has the older format {found}" if found else "does not exist"
        raise JournalError(f"The journal {server.address} {state}. Check the URL, or open it once with create=True.")
