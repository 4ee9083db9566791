"""A shortcut for image files under a stock transform: it decodes them in threads, or takes their kept pixels."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from ...datasets import ImageList
from ...files import stamp_of
from ...loader_kinds import Loader
from ...processes import own_cores
from ...transforms import Stages
from ..batches import to_device
from .cache import BatchMemory, KeptPixels
from .known import Known, passes_spot_check
from .loader import ComparedByValue, Indexed, Plan, load_batches

_MOST_AHEAD = 64  # images that are decoded at a time
_AHEAD_BYTES = 32 << 20  # and their pixels, so that large photos take no more memory than in a plain loop
_MOST_THREADS = 16
_TIMED = 3
_WORTH_A_THREAD = 0.0004  # seconds; a quicker image is mostly Python, which threads cannot share
_CPU_LOOKUPS = 1 << 19
_DEVICE_LOOKUPS = 1 << 24


def shortcut_for(
    source: Indexed, known: Known, device: torch.device | None, kept: KeptPixels | None
) -> Callable[[Plan], Generator[Any, None, None]] | None:
    """Return a quicker way to read the source, or None if its first image does not come out as the dataset's own."""
    assert known.images is not None and known.stages is not None
    steps = [[(type(step), _settings_of(step)) for step in on] for on in (known.stages.on_image, known.stages.on_bytes)]
    decoder = Decoder(known.images, known.stages, repr([known.images.settings, steps]), known.images.names)
    reader = _Reader(source.loader, known, decoder, device, kept)

    checked = set() if kept is None else kept.checked
    whole_transform = repr([decoder.settings, [_settings_of(step) for step in known.stages.on_values]])
    if whole_transform not in checked:
        key = source.plan.batches[0][0]
        if not passes_spot_check(source.loader.dataset, key, partial(reader.read_one, key)):
            return None
        checked.add(whole_transform)
    return reader.read


@dataclass(frozen=True)
class Decoder(ComparedByValue):
    """Decodes images as far as uint8 pixels. It is also a dataset of them, for workers."""

    images: ImageList = field(compare=False)
    stages: Stages = field(compare=False)
    settings: str  # all that decides the pixels, beside the file
    names: list[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: int) -> Tensor:
        return self.job(place)()

    def job(self, place: int) -> Callable[[], Tensor]:
        """Return a function that decodes the image in any thread. Call this in order, as an archive may need."""
        return partial(self._decode, self.images.opener(place))

    def _decode(self, open_image: Callable[[], Any]) -> Tensor:
        image = open_image()
        for step in self.stages.on_image:
            image = step(image)
        pixels = torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
        for step in self.stages.on_bytes:
            pixels = step(pixels)
        return pixels.contiguous()


@dataclass(frozen=True)
class _Reader:
    loader: Loader
    known: Known
    decoder: Decoder
    device: torch.device | None
    kept: KeptPixels | None

    def read(self, plan: Plan) -> Generator[Any, None, None]:
        """Yield the batches that the loader would, with their inputs on the device."""
        places = [self.known.places_of(np.asarray(batch)).tolist() for batch in plan.batches]
        table, memory = None, self.kept.memory if self.kept else BatchMemory()
        with closing(self._pixels(places)) as batches:
            for pixels, of_batch in zip(batches, places, strict=True):
                if table is None:
                    table = to_device(_table_of(self.decoder.stages, len(pixels[0])), self.device)
                yield self._with_labels(_to_inputs(pixels, table, memory), of_batch)

    def read_one(self, key: int) -> Any:
        (place,) = self.known.places_of(np.array([key])).tolist()
        pixels = self.decoder[place]
        inputs = _to_inputs([pixels], _table_of(self.decoder.stages, len(pixels)), BatchMemory())
        return self._with_labels(inputs, [place])

    def _with_labels(self, inputs: Tensor, places: list[int]) -> Any:
        labels = self.decoder.images.labels
        return inputs if labels is None else [inputs, default_collate([labels[place] for place in places])]

    def _pixels(self, places: list[list[int]]) -> Generator[list[Tensor], None, None]:
        """Yield each batch's images: those that are kept and unchanged, and the rest decoded."""
        wanted = set(chain.from_iterable(places)) if self.kept else set()
        keys = {place: (self.decoder.settings, self.decoder.names[place]) for place in wanted}
        stamps = {place: stamp_of(self.decoder.images.file(place)) for place in wanted}
        found: dict[int, Tensor] = {}
        if self.kept is not None:
            self.kept.start_pass(set(keys.values()))
            looked_up = {place: self.kept.get(keys[place], stamps[place]) for place in wanted}
            found = {place: pixels for place, pixels in looked_up.items() if pixels is not None}

        missing = [[place for place in batch if place not in found] for batch in places]
        with closing(self._decode([batch for batch in missing if batch])) as decoded:
            for batch, absent in zip(places, missing, strict=True):
                fresh = dict(zip(absent, islice(decoded, len(absent)), strict=True))
                if self.kept is not None:
                    for place, pixels in fresh.items():
                        self.kept.put(keys[place], stamps[place], pixels)
                yield [fresh[place] if place in fresh else found[place] for place in batch]

    def _decode(self, batches: list[list[int]]) -> Generator[Tensor, None, None]:
        if not batches:
            return
        if self.loader.num_workers:
            with closing(load_batches(self.loader, self.decoder, batches)) as loaded:
                yield from chain.from_iterable(collated.data for collated in loaded)
        else:
            is_cpu = self.device is None or self.device.type == "cpu"
            yield from _in_threads(map(self.decoder.job, chain.from_iterable(batches)), is_cpu)


