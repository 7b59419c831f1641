"""python -m benchmarks [SECTION ...]"""

import argparse
import tempfile

from benchmarks import jobs, scale, slow_s3, training

SECTIONS = {
    "loads": training.loads,
    "saves": training.saves,
    "memory": training.memory,
    "async": training.async_saves,
    "jobs": jobs.run,
    "scale": scale.run,
    "s3": slow_s3.run,
}


def main():
    parser = argparse.ArgumentParser(description="Run nothing else on the machine meanwhile.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--folder", help="where to write, on a real disk with 20 GB free")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    for section in arguments.sections or SECTIONS:
        with tempfile.TemporaryDirectory(prefix="zshard-bench-", dir=arguments.folder) as folder:
            for what, figures, target, met in SECTIONS[section](folder):
                verdict = f"  [{'met' if met else 'MISSED'}: {target}]" if target else ""
                print(f"{what}: {figures}{verdict}", flush=True)


if __name__ == "__main__":
    main()
