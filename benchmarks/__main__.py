"""python -m benchmarks [SECTION ...]"""

import argparse
import tempfile

from benchmarks import bytes_read, chart, growth, jobs, loads, saves, scale, slow_s3

SECTIONS = {
    "loads": loads.into_a_state,
    "saves": saves.foreground,
    "new": loads.into_new_tensors,
    "async": saves.background,
    "bytes": bytes_read.run,
    "growth": growth.time,
    "memory": growth.memory,
    "jobs": jobs.run,
    "s3": slow_s3.run,
    "scale": scale.run,
}


def main():
    parser = argparse.ArgumentParser(description="Run nothing else on the machine meanwhile.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--folder", help="where to write, on a real disk with 20 GB free")
    parser.add_argument("--chart", metavar="FILE", help="draw the loads, as SVG or PNG")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    results = []
    for section in arguments.sections or SECTIONS:
        with tempfile.TemporaryDirectory(prefix="zshard-bench-", dir=arguments.folder) as folder:
            for result in SECTIONS[section](folder):
                verdict = f"  [{'met' if result.met else 'MISSED'}: {result.target}]"
                print(f"{result.what}: {result.figures}{result.target and verdict}", flush=True)
                results.append(result)
        if arguments.chart and section == "loads":
            chart.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
