"""The command's entry point. It imports nothing slow until `--help` has had its turn."""

import signal
import sys
from collections.abc import Sequence
from itertools import takewhile

import zshard
from zshard.cli.arguments import UsageError, parser
from zshard.engine.executor.compiled import executor_name


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    try:
        args = parser(f"zshard {zshard.__version__} ({executor_name()})").parse_args(words)
    except UsageError as error:
        from zshard.cli.console import Console

        sys.stderr.write(error.usage)
        return Console(as_json="--json" in takewhile(lambda word: word != "--", words)).fail(error)
    from zshard.cli.console import Console

    console = Console(args.json, args.flags)
    # A batch system ends a job with SIGTERM, and the job should clean up as it does on Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from zshard.cli.running import run

        with console.listening():
            return console.finish(run(args))
    except (Exception, KeyboardInterrupt) as error:
        return console.fail(error)
    finally:
        signal.signal(signal.SIGTERM, previous)
