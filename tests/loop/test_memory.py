"""Peak sizes. Resident memory is measured in a fresh process, since no profiler sees both torch and NumPy."""

import sys
import textwrap
import weakref

import pytest
import torch
from PIL import Image
from support import run_python
from test_containers import pack
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchtopk import ImageSet, Tally, Validator
from torchtopk.sources.labels.class_list import Classes
from torchtopk.sources.labels.class_order import match

MB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

PRELUDE = """
import re, torch, torchtopk
from pathlib import Path
def resident(kind):
    return int(re.search(kind + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) << 10
torchtopk.validate(torch.nn.Linear(2, 100), [(torch.ones(9, 2), [0] * 9)])
"""


def growth(setup, work):
    """How many bytes the peak of resident memory lies above its level before `work`."""
    measure = 'Path("/proc/self/clear_refs").write_text("5"); before = resident("VmRSS")'
    parts = PRELUDE, setup, measure, work, 'print(resident("VmHWM") - before)'
    done = run_python("-c", "\n".join(map(textwrap.dedent, parts)))
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


@on_linux
def test_many_classes_take_little_more_than_their_outputs():
    setup = """
        model = torch.nn.Linear(8, 21_000)
        data = [(torch.randn(64, 8), torch.randint(21_000, (64,))) for _ in range(156)]
    """
    work = "result = torchtopk.validate(model, data); result.per_class(), result.confusions()"
    assert growth(setup, work) < 100 * MB


@on_linux
@pytest.mark.parametrize(("samples", "most"), [(True, 2 * 104 * 2_000_000), (False, 20 * MB)])
def test_many_rows_take_at_most_twice_what_is_kept(samples, most):
    setup = "data = [(torch.randn(250, 20), torch.randint(20, (250,)))] * 8000"
    assert growth(setup, f"str(torchtopk.validate(torch.nn.Identity(), data, samples={samples}))") < most


@on_linux
def test_a_prediction_file_is_read_in_little_more_than_the_results_size(tmp_path):
    rows, path = 150_000, tmp_path / "p.csv"
    setup = f"""
        import chardet; chardet.detect("é".encode("utf-8-sig"))
        result = torchtopk.validate(torch.nn.Identity(), [(torch.randn(1000, 20), [0] * 1000)] * {rows // 1000})
        torchtopk.write_predictions(result, {str(path)!r})
    """
    assert growth(setup, f"torchtopk.read_predictions({str(path)!r})") < 2 * 104 * rows < path.stat().st_size


@on_linux
def test_large_photos_are_not_decoded_far_ahead(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (3000, 2000)).save(tmp_path / "a/0.jpg")
    for number in range(1, 100):
        (tmp_path / f"a/{number}.jpg").hardlink_to(tmp_path / "a/0.jpg")
    setup = f"""
        from torchvision import datasets, transforms
        loader = torch.utils.data.DataLoader(datasets.ImageFolder({str(tmp_path)!r}, transforms.ToTensor()))
        model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    """
    plain = growth(setup, "for _, (images, _) in zip(range(5), loader): model(images)")
    assert growth(setup, "torchtopk.validate(model, loader)") < 2 * plain


class PeakOnDevice(TorchDispatchMode):
    """Adds up the live tensors on `meta` that are made inside the block."""

    def __init__(self, existing):
        super().__init__()
        self.live, self.peak = {id(existing): 0}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        outputs = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and id(tensor.untyped_storage()) not in self.live:
                storage = tensor.untyped_storage()
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return outputs


@pytest.mark.parametrize("through", ["rows", "sums", "track"])
def test_a_language_models_logits_are_scored_in_chunks(through):
    logits = torch.empty(1024, 151_936, dtype=torch.bfloat16, device="meta")
    tally = Tally(samples=through == "rows")
    update = Validator(nn.Identity(), [], every=1).track if through == "track" else tally.update
    with PeakOnDevice(logits.untyped_storage()) as memory:
        update(logits, torch.zeros(1024, dtype=torch.int64))
    assert 0 < memory.peak <= 256 * MB


def test_the_same_on_a_gpu(cuda):
    rows = 8192 if torch.cuda.is_available() else 512
    logits = torch.randn(rows, 151_936, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, tally = torch.cuda.memory_allocated(), Tally()
    tally.update(logits, torch.zeros(rows, dtype=torch.int64))
    assert tally.result().count == rows and torch.cuda.max_memory_allocated() - before <= 256 * MB


def test_matching_looks_at_each_class_a_few_times():
    """Every list that the class list keeps is made to count the walks over it."""
    walks = []

    class Counted(list):
        def __iter__(self):
            walks.append(1)
            return super().__iter__()

    names = [f"species {number}x" for number in range(500)]
    classes = Classes(names, count=500)
    assert classes.names == names  # which fills its lists
    vars(classes).update({name: Counted(held) for name, held in vars(classes).items() if isinstance(held, list)})
    assert match(names, classes).outputs["species 7x"] == 7 and len(walks) < 20


@on_linux
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_memory_does_not_grow_with_an_archive(tmp_path, kind):
    (tmp_path / "val/a").mkdir(parents=True)
    for number in range(100):
        Image.fromarray(torch.randint(256, (600, 600, 3), dtype=torch.uint8).numpy()).save(
            tmp_path / f"val/a/{number}.bmp"
        )
    path = pack(kind, ImageSet(tmp_path / "val"), ["a"], tmp_path / "packed")
    work = f"for _ in torchtopk.ImageSet({str(path)!r}, classes=['a']): pass"
    assert growth("import pyarrow.parquet, PIL.Image", work) < 60 * MB
