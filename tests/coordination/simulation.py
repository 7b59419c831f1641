"""A job's ranks as greenlets, on a simulated clock and key-value store.

The protocol is the real one. Around it stands a model of a trainer, whose ranks meet in a
collective between steps, and of a save that sends one number in place of its tensors.
"""

import heapq
import itertools
import random
from collections import Counter
from typing import NamedTuple

from greenlet import getcurrent, greenlet

import zshard
from zshard.coordination.calls import Abandoned, Call
from zshard.coordination.rendezvous import Rendezvous
from zshard.storage import cancellation

TIMEOUT = 0.08
PATHS = ["/run/{step}", "/run/{step}/state", "/run/latest", "/run/{parity}"]
MISHAPS = ["skip", "repeat", "delay", "long delay", "refuse", "fail", "interrupt", "restart"]
CALM_STEPS = 3


class Clock:
    """Stands in for the `time` module, and runs whichever greenlet is due next."""

    def __init__(self):
        self.now, self._due, self._order = 0.0, [], itertools.count()
        self._main = getcurrent()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), getcurrent()))
        self._main.switch()

    def start(self, function, context=None):
        task = greenlet(function, self._main)
        task.gr_context = context
        heapq.heappush(self._due, (self.now, next(self._order), task))
        return task

    def kill(self, tasks):
        """As SIGKILL does: no handler runs."""
        self._due = [entry for entry in self._due if entry[2] not in tasks]
        heapq.heapify(self._due)

    def run_until(self, is_done, seconds):
        deadline = self.now + seconds
        while self._due and not is_done():
            self.now, _, task = heapq.heappop(self._due)
            if self.now > deadline:
                return False
            task.switch()
        return True


class KeyValues:
    """A TCPStore's methods. Other ranks may run between any two requests."""

    def __init__(self, clock, dice, prefix="", values=None):
        self._clock, self._dice, self._prefix = clock, dice, prefix
        self._values = {} if values is None else values
        self.requests = 0

    def within(self, prefix):
        return KeyValues(self._clock, self._dice, f"{prefix}/", self._values)

    def _request(self, key):
        self.requests += 1
        if self._dice.random() < 0.3:
            self._clock.sleep(self._dice.expovariate(5000))
        return self._prefix + key

    def set(self, key, value):
        self._values[self._request(key)] = value

    def get(self, key):
        return self._values[self._request(key)]  # a real store would hang on a missing key

    def multi_get(self, keys):
        return list(map(self.get, keys))

    def add(self, key, amount):
        key = self._request(key)
        self._values[key] = self._values.get(key, 0) + amount
        return self._values[key]

    def check(self, keys):
        return all(self._request(key) in self._values for key in keys)

    def compare_set(self, key, expected, desired):
        key = self._request(key)
        if self._values.get(key, b"") == expected.encode():
            self._values[key] = desired.encode()
        return self._values.get(key, expected.encode())

    def delete_key(self, key):
        return self._values.pop(self._request(key), None) is not None


class Shard(NamedTuple):
    step: int
    path: str
    began: float


class Today:
    """One process's side of the protocol."""

    def __init__(self, store, size, rank):
        self._store, self._rendezvous = store, Rendezvous(list(range(size)), rank)

    def join(self, path, wait, error):
        call = Call(path, path.rpartition("/")[2])
        return self._rendezvous.join(self._store, call, TIMEOUT, wait=wait, error=error)

    @staticmethod
    def broadcast(coordinator, shard):
        return coordinator.broadcast(Shard, shard)


