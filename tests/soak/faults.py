"""What goes wrong during the run. Each fault is recorded with its target, its start and its end."""

import asyncio
import itertools
import signal
from contextlib import asynccontextmanager, suppress
from random import Random

import psycopg

from tests.support.runs import until

from .calls import Calls

FAULTS = {
    "overtake": 3,
    "kill": 9,
    "freeze": 6,
    "cut": 9,
    "silence": 5,
    "lose_reply": 18,
    "delay_request": 9,
    "refuse_hooks": 2,
    "crash_postgres": 1,
    "restart_postgres": 1,
    "restart_pgbouncer": 1,
}
"""How many of each there are in a round. The methods of `Faults` have the same names."""


class Faults:
    def __init__(self, world, record):
        self._world = world
        self._record = record
        self._busy = set()
        self._keys = (f"overtaken-{serial}" for serial in itertools.count())

    async def cause(self, plan, is_over):
        """Cause every kind of fault once, and then seeded rounds of them until `is_over()`."""
        random, names = Random(f"{plan.seed} faults"), plan.faults
        names = [*FAULTS] if names is None else [*names]
        deck = [name for name in names for _ in range(FAULTS[name])]
        random.shuffle(deck)
        async with asyncio.TaskGroup() as faults:
            for serial, name in enumerate(itertools.chain(names, itertools.cycle(deck))):
                await asyncio.sleep(random.uniform(0.5, 2))
                if serial >= len(names) and is_over():
                    break
                faults.create_task(getattr(self, name)(Random(random.random())))

    async def kill(self, random):
        async with self._on(random.choice(self._world.runners), "kill") as runner:
            runner.kill()
            runner.start()

    async def freeze(self, random):
        async with self._on(random.choice(self._world.runners), "freeze") as runner:
            runner.freeze()
            await asyncio.sleep(random.choice([0.5, 2, 7]))
            runner.thaw()

    async def overtake(self, random):
        """Freeze a runner inside a run, and thaw it once another has started the same job."""
        world, key = self._world, next(self._keys)
        deployment = random.choice(world.runners).deployment
        if deployment in self._busy:
            return
        async with self._turn(deployment):
            calls = Calls(world.postgres.url(), deployment, self._record)
            while not await calls.schedule(key, 0):
                await asyncio.sleep(0.5)
            await calls.dk.close()
            with suppress(TimeoutError):  # Other faults may fail the job. The checker will judge.
                await until((world.folder / f"{key}.over").exists, 40)
            (world.folder / f"{key}.frozen").touch()
            for runner in world.runners:
                if runner.deployment == deployment:
                    runner.thaw()

    async def cut(self, random):
        await self._break_link(random, "cut")

    async def silence(self, random):
        await self._break_link(random, "silence", random.choice([0.3, 2, 6]))

    async def lose_reply(self, random):
        await self._break_link(random, "lose_reply")

    async def delay_request(self, random):
        """Cut a connection, and give the server its last request after the client has moved on."""
        await self._break_link(random, "delay_request", random.uniform(0.1, 2))

    async def refuse_hooks(self, random):
        with self._record.during("fault", kind="refuse_hooks", target="posthook"):
            self._world.posthook.refuse_with = 503
            await asyncio.sleep(random.uniform(0.2, 1))
            self._world.posthook.refuse_with = None

    async def crash_postgres(self, random):
        await self._restart("crash_postgres", "postgres", signal.SIGQUIT)

    async def restart_postgres(self, random):
        await self._restart("restart_postgres", "postgres", signal.SIGINT)

    async def restart_pgbouncer(self, random):
        await self._restart("restart_pgbouncer", "pgbouncer", signal.SIGKILL)

    async def _restart(self, kind, target, how):
        server = getattr(self._world, target)
        async with self._turn("servers"):
            with self._record.during("fault", kind=kind, target=target):
                await asyncio.to_thread(server.stop, how)
                await asyncio.to_thread(server.start)
                await until(lambda: asyncio.to_thread(_answers, self._world.pgbouncer), 60)

    async def _break_link(self, random, kind, *arguments):
        alive = [
            each for each in self._world.runners + self._world.clients if not each.has_finished
        ]
        async with self._on(random.choice(alive), kind) as process:
            await process.break_link(kind, *arguments)

    @asynccontextmanager
    async def _on(self, process, kind):
        async with self._turn(process):
            with self._record.during("fault", kind=kind, target=process.name):
                yield process

    @asynccontextmanager
    async def _turn(self, target):
        """Faults overlap, but not on one target."""
        while target in self._busy:
            await asyncio.sleep(0.05)
        self._busy.add(target)
        try:
            yield
        finally:
            self._busy.remove(target)


def _answers(server):
    with suppress(psycopg.OperationalError):
        return server.sql("select 1")
