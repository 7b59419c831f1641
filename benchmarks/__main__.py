"""python -m benchmarks [SECTION ...]"""

import argparse
import tempfile
import time

from benchmarks import (
    async_saves,
    bytes_read,
    chart,
    growth,
    jobs,
    new_tensors,
    own_code,
    quick,
    round_trips,
    scale,
    slow_s3,
    versions,
)
from benchmarks.options import Options
from benchmarks.workloads import DEFAULT_MODELS, MODELS

SECTIONS = {
    "quick": quick.run,
    "loads": round_trips.loads,
    "saves": round_trips.saves,
    "new": new_tensors.run,
    "async": async_saves.run,
    "bytes": bytes_read.run,
    "growth": growth.time,
    "memory": growth.memory,
    "jobs": jobs.run,
    "s3": slow_s3.run,
    "scale": lambda folder, options: scale.run(folder),
}


def _some_of(names):
    def parse(text):
        if unknown := set(chosen := text.split(",")) - set(names):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(names)}")
        return list(dict.fromkeys(chosen))

    return {"type": parse, "metavar": ",".join(names)}


def _at_least(least):
    def count(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return {"type": count, "metavar": "N"}


def _parser():
    parser = argparse.ArgumentParser(description="Run nothing else on the machine meanwhile.")
    add = parser.add_argument
    add("sections", nargs="*", default=["quick"], help=f"any of {', '.join(SECTIONS)}, or all")
    add(
        "--against",
        metavar="COMMIT",
        help="add its zshard to quick, loads, saves, new, async, jobs",
    )
    add("--workloads", **_some_of(MODELS), default=DEFAULT_MODELS, help="tiny only tries the code")
    measurements = quick.MEASUREMENTS
    add("--only", **_some_of(measurements), default=measurements, help="in quick, loads, saves")
    add("--rounds", **_at_least(1), help="in place of each section's own number")
    add("--peer-rounds", **_at_least(0), help="fewer for the peers, where --against applies")
    add("--folder", help="where to write, on a real disk with 20 GB free")
    add("--chart", metavar="FILE", help="draw the section loads, as SVG or PNG")
    return parser


def _run(section, folder, options):
    with tempfile.TemporaryDirectory(dir=folder) as own:
        for result in SECTIONS[section](own, options):
            verdict = f"  [{'met' if result.met else 'MISSED'}: {result.target}]"
            print(f"{result.what}: {result.figures}{result.target and verdict}", flush=True)
            yield result


def main():
    start, parser = time.perf_counter(), _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - {*SECTIONS, "all"}:
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    sections = list(SECTIONS) if "all" in arguments.sections else arguments.sections
    if arguments.chart and not ("loads" in sections and {*arguments.only} >= {*round_trips.LOADS}):
        parser.error("--chart needs the section loads, with all of its measurements")
    with tempfile.TemporaryDirectory(prefix="zshard-bench-", dir=arguments.folder) as folder:
        try:
            past = versions.unpack(arguments.against, folder) if arguments.against else None
        except LookupError as error:
            parser.error(str(error))
        options = Options(
            arguments.workloads, arguments.only, past, arguments.rounds, arguments.peer_rounds
        )
        if past:
            own_code.check(folder, options.versions)
        for section in sections:
            results = list(_run(section, folder, options))
            if arguments.chart and section == "loads":
                chart.draw(results, options.workloads, arguments.chart)
    minutes, seconds = divmod(round(time.perf_counter() - start), 60)
    print(f"elapsed: {minutes} min {seconds} s")


if __name__ == "__main__":
    main()
