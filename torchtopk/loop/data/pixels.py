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


def to_inputs(pixels: list[Tensor], stages: Stages, device: torch.device | None) -> Tensor:
    """A batch on the device, with the very bits that the transform gives on the CPU."""
    if device is None or device.type == "cpu":
        return _on_cpu(pixels, stages)
    return _by_table(torch.stack(pixels).to(device, non_blocking=device.type == "cuda"), stages)


def _on_cpu(pixels: list[Tensor], stages: Stages) -> Tensor:
    """A few images at a time, so that the steps' copies stay in the processor's cache."""
    count = max(1, (1 << 19) // pixels[0].numel())
    first = _with_values(torch.stack(pixels[:count]), stages)
    if len(pixels) <= count:
        return first
    # NumPy asks the system for large pages, of which far fewer have to be fetched.
    memory = torch.from_numpy(np.empty(len(pixels) * first[0].nbytes, np.uint8))
    inputs = memory.view(first.dtype).view(len(pixels), *first.shape[1:])
    inputs[:count] = first
    for start in range(count, len(pixels), count):
        inputs[start : start + count] = _with_values(torch.stack(pixels[start : start + count]), stages)
    return inputs


def _by_table(pixels: Tensor, stages: Stages) -> Tensor:
    """A device's own arithmetic may round differently, so each channel's 256 values are looked up."""
    channels = pixels.shape[1]
    ramp = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(1, channels, 1, 1)
    table = _with_values(ramp, stages).flatten().to(pixels.device, non_blocking=pixels.is_cuda)
    starts = torch.arange(0, 256 * channels, 256, dtype=torch.int32, device=pixels.device).view(-1, 1, 1)
    return table.index_select(0, (pixels + starts).flatten()).view(pixels.shape)


def _with_values(pixels: Tensor, stages: Stages) -> Tensor:
    for step in stages.on_values:
        pixels = step(pixels)
    return pixels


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
