"""Finding inputs on which a model runs."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from optimizer.errors import UsageError
from optimizer.graph import Node
from optimizer.graph.tensor import holds_floats
from optimizer.inputs.probes import Probe, Prober
from optimizer.inputs.random_values import MAX_ELEMENTS, Style
from optimizer.runtime.errors import AbortedError, CrashError, HangError, RunError, brief
from optimizer.verify.runs.interpreter import UnloadableError
from optimizer.verify.runs.piecewise import Piecewise
from optimizer.verify.runs.records import Run
from optimizer.verify.runs.session import Session
from optimizer.verify.tolerance import has_non_finite, is_all_nan

_FIRST_ATTEMPTS = 200
_LATER_ATTEMPTS = 10
_UNEQUAL_ATTEMPTS = 2
_PIECEWISE_EXTRAS = 4
"""A run in pieces loads each piece again, and so is far slower than the estimate."""
_SHORT_PATIENCE = 1 / 24
"""The share of the timeout for a run that may well never end: of a small model's while loop, or at an edge size."""
_PATIENCE_AFTER_A_HANG = 1 / 4
_MAX_HANGS = 4
_MAX_CRASHES = 12
"""Each costs the start of a new process."""


class RunSearch:
    def __init__(
        self,
        session: Session | Piecewise,
        prober: Prober,
        timeout: float,
        draws: bool,
        on_run: Callable[[], None] = lambda: None,
    ) -> None:
        """`draws` says that the model has random ops."""
        self.runs: list[Run] = []
        self.error: RunError | None = None
        """Why there are none."""
        self.one_is_enough = False
        self.may_put_off_batch = self.owes_batch = False
        self.deciding = threading.Lock()
        """Held while another thread works out whether the run on a second batch size may be put off."""
        self._session = session
        self._is_piecewise = isinstance(session, Piecewise)
        self._prober = prober
        self._timeout = timeout
        self._draws = draws
        self._on_run = on_run
        self._may_not_end = prober.is_cheap and prober.has_while_loop
        self._patience = 1.0
        self._most_hangs = _MAX_HANGS if prober.axes.members else 1  # only other sizes are worth the wait
        self._deaths: Counter[type[RunError]] = Counter()

    @property
    def has_restarted(self) -> bool:
        return bool(self._deaths)

    def find(self) -> None:
        self._run_given() if self._prober.given else self._search_for_runs_that_end()
        if self.error:
            self._repeat_draws()
        if self.runs:
            self.error = None

    def run_second_batch(self) -> None:
        if self.owes_batch:
            self._session.open()
            self._take_turn(1, "plain")
            self._repeat_draws()
            self.owes_batch, self.error = False, None

    def reach(self, added: list[Node]) -> None:
        """Add runs that pass the thresholds and bounds which rewrites brought in."""
        may_search = self.runs and not self._prober.given and not self._may_not_end
        if may_search and (probes := self._prober.beyond(added, self.runs[0].probe)):
            self._session.open()
            for probe in probes:
                self._keep_first([probe], 1)
            self._repeat_draws()
            self.error = None

    def outputs_afresh(self, run: Run) -> dict[str, Any]:
        """What a new session gives. In a later run of one session, random ops have moved on to other numbers."""
        if not self._draws or run is self.runs[0]:
            return run.outputs
        self._session.open()
        return self._session.run(run.probe)

    def _repeat_draws(self) -> None:
        """Random ops move on with every run, failed ones too, so the runs that count are made again in one session."""
        if self._draws and self.runs:
            self._session.open()
            self.runs = [Run(run.probe, self._session.run(run.probe)) for run in self.runs]

    def _run_given(self) -> None:
        for given in self._prober.given:
            if not self._keep_first(self._prober.completed(given), _LATER_ATTEMPTS):
                if isinstance(self.error, CrashError | HangError):
                    raise self.error
                raise UsageError(f"--input-data: the model does not run on these inputs: {brief(self.error)}")
        floats = [fed for given in self._prober.given for fed in given.values() if holds_floats(fed) and fed.size != 1]
        if floats and all(is_all_nan(fed) or (fed == fed.flat[:1]).all() for fed in floats if fed.size):
            self._search_for_runs_that_end()  # placeholders such as all zeros hide most faults

    def _search_for_runs_that_end(self) -> None:
        """A loop that waits for convergence may never see it on made-up values, so those get less time."""
        self._patience = _SHORT_PATIENCE if self._may_not_end else 1.0
        self._search()
        if not (self._may_not_end and self._deaths[HangError]):
            return
        self._patience = _SHORT_PATIENCE if self.runs else 1.0
        self._most_hangs = self._deaths[HangError] + 1
        for turn in range(2):
            self._keep_first(self._prober.attempts(turn, "positive", [run.probe.sizes for run in self.runs]), 3)

    def _take_turns(self) -> None:
        for turn, style in self._prober.turns():
            if self.runs and set(self.runs[0].probe.sizes.values()) == {1}:
                with self.deciding:
                    self.owes_batch = self.may_put_off_batch
            if not (self.runs and self.one_is_enough) and not self.owes_batch:
                self._take_turn(turn, style)

    def _take_turn(self, turn: int, style: Style) -> None:
        known = [run.probe.sizes for run in self.runs]
        self._keep_first(self._prober.attempts(turn, style, known), _LATER_ATTEMPTS if turn else _FIRST_ATTEMPTS)

    def _search(self) -> None:
        self._take_turns()
        if not self.runs and self._keep_first(self._prober.with_other_arguments(), _FIRST_ATTEMPTS):
            self._take_turns()
        if self.runs and self.one_is_enough:
            return
        if not self.runs:
            self.error = self.error or RunError(f"its inputs have more than {MAX_ELEMENTS} elements")
            return
        first = self.runs[0]
        if has_non_finite(list(first.outputs.values())):
            self._keep_first(self._prober.attempts(0, "positive", []), 3)
        for probe in self._prober.extras(first.probe):
            self._keep_first([probe], 1)
        unequal, count = self._prober.unequal(first.probe)
        for _ in range(min(count, _PIECEWISE_EXTRAS) if self._is_piecewise else count):
            self._keep_first(unequal, _UNEQUAL_ATTEMPTS)
        for probe in () if self._is_piecewise else self._prober.empty(first.probe):
            self._keep_first([probe], 1)
        refills = self._prober.refills(first.probe, list(first.outputs.values()))
        for probe in itertools.islice(refills, _PIECEWISE_EXTRAS if self._is_piecewise else None):
            self._keep_first([probe], 1)

    def _keep_first(self, probes: Iterable[Probe], most: int) -> bool:
        deadline = time.monotonic() + self._timeout
        for probe in itertools.islice(probes, most):
            if self._deaths[HangError] >= self._most_hangs or self._deaths[CrashError] >= _MAX_CRASHES:
                break
            if time.monotonic() > deadline:
                break
            try:
                run = Run(probe, self._session.run(probe, _SHORT_PATIENCE if probe.is_edge else self._patience))
            except RunError as error:
                if isinstance(error, AbortedError) or (isinstance(error, UnloadableError) and not self.runs):
                    raise  # no other inputs would help
                self._note(error)
                if isinstance(error, HangError):
                    deadline = time.monotonic() + self._timeout
                continue
            if probe.style == "wide" and self.runs and has_non_finite(list(run.outputs.values())):
                # Whether an intermediate overflows depends on the order of operations, so it proves nothing.
                self.error = self.error or RunError("it overflows")
                return self._keep_first([self._prober.tamed(probe)], 1)
            self.runs.append(run)
            self._on_run()
            return True
        return False

    def _note(self, error: RunError) -> None:
        """Inputs on which the original fails are no test, even if they end the process."""
        if isinstance(error, CrashError | HangError):
            self._deaths[HangError if isinstance(error, HangError) else CrashError] += 1
            self.error = error
        if isinstance(error, HangError):
            self._patience = min(self._patience, _PATIENCE_AFTER_A_HANG)
        self.error = self.error or error
