"""What a command prints: its report on stdout, and its errors, warnings and notes on stderr."""

from __future__ import annotations

import json
import logging
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from tqdm import tqdm

import zshard
from zshard.browse.display import printable
from zshard.cli.advice import for_command
from zshard.cli.arguments import UsageError
from zshard.cli.outcome import Outcome, jsonable

FOUND, BAD_REQUEST, FAILED, INTERRUPTED = 1, 2, 3, 130


class Console(logging.Handler):
    def __init__(self, as_json: bool, flags: Collection[str] = ()) -> None:
        super().__init__()
        self._as_json, self._flags = as_json, flags
        self._noticed: set[str] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Show warnings, and what zshard logs."""
        log = logging.getLogger("zshard")
        level, propagate = log.level, log.propagate
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", zshard.ZshardWarning)
                warnings.showwarning = lambda message, *_, **__: self._notice(
                    "warning", self._words(message)
                )
                yield
        finally:
            log.removeHandler(self)
            log.setLevel(level)
            log.propagate = propagate

    def emit(self, record: logging.LogRecord) -> None:
        kind = "note" if record.levelno < logging.WARNING else "warning"
        self._notice(kind, for_command(record.getMessage(), self._flags))

    def finish(self, outcome: Outcome) -> int:
        """Print a command's report, and return its exit code."""
        errors = list(map(self._described, outcome.errors))
        report = {**outcome.json, "errors": errors} if errors else outcome.json
        _print(_document(report) if self._as_json else outcome.view.text())
        return max([0 if outcome.clean else FOUND, *map(self._complain, outcome.errors)])

    def fail(self, error: BaseException) -> int:
        """Print what stopped a command, and return its exit code."""
        if self._as_json:
            with suppress(OSError):  # stdout itself may be what failed
                _print(_document({"errors": [self._described(error)]}))
        return self._complain(error)

    def _complain(self, error: BaseException) -> int:
        is_foreseen = isinstance(error, zshard.ZshardError | UsageError | KeyboardInterrupt)
        _say("error", ("" if is_foreseen else f"{type(error).__name__}: ") + self._words(error))
        for note in self._notes(error):
            _say("note", note)
        if isinstance(error, KeyboardInterrupt):
            return INTERRUPTED
        if isinstance(error, zshard.StorageError | zshard.CorruptCheckpointError):
            return FAILED
        # A lost cluster, say. Python would exit with 1, which here means "they differ".
        return BAD_REQUEST if is_foreseen else FAILED

    def _described(self, error: BaseException) -> dict[str, object]:
        names = [kind.__name__ for kind in type(error).__mro__]
        if isinstance(error, zshard.ZshardError):
            names = [name for name in names if name in zshard.__all__]
        return {"type": names[0], "message": self._words(error), "notes": self._notes(error)}

    def _words(self, problem: BaseException | str) -> str:
        if isinstance(problem, zshard.ZshardError | zshard.ZshardWarning):
            return for_command(str(problem), self._flags)
        return "interrupted" if isinstance(problem, KeyboardInterrupt) else str(problem)

    def _notes(self, error: BaseException) -> Sequence[str]:
        return [for_command(note, self._flags) for note in getattr(error, "__notes__", ())]

    def _notice(self, kind: str, text: str) -> None:
        if text not in self._noticed:  # a command may run a job for each of a run's steps
            self._noticed.add(text)
            _say(kind, text)


def _document(report: object) -> str:
    return json.dumps(jsonable(report), indent=2)


def _print(text: str) -> None:
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _say(kind: str, text: str) -> None:
    lines = "\n".join(map(printable, text.rstrip().split("\n")))
    tqdm.write(f"zshard: {kind}: {lines}", file=sys.stderr)  # above a progress bar, if there is one
