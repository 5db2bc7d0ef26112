"""Round trips and rows read. Both are deterministic, unlike the time that they take."""

import pytest

from delaykit_serverless import PostgresStore, Retry
from delaykit_serverless.stores import queries
from delaykit_serverless.stores.postgres import store as store_module
from delaykit_serverless.stores.postgres import wire
from tests.support.crowd import crowd_sql
from tests.support.marks import on_both_routes
from tests.support.runs import Handler, fail

CALLS = {
    "schedule": lambda dk, key: dk.schedule("job", key=key, delay="1h"),
    "replace": lambda dk, key: dk.schedule("job", key=key, delay="1h", on_duplicate="replace"),
    "schedule_many": lambda dk, key: dk.schedule_many("job", [key, f"{key}+"], delay="1h"),
    "debounce": lambda dk, key: dk.debounce("job", key=key, wait="1h"),
    "throttle": lambda dk, key: dk.throttle("job", key=key, wait="1h"),
    "cron": lambda dk, key: dk.cron("job", key=key, cron="@yearly"),
}


@pytest.fixture
def store(link, database):
    return PostgresStore(link.url(database))


async def trips(link, call):
    before = link.round_trips
    await call
    return link.round_trips - before


@on_both_routes
@pytest.mark.parametrize("name", CALLS)
async def test_a_warm_call_is_one_round_trip_for_a_new_or_an_existing_key(dk, link, name):
    Handler(dk)
    await CALLS[name](dk, "warm")
    await dk.unschedule("job", "warm")
    assert [await trips(link, CALLS[name](dk, "a")) for _ in range(2)] == [1, 1]
    assert [await trips(link, dk.unschedule("job", "a")) for _ in range(2)] == [1, 1]


@on_both_routes
async def test_a_warm_poll_is_one_round_trip_and_one_more_for_each_batch(dk, link, clock):
    Handler(dk)
    await dk.poll()
    clock.move("1m")
    assert await trips(link, dk.poll(timeout="1m")) == 1
    await dk.schedule_many("job", range(95), delay="0s")
    assert await trips(link, dk.poll(timeout="1m")) == 1 + 10
    assert link.connections == 1


@on_both_routes
async def test_a_warm_webhook_is_two_round_trips(kits, store, link, posthook):
    dk = kits(store, scheduler=posthook.scheduler())
    handler = Handler(dk)
    await dk.schedule_many("job", ["warm", "a"], delay="0s")
    deliveries = [posthook.delivery(posthook.take()) for _ in range(2)]
    counts = [await trips(link, dk.handle_webhook(*delivery)) for delivery in deliveries]
    assert (counts[1], len(handler.runs)) == (2, 2)


@pytest.fixture
def rows_read(monkeypatch):
    """For each statement that the store sends, how many table and index entries it read."""
    counts, fetch = [], store_module.fetch
    total = """select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class
        where relnamespace = 'delaykit_serverless'::regnamespace"""

    async def counted(connection, query, args):
        async with connection.transaction():
            before = await connection.fetchval(total)
            records = await fetch(connection, query, args)
            counts.append(await connection.fetchval(total) - before)
        return records

    monkeypatch.setattr(store_module, "fetch", counted)
    return counts


@pytest.mark.parametrize("repeated", [False, True], ids=["first tries", "repeats"])
@pytest.mark.parametrize("statistics", ["none", "from the empty tables", "current"])
async def test_no_hot_path_reads_the_rows_of_other_jobs(
    kits, postgres, database, rows_read, statistics, repeated, monkeypatch
):
    dk = kits(store := PostgresStore(postgres.url(database)))
    Handler(dk)
    Handler(dk, "bad", then=fail, retry=Retry(2, initial_delay="0s"))

    async def use_every_hot_path():
        for name, call in CALLS.items():
            for _ in range(2):
                await call(dk, name)
            await dk.unschedule("job", name)
        await dk.schedule_many("job", range(25), delay="0s")
        await dk.schedule_many("bad", range(5), delay="0s")
        dk._engine.finished_since_upkeep = 10**6
        assert (await dk.poll()).completed == 25
        await dk.poll()
        failed = (await dk.schedule("bad", key="again", delay="0s")).job
        await dk.poll()
        assert (await dk.get_job(failed.id)).status == "failed"
        await dk.retry_job(failed.id)
        row = await queries.active_row(store, ("bad", "again"))
        await store.record_wake(row, row.due_at, "hook", force=False, transaction=None)
        await store.shared_wakes("queue", add=row.due_at)
        assert await dk.cancel(failed.id)

    if repeated:  # As after a dropped connection.
        encode = wire.encode
        monkeypatch.setattr(wire, "encode", lambda call: encode({**call, "repeat": 1}))
    await dk.migrate()
    for table in ("jobs", "history"):
        statement = f"alter table delaykit_serverless.{table} set (autovacuum_enabled = off)"
        postgres.sql(statement, database=database)
    if statistics == "from the empty tables":
        postgres.sql("vacuum analyze", database=database)
    await use_every_hot_path()  # The server keeps the plans that it makes now.
    await store.backlog()
    postgres.sql(crowd_sql(20_000), database=database)
    if statistics == "current":
        postgres.sql("analyze", database=database)
    rows_read.clear()
    await use_every_hot_path()
    assert 0 < max(rows_read) < 300
    due, _ = await store.backlog()  # Lambda reports it after every poll.
    assert due == 2000 <= rows_read[-1] < due + 300
    await dk.stats()
    assert max(rows_read) > 20_000, "The count does notice a scan."
