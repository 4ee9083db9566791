"""Decodes the image files of a dataset whose type and transform are known exactly, as far as uint8 pixels."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...datasets import DescribedDataset, ImageList
from ...transforms import Stages, read_stages
from .memory import BatchMemory

_CPU_LOOKUPS = 1 << 19
_DEVICE_LOOKUPS = 1 << 24


@dataclass(frozen=True)
class Decoder:
    """Also a dataset of pixels, for workers. Two are equal if they give the same pixels from unchanged files."""

    images: ImageList = field(compare=False)
    stages: Stages = field(compare=False)
    settings: str  # all that decides the pixels, beside the file
    names: list[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: int) -> Tensor:
        return self.job(place)()

    def job(self, place: int) -> Callable[[], Tensor]:
        """Jobs are made in order, since an archive may need that. They can then run in any thread."""
        return partial(self._decode, self.images.opener(place))

    def _decode(self, open_image: Callable[[], Any]) -> Tensor:
        image = open_image()
        for step in self.stages.on_image:
            image = step(image)
        pixels = torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
        for step in self.stages.on_bytes:
            pixels = step(pixels)
        return pixels.contiguous()


def decoder_of(dataset: Any) -> Decoder | None:
    images = dataset.image_list() if isinstance(dataset, DescribedDataset) else _of_image_folder(dataset)
    stages = None if images is None else read_stages(dataset.transform)
    if images is None or stages is None:
        return None
    steps = [[(type(step), _public(step)) for step in stage] for stage in (stages.on_image, stages.on_bytes)]
    return Decoder(images, stages, repr([images.settings, steps]), images.names)


def table_of(stages: Stages, channels: int) -> Tensor:
    """What the transform makes of each of the 256 values of each channel. It is computed on the CPU."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(channels, 1, 1)
    for step in stages.on_values:
        values = step(values)
    return values.reshape(channels, 256)


def to_inputs(images: list[Tensor], table: Tensor, memory: BatchMemory) -> Tensor:
    """A batch on the table's device. Looking values up gives the same bits on any device, as arithmetic may not."""
    shapes = {tuple(image.shape) for image in images}
    if len(shapes) > 1:
        raise RuntimeError(f"cannot batch images of the shapes {sorted(shapes)[:3]}; resize or crop them to one")
    shape = torch.Size([len(images), *images[0].shape])
    inputs = memory.take(shape, table.dtype) if table.is_cpu else table.new_empty(shape)
    # A few images at a time, since the indices take 8 bytes each.
    count = max(1, (_CPU_LOOKUPS if table.is_cpu else _DEVICE_LOOKUPS) // images[0].numel())
    for start in range(0, len(images), count):
        pixels = torch.stack(images[start : start + count]).to(table.device, non_blocking=table.is_cuda).flatten(2)
        into = inputs[start : start + count].flatten(2)
        torch.gather(table.expand(len(pixels), -1, -1), 2, pixels.long(), out=into)
    return inputs


def _of_image_folder(dataset: Any) -> ImageList | None:
    folder = sys.modules.get("torchvision.datasets.folder")
    if folder is None or type(dataset) is not folder.ImageFolder or dataset.target_transform is not None:
        return None
    is_pillow = dataset.loader is folder.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    if not is_pillow and dataset.loader is not folder.pil_loader:
        return None
    paths = [str(path) for path, _ in dataset.samples]
    labels = [label for _, label in dataset.samples]
    return ImageList(paths, labels, "torchvision", paths.__getitem__, partial(_opener, folder.pil_loader, paths))


def _opener(load: Callable[[str], Any], paths: list[str], place: int) -> Callable[[], Any]:
    return partial(load, paths[place])


def _public(step: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(step).items() if not name.startswith("_") and name != "training"}
