"""The command as a whole process, against timm's validate.py."""

import json
import subprocess
import sys
from functools import partial

from torchtopk.sources.labels.class_list import imagenet_lines

from .data import jpeg_folder
from .timing import race


def output_of(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def ours(model, data, *flags):
    common = ["--device", "cpu", "--json", "-"]
    found = json.loads(output_of("-m", "torchtopk", "eval", "--model", model, "--data", data, *common, *flags))
    return found["accuracy"]["1"], found["accuracy"]["5"]


def theirs(script, name, data, *flags):
    common = ["--pretrained", "--device", "cpu", "--use-train-size", "--class-map", data.parent / "classes.txt"]
    found = json.loads(output_of(script, "--model", name, "--data-dir", data, *common, *flags).split("--result")[1])
    return found["top1"] / 100, found["top5"] / 100


def run(args):
    if not args.timm_validate:
        print("\ncommand: not measured; give --timm-validate")
        return
    for name, count in (("resnet18.a1_in1k", 1000), ("resnet18.a1_in1k", 200)):
        data = jpeg_folder(args.images, count)
        (data.parent / "classes.txt").write_text("\n".join(line[:9] for line in imagenet_lines()))
        best = "-b", "16", "-j", "1", "--channels-last"
        contenders = {
            "torchtopk eval": partial(ours, f"timm/{name}", data),
            "validate.py, best flags": partial(theirs, args.timm_validate, name, data, *best),
        }
        race(f"The command, {name}, {count:,} JPEGs", contenders, 1, interval=0.2)

    run_vit = partial(ours, "google/vit-base-patch16-224", jpeg_folder(args.images, 100))
    contenders = {"torchtopk eval": run_vit, "with --no-fast": partial(run_vit, "--no-fast")}
    race("The command, ViT-B, 100 JPEGs", contenders, 1, interval=0.2)
