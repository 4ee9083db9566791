"""Whole passes, against a plain loop and the frameworks."""

import statistics
from functools import partial

import torch
from torchvision import models

import torchtopk
from examples.fashion_mnist import Classifier

from .data import NearlyFree, fashion_loader, jpeg_loader
from .peers import bare_forward, ignite_pass, lightning_pass, plain_loop
from .timing import figures, race

NETWORKS = "resnet18", "resnet34", "resnet50", "efficientnet_b0", "mobilenet_v3_large"


def once(model, loader, **options):
    return lambda: figures(torchtopk.validate(model, loader, progress=False, **options))


def from_the_second_pass(model, loader, **options):
    validator = torchtopk.Validator(model, loader, progress=False, **options)
    validator.says_remarks = False  # on the random weights
    validator.run()
    return lambda: figures(validator.run())


def network(name, loader):
    """With random weights, and BatchNorm statistics that keep its outputs in a usual range."""
    model = models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model(next(iter(loader))[0][::4])
    return model


def arrays(args):
    model, loader = Classifier(), fashion_loader(args.fashion_mnist)
    contenders = {"torchtopk": once(model, loader), "torchtopk, fast=True": once(model, loader, fast=True)}
    for name, run in {
        "plain loop": plain_loop,
        "ignite": ignite_pass,
        "Lightning with torchmetrics": lightning_pass,
    }.items():
        contenders[name] = partial(run, model, loader)
    contenders["bare forward"] = partial(bare_forward, model, list(loader))
    race("Fashion-MNIST test set, MLP, batch 64", contenders, 5)


def other_datasets(args):
    model, loader = Classifier(), fashion_loader(args.fashion_mnist, lambda image: image.flip(2))
    contenders = {
        "torchtopk": once(model, loader),
        "plain loop": partial(plain_loop, model, loader),
        "cache=True, from the second pass": from_the_second_pass(model, loader, cache=True),
        "bare forward": partial(bare_forward, model, list(loader)),
    }
    race("Fashion-MNIST with a custom transform, MLP", contenders, 5)


def images(args):
    for count, rounds in ((200, 5), (2000, 1)):
        model, loader = NearlyFree(), jpeg_loader(args.images, count, batch_size=64)
        contenders = {
            "Validator, from the second pass": from_the_second_pass(model, loader),
            "validate": once(model, loader),
            "plain loop": partial(plain_loop, model, loader),
        }
        race(f"Loading {count:,} JPEGs, batch 64", contenders, rounds)
    loader = jpeg_loader(args.images, 128, batch_size=64)
    model = network("resnet18", loader)
    contenders = {
        "bare forward": partial(bare_forward, model, list(loader)),
        "Validator, from the second pass": from_the_second_pass(model, loader),
    }
    race("128 JPEGs, ResNet-18, batch 64", contenders, 1)


def fast(args):
    loader, ratios = jpeg_loader(args.images, 128, batch_size=64), []
    for name in NETWORKS:
        model = network(name, loader)
        contenders = {
            "fast=True": once(model, loader, fast=True),
            "Validator, from the second pass": from_the_second_pass(model, loader, fast=True),
            "plain loop": partial(plain_loop, model, loader),
        }
        ratios.append(race(f"128 JPEGs, {name}, batch 64", contenders, 1, tolerance=1e-3)["plain loop"])
    print(f"\ngeometric mean: {statistics.geometric_mean(ratios):.2f}x")


def gpu(args):
    if not torch.cuda.is_available():
        print("\ngpu: not measured, since there is no CUDA device")
        return
    model, loader = Classifier().cuda(), fashion_loader(args.fashion_mnist)
    contenders = {"torchtopk": once(model, loader), "plain loop": partial(plain_loop, model, loader)}
    race(f"Fashion-MNIST, MLP, on {torch.cuda.get_device_name()}", contenders)
    model = network("resnet50", jpeg_loader(args.images, 128, batch_size=64)).cuda()
    for workers in (0, 8):
        loader = jpeg_loader(args.images, 2000, batch_size=128, num_workers=workers, pin_memory=True)
        contenders = {
            "Validator, from the second pass": from_the_second_pass(model, loader),
            "validate": once(model, loader),
            "plain loop": partial(plain_loop, model, loader),
            "bare forward": partial(bare_forward, model, [(inputs.cuda(), labels) for inputs, labels in loader]),
        }
        race(f"2,000 JPEGs, ResNet-50, batch 128, {workers} workers", contenders, 3, tolerance=2e-3)
