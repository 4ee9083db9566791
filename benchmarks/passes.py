"""Rows A, B, C and F: whole passes."""

from functools import partial

import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms

import torchtopk
from examples.fashion_mnist import Classifier

from .peers import bare_forward, ignite_pass, lightning_pass, plain_loop
from .timing import figures, race


def ours(model, loader, **options):
    return figures(torchtopk.validate(model, loader, progress=False, **options))


def fashion(args, *more):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5]), *more])
    return DataLoader(torchtopk.load_dataset("fashion-mnist", args.fashion_mnist, transform=transform), 64)


def jpegs(args, name, count, **options):
    model = torchtopk.load_model(name)
    images = torchtopk.ImageSet(args.images, classes=model.classes, transform=model.recipe.transform())
    return model.module, DataLoader(Subset(images, [index % len(images) for index in range(count)]), **options)


def cached(model, loader):
    validator = torchtopk.Validator(model, loader, every=1, cache=True, progress=False)
    validator.run()
    return lambda: figures(validator.run())


def row_a(args):
    if not args.fashion_mnist.is_dir():
        return print("\nA: not measured; give --fashion-mnist")
    model, loader = Classifier(), fashion(args)
    passes = {"torchtopk": ours, "torchtopk, fast=True": partial(ours, fast=True), "plain loop": plain_loop}
    passes |= {"ignite": ignite_pass, "Lightning with torchmetrics": lightning_pass}
    contenders = {name: partial(run, model, loader) for name, run in passes.items()}
    contenders["bare forward"] = partial(bare_forward, model, list(loader))
    return race("A. Fashion-MNIST test set, MLP, batch 64", contenders, 11)


def rows_b_and_c(args):
    work = {}
    if args.fashion_mnist.is_dir():
        work["Fashion-MNIST with a custom transform, MLP"] = Classifier(), fashion(args, lambda image: image.flip(2))
    if args.images:
        work["200 JPEGs, ResNet-18, batch 16"] = jpegs(args, "timm/resnet18.a1_in1k", 200, batch_size=16)
    if not work:
        print("\nB, C: not measured; give --fashion-mnist or --images")
    for title, (model, loader) in work.items():
        rounds = 21 if isinstance(model, Classifier) else 5
        bare = partial(bare_forward, model, list(loader))
        race(f"B. {title}", {"torchtopk, cache=True": cached(model, loader), "bare forward": bare}, rounds)
        plain = partial(plain_loop, model, loader)
        race(f"C. {title}", {"torchtopk": partial(ours, model, loader), "plain loop": plain}, rounds)


def row_f(args):
    if not (torch.cuda.is_available() and args.images and args.fashion_mnist.is_dir()):
        return print("\nF: not measured; it needs CUDA, --fashion-mnist and --images")
    model, loader = Classifier().cuda(), fashion(args)
    contenders = {"torchtopk": partial(ours, model, loader), "plain loop": partial(plain_loop, model, loader)}
    race(f"F. Row A on {torch.cuda.get_device_name()}", contenders)
    model, loader = jpegs(args, "timm/resnet50.a1_in1k", 2000, batch_size=128, num_workers=8, pin_memory=True)
    contenders = {
        "torchtopk, cache=True": cached(model.cuda(), loader),
        "plain loop": partial(plain_loop, model, loader),
    }
    return race("F. 2,000 JPEGs, ResNet-50, batch 128", contenders, tolerance=2e-3)
