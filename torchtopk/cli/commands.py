"""`torchtopk predict` and `torchtopk compare`."""

import math
import shlex
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from .. import predict
from ..files import replacing
from ..scoring.comparison import compare
from ..scoring.result import JSON_FORMAT
from ..scoring.table import printable
from ..sources.images.image_files import ImageFiles
from ..sources.predictions import read_predictions
from ..views.gallery import plot_predictions
from ..views.names import Names
from ..views.predictions import write_predictions
from ..views.tables import format_about, format_predictions
from .output import Output
from .subject import Subject

_PLOTTED = 16
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".tar", ".safetensors")


def run_predict(args: Namespace) -> Output:
    kind = Path(args.plot).suffix[1:].lower() if args.plot else "png"
    if kind not in ("png", "pdf", "svg"):
        raise ValueError(f"--plot must end in .png, .pdf or .svg, got {args.plot}")
    paths = ImageFiles(args.images).paths  # a mistyped name should not wait for the model
    subject = Subject(args, args.checkpoint)
    transform = subject.transform()
    images = ImageFiles(paths, transform, **subject.reading)
    listed = subject.model.known_classes.fitted(subject.model.count_image_outputs(transform)).names or None
    found = predict(subject.module, subject.loader(images), k=args.k, **subject.options)
    subject.note_images(images)
    print(format_about(subject.about), end="\n\n", file=sys.stderr)

    def write() -> None:
        if args.predictions:
            write_predictions(found, args.predictions, classes=listed)
        if args.plot:
            figure = plot_predictions(found, images, classes=listed, count=_PLOTTED)
            with replacing(args.plot, "wb") as file:
                figure.savefig(file, format=kind)

    names = Names(listed)
    rows = [
        {
            "path": path,
            "classes": best,
            "names": [names[one] for one in best],
            "probabilities": [None if math.isnan(chance) else chance for chance in chances],
        }
        for path, best, chances in zip(images.paths, found.classes.tolist(), found.probabilities.tolist(), strict=True)
    ]
    document = {"format": JSON_FORMAT, "about": subject.about, "predictions": rows}
    return Output(format_predictions(found, images.paths, listed), document, write)


def run_compare(args: Namespace) -> Output:
    for path in (args.a, args.b):
        if Path(path).is_dir() or Path(path).suffix.lower() in _CHECKPOINT_SUFFIXES:
            raise ValueError(
                f"compare takes two files of predictions, and {path} is none. To compare checkpoints, run:\n\n"
                f"  torchtopk eval {shlex.join([args.a, args.b])} --model NAME --data FOLDER\n\n"
                "or run eval on each with --predictions FILE.csv, and compare those files"
            )
    comparison = compare(read_predictions(args.a), read_predictions(args.b), args.k)
    return Output(
        f"A: {printable(args.a)}\nB: {printable(args.b)}\n{comparison}", {"format": JSON_FORMAT, **asdict(comparison)}
    )
