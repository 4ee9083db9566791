"""Scoring alone. The batches differ, since a branch predictor learns a repeated one."""

import statistics
from functools import partial

import torch
from torch.nn.functional import cross_entropy

import torchtopk

from .peers import ignite_metrics, torchmetrics_metrics
from .timing import KS, figures, race

# rows, classes, batches
SHAPES = [(64, 10, 160), (128, 100, 80), (256, 1000, 48), (32, 5000, 60), (256, 21_841, 8), (2048, 50_257, 2)]


def ours(batches):
    tally = torchtopk.Tally()
    for outputs, labels in batches:
        tally.update(outputs, labels)
    return figures(tally.result())


def with_timm(batches):
    from timm.utils import accuracy

    rows = [[*accuracy(outputs, labels, KS), 100 * cross_entropy(outputs, labels)] for outputs, labels in batches]
    return (torch.tensor(rows).mean(0) / 100).tolist()


def with_ignite(batches):
    metrics = ignite_metrics()
    for batch in batches:
        for metric in metrics:
            metric.update(batch)
    return [metric.compute() for metric in metrics]


def with_metrics(metrics, batches):
    loss = 0
    for batch in batches:
        loss += cross_entropy(*batch)
        for metric in metrics:
            metric.update(*batch)
    return [float(metric.compute()) for metric in metrics] + [float(loss) / len(batches)]


def with_torcheval(batches):
    from torcheval.metrics import MulticlassAccuracy

    return with_metrics([MulticlassAccuracy(k=k) for k in KS], batches)


def with_torchmetrics(batches):
    return with_metrics(torchmetrics_metrics(batches[0][0].shape[1]), batches)


def run(args):
    leads = []
    for rows, classes, count in SHAPES:
        batches = [(torch.randn(rows, classes), torch.randint(classes, (rows,))) for _ in range(count)]
        for outputs, labels in batches:
            outputs[torch.arange(rows), labels] += 3
        runs = {"torchtopk": ours, "timm": with_timm, "ignite": with_ignite, "torcheval": with_torcheval}
        if classes < 10_000:  # it is the slowest by far, and its memory grows with the batch
            runs["torchmetrics"] = with_torchmetrics
        contenders = {name: partial(score, batches) for name, score in runs.items()}
        ratios = race(f"A batch of {rows:,} x {classes:,}", contenders, 11 if classes < 10_000 else 3, per=count)
        leads.append(min(ratio for name, ratio in ratios.items() if name != "torchtopk"))
    print(f"\nagainst the fastest peer: {', '.join(f'{lead:.2f}' for lead in leads)}", end="; ")
    print(f"geometric mean {statistics.geometric_mean(leads):.2f}")
