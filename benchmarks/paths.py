"""Our other interfaces, each at a usual size and at ten times that."""

import asyncio
import logging
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import asyncpg
import psycopg

from delaykit_serverless import DelayKit, Retry

from .peers import keys
from .rig import awaited, show, timed


def _kit(store, plain=False):
    dk, ran = DelayKit(store), []

    async def job(ctx):
        ran.append(ctx.key)

    dk.handle("job")((lambda ctx: ran.append(ctx.key)) if plain else job)
    dk.handle("bad", retry=Retry(1), payload=int)(job)
    dk.sync.poll()
    return dk, ran


def _drain_rate(dk, ran, jobs, **options):
    ran.clear()
    seconds = timed(dk.sync.poll, **options)
    assert sorted(ran) == sorted(jobs), "A job did not run exactly once."
    return len(jobs) / seconds


def _all_at_once(calls):
    async def gather():
        await asyncio.gather(*calls)

    asyncio.run(gather())


def drains(url, size):
    jobs, figures = keys(size), {}
    for name, plain in (("async handlers", False), ("plain `def` handlers", True)):
        dk, ran = _kit(url, plain)
        dk.sync.schedule_many("job", jobs, delay="0s")
        figures[name] = _drain_rate(dk, ran, jobs)
    dk, ran = _kit(url)
    _all_at_once(dk.debounce("job", key=key, wait="0s") for key in jobs)
    figures["debounced jobs"] = _drain_rate(dk, ran, jobs)
    _all_at_once(dk.cron("job", key=key, cron="0 0 1 1 *", timezone="Asia/Tokyo") for key in jobs)
    with psycopg.connect(url) as connection:
        connection.execute(
            "update delaykit_serverless.jobs set scheduled_for = now(), due_at = now()"
        )
    figures["cron ticks"] = _drain_rate(dk, ran, jobs)
    with tempfile.TemporaryDirectory() as folder:
        dk, ran = _kit(f"sqlite:///{folder}/jobs.db")
        figures["SQLite, `schedule_many`"] = size / timed(
            dk.sync.schedule_many, "job", jobs, delay="0s"
        )
        figures["SQLite, drain"] = _drain_rate(dk, ran, jobs)
    return figures


def calls(url):
    dk, _ = _kit(url)
    names = keys(200)

    async def each(call):
        return 1000 * statistics.median([await awaited(call(key)) for key in names])

    def each_blocking(call):
        return 1000 * statistics.median(timed(call, key) for key in names)

    async def asynchronous():
        connection = await asyncpg.connect(url)
        await connection.execute("create table floor (key text primary key)")
        one_of_each = {
            "`schedule`": lambda k: dk.schedule("job", key=f"s{k}", delay="1h"),
            "`debounce`": lambda k: dk.debounce("job", key=f"d{k}", wait="1h"),
            "`throttle`": lambda k: dk.throttle("job", key=f"t{k}", wait="1h"),
            "`cron`": lambda k: dk.cron("job", key=f"c{k}", cron="@yearly"),
            "`unschedule`": lambda k: dk.unschedule("job", f"s{k}"),
            "`connection=`, asyncpg": lambda k: dk.schedule(
                "job", key=f"a{k}", delay="1h", connection=connection
            ),
        }
        insert = "insert into floor values ($1) on conflict do nothing"
        one_of_each["floor"] = lambda key: connection.execute(insert, key)
        return {(name, n): await each(call) for name, call in one_of_each.items() for n in (1, 2)}

    figures = asyncio.run(asynchronous())
    with psycopg.connect(url, autocommit=True) as connection:
        for name, joined in (("`dk.sync.schedule`", None), ("`connection=`, psycopg", connection)):
            for n in (1, 2):
                figures[name, n] = each_blocking(
                    lambda k, c=joined, p=name: dk.sync.schedule(
                        "job", key=p + k, delay="1h", connection=c
                    )
                )
    return figures


def operations(url, size):
    logging.disable()
    dk, _ = _kit(url)
    dk.sync.schedule_many("job", keys(size), delay="0s")
    dk.sync.schedule_many("bad", keys(size // 10), delay="0s")
    dk.sync.poll(concurrency=1000)
    dk.sync.schedule_many("job", keys(size), delay="1d")
    command = [Path(sys.executable).with_name("delaykit")]
    run = {"check": True, "capture_output": True, "env": {"DELAYKIT_DATABASE_URL": url}}
    steps = {
        "`stats`": dk.sync.stats,
        "`list_jobs`": dk.sync.list_jobs,
        "`list_jobs(key_prefix=)`": lambda: dk.sync.list_jobs(key_prefix="user_1234"),
        "`list_failed`": dk.sync.list_failed,
        "`delaykit stats`": lambda: subprocess.run([*command, "stats"], **run),
        "`delaykit jobs`": lambda: subprocess.run([*command, "jobs"], **run),
        "`retry_failed`, 1,000": lambda: dk.sync.retry_failed(handler="bad"),
        "`prune`, all": lambda: dk.sync.prune(older_than="0s"),
    }
    return {name: 1000 * timed(step) for name, step in steps.items()}


def _by_row(columns):
    rows = next(iter(columns.values()))
    return {row: {name: figures[row] for name, figures in columns.items()} for row in rows}


def main(rig):
    sizes = {f"{size:,} jobs": (drains, size) for size in (1000, 10_000)}
    show("Default settings, jobs/s, 2 ms", _by_row(rig.medians("2 ms", sizes)))
    rows = {}
    for link in ("2 ms", "2 ms, PgBouncer"):
        for (name, n), ms in rig.medians(link, {"": (calls,)})[""].items():
            rows.setdefault(name, {})[f"{link}: {'first' if n == 1 else 'repeat'}"] = ms
    show("One call for a key, ms", rows)
    sizes = {f"{size:,} pending and finished": (operations, size) for size in (10_000, 100_000)}
    show("Operations, ms, 2 ms", _by_row(rig.medians("2 ms", sizes)))
