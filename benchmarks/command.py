"""Row E: the whole process, against timm's validate.py."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torchtopk
from torchtopk.sources.classes import imagenet_lines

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


def row_e(args):
    if not (args.images and args.timm_validate):
        return print("\nE: not measured; give --images and --timm-validate")
    images, ids = torchtopk.ImageSet(args.images), [line[:9] for line in imagenet_lines()]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "val")
        for number in range(1000):
            link = data / ids[images.targets[number % len(images)]] / f"{number}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(images.paths[number % len(images)]).resolve())
        Path(folder, "classes.txt").write_text("\n".join(ids))
        for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
            timm = partial(theirs, args.timm_validate, name, data)
            best = "-b", "16", "-j", "1", "--channels-last"
            contenders = {
                "torchtopk eval": partial(ours, name, data),
                "validate.py": timm,
                " ".join(best): partial(timm, *best),
            }
            race(f"E. {name}, 1,000 JPEGs", contenders, 3, interval=0.2)
    return None
