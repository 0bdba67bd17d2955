"""Random sequences of loops, each checked against the history that the framework kept itself.

A subclass runs the loops. It knows how many steps its model has done in its life, from the
framework's counters and not from the callback, and so where each row of the history belongs.
"""

import collections
import contextlib
import copy
import pickle
import random
from typing import NamedTuple

import optuna

import otel_ml

ENDINGS = {
    ZeroDivisionError: "failed",
    KeyboardInterrupt: "stopped",
    optuna.TrialPruned: "stopped",
}


class Outcome(NamedTuple):
    rows: list  # (step, name, value), in the order of the framework's history.
    trains: bool
    status: str = "finished"


class Sequence:
    callback_class = None
    namings = ("unnamed", "unnamed", "trial", "context")

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.naming = self.random.choice(self.namings)
        self.log = [f"seed {seed}, {self.naming}"]
        self.lives, self.loops, self.points = 0, 0, 0
        self._contexts, self._trials = contextlib.ExitStack(), []
        self.callback = self.ctx = None

    def run(self, length):
        with self._contexts:
            self.begin_life()
            for _ in range(length):
                self._next_loop()
        return self

    def new_model(self):
        raise NotImplementedError

    def fit(self, error):
        """Train the model on. `error` is an exception class to raise on the way, or None."""
        raise NotImplementedError

    def resume(self, checkpoint, error):
        raise NotImplementedError

    def evaluate(self, error):
        raise NotImplementedError

    def chance(self, what, probability=0.5):
        return self.choose(what, [self.random.random() < probability])

    def choose(self, what, choices):
        choice = self.random.choice(list(choices))
        self.log.append(f"  {what}: {choice}")
        return choice

    def attempt(self, call):
        """Returns the status that a loop's ending stands for."""
        try:
            call()
        except SystemExit:  # Lightning's answer to Ctrl-C.
            return "stopped"
        except tuple(ENDINGS) as error:
            return ENDINGS[type(error)]
        return "finished"

    def new_callback(self):
        options = {"trial": {"trial": f"life{self.lives}"}, "context": {"ctx": self.ctx}}
        self.callback = self.callback_class(**options.get(self.naming, {}))

    def vary_callback(self):
        how = self.choose("callback", ["same", "same", "new", "deepcopy", "pickle"])
        if how == "new":
            self.new_callback()
        elif how == "deepcopy" or (how == "pickle" and self.ctx):
            self.callback = copy.deepcopy(self.callback)
        elif how == "pickle":
            self.callback = pickle.loads(pickle.dumps(self.callback))

    def begin_life(self):
        self.log.append("new model")
        self.lives += 1
        self.done, self.checkpoints = 0, []
        self._trial, self._stored, self._status, self._step = None, {}, None, None
        self._curves, self._last = collections.defaultdict(list), {}
        self._has_trained, self._has_resumed, self._evaluated = False, False, set()
        if self.naming == "context":
            self.ctx = self._contexts.enter_context(otel_ml.init())
        if self.naming != "unnamed" or self.callback is None:
            self.new_callback()
        self.new_model()

    def _next_loop(self):
        if self._trial and self.random.random() < 0.12:
            self.begin_life()
        # Steps that are done again within one context would be kept twice.
        may_resume = bool(self.checkpoints) and not self.ctx
        kind = self.random.choices(["fit", "evaluate", "resume"], [4, 3, 3 * may_resume])[0]
        self.log.append(kind)
        self.loops += 1
        errors = [*[None] * 7, ZeroDivisionError] if kind == "evaluate" else [*[None] * 4, *ENDINGS]
        error = self.choose("error", errors)
        try:
            if kind == "resume":
                position = self.choose("checkpoint", range(len(self.checkpoints)))
                del self.checkpoints[position + 1 :]
                self._has_resumed = True
                outcome = self.resume(self.checkpoints[position], error)
            else:
                outcome = getattr(self, kind)(error)
            self._check(outcome)
        except Exception:
            print("\n".join(self.log))
            raise

    def _check(self, outcome):
        assert not self.ctx or self.ctx.flush(60)
        archive = otel_ml.read("otel-ml-data")
        trials = {row["trial"]: row for row in archive.trials().to_pylist()}
        assert len(trials) == self.lives, "one model's life is one trial"
        if self._trial is None:
            (self._trial,) = set(trials) - set(self._trials)
            self._trials.append(self._trial)
            assert self.naming in ("unnamed", "context") or self._trial == f"life{self.lives}"

        def points(table):
            rows = table(trial=self._trial).to_pylist()
            return [(row["step"], row["name"], row["value"]) for row in rows]

        # A new Trainer's epoch is left out of an evaluation, since it is not the model's.
        ignored = () if outcome.trains else ("epoch",)
        stored = _by_name(points(archive.metrics))
        expected = _by_name(outcome.rows)
        for name in (stored.keys() | expected.keys()) - set(ignored):
            new = stored[name][self._stored.get(name, 0) :]
            assert new == expected[name], f"{name}: stored {new}, history {expected[name]}"
        self._stored = {name: len(own) for name, own in stored.items()}
        self.points += len(outcome.rows)

        expected.pop("epoch", None)
        self._expect(outcome, {name: own for name, own in expected.items() if own})
        curves = _by_name(points(archive.curves))
        last = {row["name"]: row["last"] for row in archive.summary(trial=self._trial).to_pylist()}
        # In a trial that has only evaluations, the reader lets each replace the one before.
        for name, own in self._curves.items() if self._has_trained else ():
            assert sorted(curves[name]) == sorted(own), f"{name}: drawn {curves[name]}, not {own}"
        assert {name: last[name] for name in self._last} == self._last, (last, self._last)

        trial = trials[self._trial]
        assert trial["status"] == ("running" if self.ctx else self._status), trial["status"]
        assert ("ZeroDivisionError" in str(trial["error"])) == (trial["status"] == "failed")
        if self._step is not None and not self.ctx:
            assert trial["step"] >= self._step, (trial["step"], self._step)

    def _expect(self, outcome, by_name):
        for name, own in by_name.items():
            curve, (step, value) = self._curves[name], own[-1]
            if outcome.trains:
                assert own == sorted(own, key=lambda point: point[0]), name
                first = own[0][0]
                if self._has_resumed:
                    curve[:] = [point for point in curve if point[0] < first]
                # Otherwise it replaces only an evaluation of the weights that it starts from, and
                # the rate of a step that was cut off.
                elif not self.ctx and (name.startswith("lr-") or (name, first) in self._evaluated):
                    curve[:] = [point for point in curve if point[0] != first]
            else:
                self._evaluated.add((name, step))
            if outcome.trains or all(step >= earlier for earlier, _ in curve):
                self._last[name] = value
            else:
                self._last.pop(name, None)  # An older checkpoint was evaluated.
            curve += own
        if outcome.trains or outcome.status == "failed" or not self._has_trained:
            self._status = outcome.status
        if outcome.trains:
            self._has_trained = True
            self._step = max((step for step, _, _ in outcome.rows), default=None)


def _by_name(rows):
    found = collections.defaultdict(list)
    for step, name, value in rows:
        if not name.startswith("time/"):
            found[name].append((step, value))
    return found


class Fuse:
    """Raises `error`, if there is one, at a random one of the first times that a hook is called."""

    def __init__(self, sequence, error, hooks):
        self.error, self.hook = error, None
        if error:
            self.hook = sequence.choose("raise in", hooks)
            self.left = sequence.choose("after", range(hooks[self.hook]))

    def at(self, hook):
        if hook == self.hook:
            self.left -= 1
            if self.left == -1:
                raise self.error
