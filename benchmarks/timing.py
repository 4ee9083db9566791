"""Runs contenders in turn, checks that they agree, and prints medians, ratios and peak memory."""

import ctypes
import gc
import math
import statistics
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import torch

KS = (1, 5, 10)


def figures(result):
    """What contenders return: top-1, top-5, top-10 and mean loss."""
    return [*result.accuracy.values(), result.loss]


@contextmanager
def peak_memory(interval=0.001):
    """Yields a list that comes to hold the growth in resident bytes of this process and its children."""
    process, done, peak = psutil.Process(), threading.Event(), [0]

    def resident(children):
        total = process.memory_info().rss
        for child in process.children(recursive=True) if children else ():
            with suppress(psutil.Error):
                memory = child.memory_full_info()
                total += getattr(memory, "pss", memory.rss)  # pages that workers share count once
        return total

    def watch():
        while not done.wait(interval):
            peak[0] = max(peak[0], resident(interval > 0.01) - before)

    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
    before = resident(False)
    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def seconds(action):
    start = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(title, contenders, rounds=7, per=1, tolerance=1e-4, interval=0.001):
    """Ratios are to the first contender, and are the median over rounds. One that returns None is not checked."""
    answers, peaks, times = {}, {}, {name: [] for name in contenders}
    for name, action in contenders.items():
        with peak_memory(interval) as peaks[name]:
            answers[name] = action()
    first = next(iter(contenders))
    expected = next(answer for answer in answers.values() if answer is not None)
    for name, answer in answers.items():
        if answer is not None and not all(
            math.isclose(a, b, abs_tol=tolerance) for a, b in zip(answer, expected, strict=False)
        ):
            raise SystemExit(f"{title}: {name} gave {answer}, but expected {expected}")
    for _ in range(rounds):
        for name, action in contenders.items():
            times[name].append(seconds(action) / per)
    print(f"\n{title}")
    ratios = {}
    for name, taken in times.items():
        ratio = ratios[name] = statistics.median(mine / base for mine, base in zip(taken, times[first], strict=True))
        print(
            f"  {name:34}{1000 * statistics.median(taken):12.4f} ms{ratio:8.2f}x{peaks[name][0] / 1e6:8.0f} MB",
            flush=True,
        )
    return ratios
