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


def ours(name, data):
    found = json.loads(
        output_of(
            "-m", "torchtopk", "eval", "--model", f"timm/{name}", "--data", data, "--device", "cpu", "--json", "-"
        )
    )
    return found["accuracy"]["1"], found["accuracy"]["5"]


def theirs(script, name, data, *flags):
    common = ["--pretrained", "--device", "cpu", "--use-train-size", "--class-map", data.parent / "classes.txt"]
    found = json.loads(output_of(script, "--model", name, "--data-dir", data, *common, *flags).split("--result")[1])
    return found["top1"] / 100, found["top5"] / 100


def run(args):
    if not args.timm_validate:
        print("\ncommand: not measured; give --timm-validate")
        return
    data, name = jpeg_folder(args.images, 1000), "resnet18.a1_in1k"
    (data.parent / "classes.txt").write_text("\n".join(line[:9] for line in imagenet_lines()))
    best = "-b", "16", "-j", "1", "--channels-last"
    contenders = {
        "torchtopk eval": partial(ours, name, data),
        "validate.py, best flags": partial(theirs, args.timm_validate, name, data, *best),
    }
    race(f"The command, {name}, 1,000 JPEGs", contenders, 1, interval=0.2)
