"""`metrics=`, against a loop that feeds the same metrics by hand."""

import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import torchtopk

from .timing import race


def top_margin(outputs, labels):
    return (outputs.amax(1) - outputs.gather(1, labels[:, None])[:, 0]).median()


@torch.no_grad()
def by_hand(model, batches, criterion, metrics, ranks=True):
    objects = {name: metric for name, metric in metrics.items() if hasattr(metric, "update")}
    functions = {name: metric for name, metric in metrics.items() if name not in objects}
    for metric in objects.values():
        metric.reset()
    kept, loss, hits, count = [], 0.0, 0, 0
    for inputs, targets in batches:
        outputs = model(inputs)
        loss += criterion(outputs, targets).item() * len(targets)
        count += len(targets)
        if ranks:
            hits += (outputs.argmax(1) == targets).sum().item()
        for metric in objects.values():
            metric.update(outputs, targets.long())
        if functions:
            kept.append((outputs, targets))
    whole = [torch.cat(column) for column in zip(*kept, strict=True)]
    figures = [metric.compute() for metric in objects.values()] + [function(*whole) for function in functions.values()]
    return [loss / count, *map(float, figures)]


def compare(title, model, batches, metrics, criterion=None, **options):
    def ours():
        figures = torchtopk.validate(model, batches, metrics=metrics, criterion=criterion, **options).metrics()
        return [figures["criterion" if criterion else "loss"], *map(figures.get, metrics)]

    def theirs():
        return by_hand(model, batches, criterion or cross_entropy, metrics, ranks=options["k"] is not None)

    race(title, {"torchtopk": ours, "by hand": theirs})


def run(args):
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    inputs, labels, tags = torch.randn(10_000, 784), torch.randint(10, (10_000,)), torch.rand(10_000, 10).round()
    classes = {"task": "multiclass", "num_classes": 10}
    objects = {"kappa": torchmetrics.CohenKappa(**classes), "auroc": torchmetrics.AUROC(**classes)}
    mean_ap = {"map": torchmetrics.AveragePrecision("multilabel", num_labels=10)}
    for name, prepare in (("a DataLoader", lambda loader: loader), ("loaded batches", list)):
        classified, tagged = (prepare(DataLoader(TensorDataset(inputs, targets), 64)) for targets in (labels, tags))
        compare(f"Kappa and AUROC objects, 10,000 samples from {name}", model, classified, objects, k=1)
        compare(f"A function, from {name}", model, classified, {"margin": top_margin}, k=1)
        compare(f"Multi-label AP, from {name}", model, tagged, mean_ap, nn.BCEWithLogitsLoss(), k=None)

    images = [(torch.randn(8, 3, 128, 128), torch.randint(21, (8, 128, 128))) for _ in range(8)]
    segmenter = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 21, 3, padding=1))
    miou = {"miou": torchmetrics.JaccardIndex("multiclass", num_classes=21)}
    compare("mIoU, 64 images", segmenter, images, miou, k=1, forward=torchtopk.per_position, samples=False)
    compare("mIoU with k=None", segmenter, images, miou, nn.CrossEntropyLoss(), k=None)
