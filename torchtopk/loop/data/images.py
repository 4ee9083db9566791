"""A DataLoader over image files under a stock transform: decoded in threads or workers, or kept from before."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from ...datasets import innermost
from ..batches import to_device
from . import reader
from .indexed import Indexed
from .kept import KeptPixels, stamp_of
from .memory import BatchMemory
from .pixels import Decoder, decoder_of, table_of, to_inputs
from .source import Batch, Batches, Coverage, Source

_AHEAD = 64  # images that are decoded at a time
_MOST_THREADS = 16
_TIMED = 3
_WORTH_A_THREAD = 0.0004  # seconds; a quicker image is mostly Python, which threads cannot share


def as_images(source: Source, device: torch.device | None, kept: KeptPixels | None) -> "Images | None":
    """None unless it is shown to give the batches that `source` would."""
    if not isinstance(source, Indexed) or not source.is_stock:
        return None
    wrapper = source.loader.dataset
    while type(wrapper) is Subset:
        wrapper = wrapper.dataset
    decoder = decoder_of(wrapper)
    if decoder is None:
        return None
    _, places = innermost(source.loader.dataset)
    batches = [[int(key if places is None else places[key]) for key in batch] for batch in source.plan.batches]
    if kept is None or decoder.settings not in kept.has_checked:
        if not _decodes_as_the_dataset_does(decoder, wrapper, batches[0][0]):
            return None
        if kept is not None:
            kept.has_checked.add(decoder.settings)
    return Images(source, decoder, batches, device, kept)


@dataclass(frozen=True)
class Images:
    source: Indexed
    decoder: Decoder
    places: list[list[int]]  # of each batch's images, in the dataset inside any Subsets
    device: torch.device | None
    kept: KeptPixels | None

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    @property
    def length(self) -> int:
        return self.source.length

    def coverage(self) -> Coverage:
        return self.source.coverage()

    def fingerprint(self) -> bytes:
        return self.source.fingerprint()

    def batches(self) -> Batches:
        labels = self.decoder.images.labels
        table, memory = None, self.kept.memory if self.kept else BatchMemory()
        with closing(self._pixels()) as batches:
            for pixels, places, index in zip(batches, self.places, self.source.plan.indices(), strict=True):
                if table is None:
                    table = to_device(table_of(self.decoder.stages, len(pixels[0])), self.device)
                inputs = to_inputs(pixels, table, memory)
                data = inputs if labels is None else [inputs, default_collate([labels[place] for place in places])]
                yield Batch(data, index)

    def _pixels(self) -> Generator[list[Tensor], None, None]:
        """Each batch's images: those that are kept and unchanged, and the rest decoded."""
        wanted = set(chain.from_iterable(self.places)) if self.kept else set()
        keys = {place: (self.decoder.settings, self.decoder.names[place]) for place in wanted}
        stamps = {place: stamp_of(self.decoder.images.file(place)) for place in wanted}
        found: dict[int, Tensor] = {}
        if self.kept is not None:
            self.kept.start_pass(keys.values())
            looked_up = {place: self.kept.get(keys[place], stamps[place]) for place in wanted}
            found = {place: pixels for place, pixels in looked_up.items() if pixels is not None}

        missing = [[place for place in batch if place not in found] for batch in self.places]
        with closing(self._decode([batch for batch in missing if batch])) as decoded:
            for batch, absent in zip(self.places, missing, strict=True):
                fresh = dict(zip(absent, islice(decoded, len(absent)), strict=True))
                if self.kept is not None:
                    for place, pixels in fresh.items():
                        self.kept.put(keys[place], stamps[place], pixels)
                yield [fresh[place] if place in fresh else found[place] for place in batch]

    def _decode(self, batches: list[list[int]]) -> Generator[Tensor, None, None]:
        if not batches:
            return
        if self.source.loader.num_workers:
            with closing(reader.read(self.source.loader, self.decoder, batches)) as loaded:
                yield from chain.from_iterable(collated.data for collated in loaded)
        else:
            is_cpu = self.device is None or self.device.type == "cpu"
            yield from _in_threads(map(self.decoder.job, chain.from_iterable(batches)), is_cpu)


def _in_threads(jobs: Iterator[Callable[[], Tensor]], is_cpu: bool) -> Generator[Tensor, None, None]:
    """On a CPU the threads and the forward take turns at the same cores. For a device, they work on meanwhile."""
    quickest = math.inf
    for job in islice(jobs, _TIMED):
        started = time.perf_counter()
        pixels = job()
        quickest = min(quickest, time.perf_counter() - started)
        yield pixels
    if quickest < _WORTH_A_THREAD:
        yield from (job() for job in jobs)
        return

    threads = min(_MOST_THREADS, torch.get_num_threads() if is_cpu else own_cores())
    pool = ThreadPoolExecutor(threads, "torchtopk")

    def start(count: int) -> list[Any]:
        return [pool.submit(job) for job in islice(jobs, count)]

    try:
        count = _AHEAD if is_cpu else 4 * _AHEAD
        running = start(count)
        while running:
            done = [future.result() for future in running]
            running = [] if is_cpu else start(count)
            yield from done
            running = running or start(count)
    finally:
        pool.shutdown(cancel_futures=True)


def own_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _decodes_as_the_dataset_does(decoder: Decoder, dataset: Any, place: int) -> bool:
    """The types say that it does. One image guards against a patched class."""
    item = dataset[place]
    expected = item if decoder.images.labels is None else item[0]
    pixels = decoder[place]
    got = to_inputs([pixels], table_of(decoder.stages, len(pixels)), BatchMemory())[0]
    return isinstance(expected, Tensor) and got.dtype == expected.dtype and torch.equal(got, expected)
