"""Jobs that have no shortcut of their own, small and large, each against the loop that a user would write."""

import io
import tarfile
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import models

import torchtopk
from examples.fashion_mnist import Classifier

from .data import SCRATCH, NearlyFree, fashion_loader, jpeg_loader
from .passes import once
from .peers import plain_loop
from .timing import race, seconds


class Own(Dataset):
    def __init__(self, load, count):
        self.load, self.count = load, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def against_plain(title, model, loader, rounds=5):
    contenders = {"torchtopk": once(model, loader), "fast=True": once(model, loader, fast=True)}
    race(title, contenders | {"plain loop": partial(plain_loop, model, loader)}, rounds, tolerance=1e-3)


def own_datasets(args):
    model = nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 30))
    rows, labels = torch.randn(50_000, 100), torch.randint(30, (50_000,)).tolist()
    for count, workers in ((500, 0), (50_000, 0), (500, 2), (50_000, 2)):
        loader = DataLoader(Own(lambda index: (rows[index], labels[index]), count), 64, num_workers=workers)
        against_plain(f"A Dataset of {count:,} rows, {workers} workers", model, loader, 9)
    photos = jpeg_loader(args.images, 400).dataset
    for workers in (0, 2):
        loader = DataLoader(Own(photos.__getitem__, 400), 32, num_workers=workers)
        against_plain(f"A Dataset of 400 JPEGs, {workers} workers", NearlyFree(), loader, 3)


def vision_transformer(args):
    import timm

    model = timm.create_model("vit_small_patch16_224")
    for count in (16, 128):
        against_plain(f"ViT-S, {count} JPEGs", model, jpeg_loader(args.images, count, batch_size=64), 1)


def segmentation(args):
    model = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None).eval()

    @torch.no_grad()
    def by_hand(batches):
        sums = torch.zeros(2, dtype=torch.float64)
        for images, masks in batches:
            scores = model(images)["out"]
            sums += torch.stack([(scores.argmax(1) == masks).float().mean(), cross_entropy(scores, masks)])
        return (sums / len(batches)).tolist()

    for side, count in ((128, 8), (512, 3)):
        batches = [(torch.randn(8, 3, side, side), torch.randint(21, (8, side, side))) for _ in range(count)]
        ours = partial(once, model, batches, forward=torchtopk.per_position, k=1)
        contenders = {
            "samples=False": ours(samples=False),
            "with rows": ours(),
            "fast=True": ours(samples=False, fast=True),
        }
        title = f"LR-ASPP, {8 * count} images of {side} x {side}, 21 classes"
        race(title, contenders | {"plain loop": partial(by_hand, batches)}, 3, tolerance=1e-3)


def callback(args):
    """Epochs of one training step each, so that a fit is nearly all validation."""
    import lightning

    from torchtopk.lightning import Validate

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Classifier()

        def forward(self, images):
            return self.model(images)

        def training_step(self, batch):
            return cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    class Validating(Module):
        def validation_step(self, batch):
            outputs = self(batch[0])
            hit = outputs.topk(10).indices == batch[1][:, None]
            self.log_dict({f"val_top{k}": hit[:, :k].sum(1).float().mean() for k in (1, 5, 10)})
            self.log("val_loss", cross_entropy(outputs, batch[1]))

    def fit(kind, loader):
        torch.manual_seed(0)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
        callbacks, loaders = ([], [loader]) if kind is Validating else ([Validate(loader)], [])
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, limit_train_batches=1, num_sanity_val_steps=0, callbacks=callbacks, **quiet
        )
        with redirect_stderr(io.StringIO()):  # the remarks on an untrained model
            trainer.fit(kind(), loader, *loaders)
        return [float(trainer.callback_metrics[f"val_{name}"]) for name in ("top1", "loss")]

    stock = fashion_loader(args.fashion_mnist)
    loaders = {
        f"a Dataset of {count:,}": DataLoader(Own(stock.dataset.__getitem__, count), 64) for count in (500, 10_000)
    }
    for name, loader in (loaders | {"Fashion-MNIST": stock}).items():
        contenders = {"Validate": partial(fit, Module, loader), "validation_step": partial(fit, Validating, loader)}
        race(f"Three epochs under Lightning, {name}", contenders, 3)


class Streamed(IterableDataset):
    """Reads (JPEG, label) pairs in one sweep, as a loop written for the format does."""

    def __init__(self, read, transform):
        self.read, self.transform = read, transform

    def __iter__(self):
        for data, label in self.read():
            yield self.transform(Image.open(io.BytesIO(data)).convert("RGB")), label


def packed(args):
    import pyarrow.parquet

    for count in (100, 1000):
        folder, photos = Path(SCRATCH.name, f"packed-{count}"), jpeg_loader(args.images, count).dataset
        folder.mkdir()
        samples = [(Path(path).read_bytes(), label) for path, label in photos.samples]
        table = {
            "image": [{"bytes": data, "path": ""} for data, _ in samples],
            "label": [label for _, label in samples],
        }
        pyarrow.parquet.write_table(pyarrow.table(table), folder / "val.parquet", row_group_size=100)
        for shard in range(2):
            with tarfile.open(folder / f"val-{shard}.tar", "w") as archive:
                for number, (data, label) in list(enumerate(samples))[shard::2]:
                    for suffix, content in (("jpg", data), ("cls", str(label).encode())):
                        member = tarfile.TarInfo(f"{number}.{suffix}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))

        def from_parquet(folder=folder):
            for rows in pyarrow.parquet.ParquetFile(folder / "val.parquet").iter_batches(64):
                yield from ((row["image"]["bytes"], row["label"]) for row in rows.to_pylist())

        def from_shards(folder=folder):
            for shard in sorted(folder.glob("*.tar")):
                with tarfile.open(shard, "r|") as archive:
                    contents = (archive.extractfile(member).read() for member in archive)
                    yield from ((data, int(next(contents))) for data in contents)

        model = NearlyFree()
        for name, read in (("val.parquet", from_parquet), ("val-{0..1}.tar", from_shards)):
            opened = partial(torchtopk.ImageSet, folder / name, transform=photos.transform)
            contenders = {
                "torchtopk": lambda model=model, opened=opened: once(model, opened())(),
                "plain loop": partial(plain_loop, model, DataLoader(Streamed(read, photos.transform), 64)),
            }
            race(f"{count:,} JPEGs in {name}", contenders, 3)


def checks(args):
    """`check` has no peer. It looks at about a hundred samples, so its time should not grow with the set."""
    print("\ncheck, without leaks")
    model = models.resnet18()
    for count in (200, 2000):
        taken = seconds(partial(torchtopk.check, model, jpeg_loader(args.images, count, batch_size=32)))
        print(f"  ResNet-18, {count:,} JPEGs{1000 * taken:16.0f} ms")


def run(args):
    for job in (own_datasets, vision_transformer, segmentation, callback, packed, checks):
        job(args)