class Process:
    def __init__(self, job, rank):
        self._job, self._clock = job, job.clock
        self._protocol = job.protocol(job.store, job.size, rank)
        self.tasks, self._background, self._unseen = [], None, None

    def start(self, function, context=None):
        self.tasks.append(task := self._clock.start(function, context))
        return task

    def step(self, step, in_background, mishap):
        dice = self._job.dice
        if mishap in ("delay", "long delay"):
            self._clock.sleep(dice.uniform(0, TIMEOUT * (0.5 if mishap == "delay" else 3)))
        for _ in range({"skip": 0, "repeat": 2}.get(mishap, 1)):
            flag = cancellation.Cancellation(nested=False)
            if mishap == "interrupt":
                self.start(lambda flag=flag: self._interrupt(flag))
            getcurrent().gr_context = flag.context()
            self._save(step, in_background, mishap, flag)

    def _interrupt(self, flag):
        self._clock.sleep(self._job.dice.choice([0, 0.001, 0.01]) * self._job.dice.random())
        flag.requested = not self._job.is_calm

    def _save(self, step, in_background, mishap, flag):
        shard = Shard(step, self._job.path_of(step), self._clock.now)
        self._clock.sleep(0.0001)
        while self._background is not None and not self._background.dead:
            self._clock.sleep(0.002)
        error, self._unseen = self._unseen, None
        if mishap == "refuse":
            error = zshard.UnsupportedValueError("cannot store it")
        try:
            coordinator = self._protocol.join(shard.path, not in_background, error)
        except (Exception, cancellation.Cancelled) as failure:
            return self._job.note_failure(failure)

        def work():
            try:
                self._write(coordinator, shard, mishap)
            except (Exception, cancellation.Cancelled) as failure:
                coordinator.fail(failure)
                self._job.note_failure(failure)
                is_raised_next = isinstance(failure, Exception) and not isinstance(
                    failure, Abandoned
                )
                if in_background and is_raised_next and self._job.dice.random() < 0.5:
                    self._unseen = failure
            else:
                coordinator.part()

        if in_background:
            self._background = self.start(work, flag.context())
        else:
            work()
        return None

    def _write(self, coordinator, shard, mishap):
        coordinator.gather(shard)
        if self._protocol.broadcast(coordinator, shard).path != shard.path:
            raise zshard.MismatchError("the ticket is for another folder")
        self._clock.sleep(self._job.dice.uniform(0, 0.01))
        if mishap == "fail" and not self._job.is_calm:
            raise zshard.StorageError("the disk is full")
        if shards := coordinator.gather(shard):
            self._job.commits.append([Shard(*each) for each in shards])
        self._protocol.broadcast(coordinator, shard)


class Job:
    """Some steps with mishaps, and then some in which all ranks call together."""

    def __init__(self, seed, protocol=Today, mishaps=MISHAPS):
        self.dice, self.clock = random.Random(seed), Clock()
        self.size, self._paths = self.dice.randint(2, 8), self.dice.choice(PATHS)
        self.protocol, self.store = protocol, KeyValues(self.clock, self.dice)
        self._mishaps = mishaps
        self.commits, self._failures, self.is_calm = [], [], False
        self.seen = Counter()

    def path_of(self, step):
        return self._paths.format(step=step, parity=("even", "odd")[step % 2])

    def note_failure(self, failure):
        if not any(kind.__name__ in ("ZshardError", "Cancelled") for kind in type(failure).__mro__):
            raise failure
        self.seen[type(failure).__name__] += 1
        self._failures.append(self.clock.now)

    def run(self):
        """Returns what went wrong."""
        self._processes = [Process(self, rank) for rank in range(self.size)]
        troubled, share_async = self.dice.randint(2, 4), self.dice.choice([0, 0.5, 1, 1])
        for step in range(troubled + CALM_STEPS):
            self.is_calm = step >= troubled
            if not self._step(step, self.dice.random() < share_async):
                return {"hang"}
        if not self.clock.run_until(lambda: False, 20 * TIMEOUT):
            return {"hang"}
        return {*self._mixtures(), *self._recovery(troubled)}

    def _step(self, step, in_background):
        mishaps = {}
        for _ in range(0 if self.is_calm else self.dice.choice([0, 1, 1, 2, 3])):
            mishaps[self.dice.randrange(self.size)] = self.dice.choice(self._mishaps)
        self.seen.update(mishaps.values())
        running = set(range(self.size))

        def train(rank):
            self._processes[rank].step(step, in_background, mishaps.get(rank))
            running.discard(rank)

        def restart(rank):
            self.clock.sleep(self.dice.choice([0, 0.002, 0.02]) * self.dice.random())
            self.clock.kill(self._processes[rank].tasks)
            self._failures.append(self.clock.now)
            self._processes[rank] = Process(self, rank)
            running.difference_update({rank, -1 - rank})

        for rank, process in enumerate(self._processes):
            process.start(lambda rank=rank: train(rank))
            if mishaps.get(rank) == "restart":
                running.add(-1 - rank)
                self.clock.start(lambda rank=rank: restart(rank))
        return self.clock.run_until(lambda: not running, 20 * TIMEOUT)

    def _mixtures(self):
        """Calls can be told apart by their paths, by a failure, or by being the first since one."""
        previous = -1.0
        for shards in self.commits:
            first, last = min(s.began for s in shards), max(s.began for s in shards)
            failed = max((at for at in self._failures if at < last), default=0.0)
            is_mixed = len({shard.step for shard in shards}) > 1
            if len({shard.path for shard in shards}) > 1 or (
                is_mixed and failed > min(first, previous)
            ):
                yield "mixture"
            self.seen["undetectable" if is_mixed else "commit"] += 1
            previous = last

    def _recovery(self, first_calm):
        for step in range(first_calm + 1, first_calm + CALM_STEPS):
            if not any(max(shard.step for shard in shards) == step for shards in self.commits):
                yield "stuck"