def _in_threads(jobs: Iterator[Callable[[], Tensor]], is_cpu: bool) -> Generator[Tensor, None, None]:
    """Yield each job's pixels in order, and use threads if the first few jobs show that to be worth it.

    On a CPU the threads and the forward take turns at the same cores. For a device, they work on meanwhile.
    """
    quickest, largest = math.inf, 1
    for job in islice(jobs, _TIMED):
        started = time.perf_counter()
        pixels = job()
        quickest, largest = min(quickest, time.perf_counter() - started), max(largest, pixels.nbytes)
        yield pixels
    if quickest < _WORTH_A_THREAD:
        yield from (job() for job in jobs)
        return

    threads = min(_MOST_THREADS, torch.get_num_threads() if is_cpu else own_cores())
    pool = ThreadPoolExecutor(threads, "torchtopk")

    def start_more() -> list[Future[Tensor]]:
        count = max(1, min(_MOST_AHEAD, _AHEAD_BYTES // largest)) * (1 if is_cpu else 4)
        return [pool.submit(job) for job in islice(jobs, count)]

    try:
        running = start_more()
        while running:
            done = [future.result() for future in running]
            largest = max(largest, *(pixels.nbytes for pixels in done))
            running = [] if is_cpu else start_more()
            yield from done
            running = running or start_more()
    finally:
        pool.shutdown(cancel_futures=True)


def _table_of(stages: Stages, channels: int) -> Tensor:
    """Compute, on the CPU, what the transform makes of each of the 256 values of each channel."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(channels, 1, 1)
    for step in stages.on_values:
        values = step(values)
    return values.reshape(channels, 256)


def _to_inputs(images: list[Tensor], table: Tensor, memory: BatchMemory) -> Tensor:
    """Make a batch on the table's device. Looking values up gives the same bits on any device; arithmetic may not."""
    shapes = {tuple(image.shape) for image in images}
    if len(shapes) > 1:
        raise RuntimeError(f"cannot batch images of the shapes {sorted(shapes)[:3]}; resize or crop them to one")
    shape = torch.Size([len(images), *images[0].shape])
    inputs = memory.take(shape, table.dtype) if table.is_cpu else table.new_empty(shape)
    # A few images at a time, or a part of a large one, since the indices take 8 bytes each.
    lookups = _CPU_LOOKUPS if table.is_cpu else _DEVICE_LOOKUPS
    count = max(1, lookups // images[0].numel())
    for start in range(0, len(images), count):
        some = images[start : start + count]
        # From pinned memory, the copy to the device goes on while the host works.
        stacked = torch.empty(len(some), *shape[1:], dtype=torch.uint8, device="cpu", pin_memory=table.is_cuda)
        pixels = torch.stack(some, out=stacked).to(table.device, non_blocking=table.is_cuda).flatten(2)
        tables, into = table.expand(len(pixels), -1, -1), inputs[start : start + count].flatten(2)
        for part, into_part in zip(pixels.split(lookups, 2), into.split(lookups, 2), strict=True):
            if table.is_cpu:
                torch.gather(tables, 2, part.long(), out=into_part)
            else:  # before macOS 15, MPS writes `out` at the start of its storage
                into_part.copy_(tables.gather(2, part.long()))
    return inputs


def _settings_of(step: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(step).items() if not name.startswith("_") and name != "training"}
