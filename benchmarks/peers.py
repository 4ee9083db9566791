"""A whole validation pass, as each peer's users write it."""

import torch
from torch.nn.functional import cross_entropy

from .timing import KS


@torch.no_grad()
def plain_loop(model, loader):
    model.eval()
    device, totals, count = next(model.parameters()).device, [0.0] * 4, 0
    for inputs, labels in loader:
        outputs, labels = model(inputs.to(device)), labels.to(device)
        hit = outputs.topk(10).indices == labels[:, None]
        sums = [hit[:, :k].sum().item() for k in KS] + [cross_entropy(outputs, labels, reduction="sum").item()]
        totals, count = [a + b for a, b in zip(totals, sums, strict=True)], count + len(labels)
    model.train()
    return [total / count for total in totals]


@torch.no_grad()
def bare_forward(model, batches):
    model.eval()
    for inputs, _ in batches:
        model(inputs)
    model.train()


def ignite_metrics():
    from ignite.metrics import Loss, TopKCategoricalAccuracy

    return [TopKCategoricalAccuracy(k) for k in KS] + [Loss(cross_entropy)]


def ignite_pass(model, loader):
    from ignite.engine import create_supervised_evaluator

    metrics = {str(place): metric for place, metric in enumerate(ignite_metrics())}
    return list(create_supervised_evaluator(model, metrics).run(loader).metrics.values())


def torchmetrics_metrics(classes):
    from torchmetrics.classification import MulticlassAccuracy

    return [MulticlassAccuracy(classes, k, average="micro", validate_args=False) for k in KS]


def lightning_pass(model, loader):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.metrics = model, torch.nn.ModuleList(torchmetrics_metrics(10))

        def validation_step(self, batch):
            outputs = self.model(batch[0])
            for k, metric in zip(KS, self.metrics, strict=True):
                metric.update(outputs, batch[1])
                self.log(f"top{k}", metric)
            self.log("loss", cross_entropy(outputs, batch[1]))

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False)
    logged = trainer.validate(Module(), loader, verbose=False)[0]
    return [logged[name] for name in ("top1", "top5", "top10", "loss")]
