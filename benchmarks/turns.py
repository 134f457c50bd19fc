"""Times actions that take turns, so that a change in the machine's speed affects all alike."""

import concurrent.futures
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence

# Idle threads spin for a while, and must not slow the next contender's turn.
PAUSE_SECONDS = 0.05


def new_process() -> concurrent.futures.ProcessPoolExecutor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def medians(
    actions: Sequence[Callable[[], object]], turns: int, *, repeats: int = 1, pause: float = 0
) -> list[float]:
    """Each action's median in milliseconds. A first turn warms up, and is not counted.

    In each turn, an action waits for `pause` seconds and then runs `repeats` times.
    """
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(1 + turns):
        for action, own in zip(actions, times, strict=True):
            time.sleep(pause)
            for _ in range(repeats):
                started = time.perf_counter()
                action()
                own.append(time.perf_counter() - started)
    return [statistics.median(own[repeats:]) * 1e3 for own in times]
