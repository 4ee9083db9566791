"""How much a pass asks of a device: operator calls, waits and memory. These are counts, on `meta` and a simulation."""

import pytest
import torch
from support import save_images
from test_criterion import focal
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder

from torchtopk import Recipe, Tally, Validator, next_token, validate
from torchtopk.scoring import scorer


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view and "empty" not in str(operator)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("through", ["rows", "sums", "track", "track with a criterion"])
@pytest.mark.parametrize(("rows", "width", "most"), [(2048, 50_000, 99), (8192, 151_936, 400)])
def test_a_language_models_batch_takes_few_operator_calls(through, rows, width, most):
    logits = torch.empty(rows, width, dtype=torch.bfloat16, device="meta")
    labels = torch.empty(rows, dtype=torch.int64, device="meta")
    criterion = nn.CrossEntropyLoss() if "criterion" in through else None
    validator = Validator(nn.Identity(), [], criterion=criterion)
    update = validator.track if "track" in through else Tally(samples=through == "rows").update
    with Calls() as calls:
        update(logits, labels)
    assert calls.count <= most * (2 if criterion else 1)


class Texts(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        tokens = torch.arange(index, index + 700) % 50
        return {"input_ids": tokens, "attention_mask": (torch.arange(700) < 600 + index).long()}


@pytest.mark.parametrize("samples", [True, False])
@pytest.mark.parametrize("criterion", [None, nn.CrossEntropyLoss(), focal])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_waits_do_not_grow_with_large_batches(gpu, monkeypatch, samples, criterion, is_pinned):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)  # else the loader does not pin
    model, waits = nn.Embedding(50, 50).cuda(), []
    for batches in (2, 8):
        loader = DataLoader(Texts(), 4, sampler=range(4 * batches), pin_memory=is_pinned)
        gpu.reset_counts()
        validate(model, loader, forward=next_token, samples=samples, criterion=criterion)
        waits.append(gpu.waits)
    assert waits[0] == waits[1]


def test_rows_do_not_pile_up_on_the_device(gpu, monkeypatch):
    monkeypatch.setattr(scorer, "_MOST_ON_DEVICE", 20_000, raising=False)
    outputs, labels = torch.randn(5000, 21), torch.randint(21, (5000,))
    on_device, tally, peaks = (outputs.cuda(), labels.cuda()), Tally(), []
    for _ in range(3):
        for _ in range(8):
            tally.update(*on_device)
        peaks.append(gpu.peak)
    assert peaks[0] == peaks[-1]
    assert torch.equal(tally.result().samples.classes, outputs.topk(10).indices.int().repeat(24, 1))


def test_pixels_go_to_the_device_from_pinned_memory(gpu, tmp_path):
    images = ImageFolder(save_images(tmp_path, [f"a/{number}.png" for number in range(9)]), Recipe(8, 0, 1).transform())
    sent, transfer = [], gpu._transfer

    def note(source, goes_to_device, non_blocking):
        if source.is_cpu and source.dtype == torch.uint8:
            sent.append(non_blocking and gpu.is_pinned(source))
        transfer(source, goes_to_device, non_blocking)

    gpu._transfer = note
    validate(nn.Flatten(), DataLoader(images, 4), device="cuda")
    assert sent == [True] * 3
