"""SIGKILLs ranks, helpers and servers at random, and starts the servers again."""

import concurrent.futures
import contextlib
import random
import time
from typing import NamedTuple

import psutil

from support import wait_for
from support.soak.ledger import ledgers

PAUSE_S = (4, 20)
DOWN_S = (0, 15)  # Longer, at times, than a rank's records are tried after its end.
AT_ANY_MOMENT = 0.2  # Of the kills of ranks. The others wait until the job takes steps.


class Kill(NamedTuple):
    victim: str
    pid: int
    time: float


class Killer:
    """The seed gives the victims and the pauses. What a victim is doing then is chance."""

    def __init__(self, seed, family, servers):
        self.kills = []
        self._random, self._family, self._servers = random.Random(seed), family, servers
        self._restarts, self._began = {}, time.time()

    def rage(self, victims, length_s):
        """Each victim is killed before any is killed again, and at least once."""
        until, is_first_round = time.monotonic() + length_s, True
        while is_first_round or time.monotonic() < until:
            for victim in self._random.sample(victims, len(victims)):
                pause_s, choice = self._random.uniform(*PAUSE_S), self._random.random()
                down_s, at_once = self._random.uniform(*DOWN_S), self._random.random()
                if is_first_round:
                    pause_s = min(pause_s, length_s / len(victims))
                elif time.monotonic() + pause_s > until:
                    time.sleep(max(0, until - time.monotonic()))
                    return
                time.sleep(pause_s)
                if victim in self._servers:
                    self._kill_server(victim, down_s)
                else:
                    if victim == "rank" and at_once > AT_ANY_MOMENT:
                        self.wait_for_steps()
                    self._kill_process(victim, choice)
            is_first_round = False

    def wait_for_steps(self):
        """Until both ranks of a start that has had no kill have logged a step."""

        def is_training():
            found, killed = ledgers(), {kill.pid for kill in self.kills}
            last = [one for one in found if one.restart == found[-1].restart]
            living = {process.pid for process in self._family.living("rank")} - killed
            return len(last) == 2 and all(one.has_steps and one.pid in living for one in last)

        wait_for(is_training, 300, pause_s=0.5)

    def wait_for_servers(self):
        for restart in self._restarts.values():
            restart.result()

    def _kill_process(self, role, choice):
        if not (found := self._family.living(role)):
            return  # None has taken the place of the last one yet.
        process = sorted(found, key=lambda one: one.pid)[int(choice * len(found))]
        with contextlib.suppress(psutil.NoSuchProcess):
            at = time.time()
            process.kill()
            self._note(Kill(role, process.pid, at))

    def _kill_server(self, name, down_s):
        # Not while it starts: collector.md says that a kill then can cost the Collector its queue.
        if name in self._restarts:
            self._restarts[name].result()
        server = self._servers[name]
        assert server.process.poll() is None, f"{name} has ended:\n{server.log()[-3000:]}"
        self._note(Kill(name, server.process.pid, time.time()))
        server.kill()

        def restart():
            time.sleep(down_s)
            server.start()

        pool = concurrent.futures.ThreadPoolExecutor(1)
        self._restarts[name] = pool.submit(restart)
        pool.shutdown(wait=False)

    def _note(self, kill):
        self.kills.append(kill)
        print(f"{kill.time - self._began:5.0f} s: killed {kill.victim} {kill.pid}", flush=True)
