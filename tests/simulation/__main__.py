"""Runs seeded schedules: `python -m tests.simulation --schedules 2000`, or `--replay SEED`."""

import multiprocessing
import time
from collections import Counter

import click

from tests.simulation.schedule import Schedule


def run(seed):
    try:
        checker = Schedule(seed).run().checker
    except Exception as error:
        return seed, f"{type(error).__name__}: {error}", 0, set()
    return seed, None, len(checker.topologies), checker.causes


@click.command()
@click.option("--schedules", default=2000, help="How many to run.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--replay", type=int, help="Run only this seed, and print all that happens.")
def main(schedules, first, replay):
    if replay is not None:
        Schedule(replay, trace=print).run()
        return
    started, generations, seen, broken = time.monotonic(), 0, Counter(), 0
    with multiprocessing.Pool() as pool:
        for seed, error, count, causes in pool.imap(run, range(first, first + schedules), 20):
            generations += count
            seen.update(causes - {""})
            if error:
                broken += 1
                print(
                    f"{' '.join(error.split())[:300]}\n  python -m tests.simulation --replay {seed}"
                )
    print("schedules in which a member was told:", dict(seen.most_common()))
    seconds = time.monotonic() - started
    print(f"{schedules} schedules, {generations} generations, {broken} broken, in {seconds:.0f} s")
    raise SystemExit(1 if broken else 0)


if __name__ == "__main__":
    main()
