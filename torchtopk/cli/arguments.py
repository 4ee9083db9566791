"""The command line's flags."""

import argparse
import ast
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import __version__
from ..recipes import INTERPOLATIONS
from ..scoring.scores import KINDS
from ..sources.images.builtin import NAMED
from ..sources.labels.class_order import ORDERS
from .thresholds import read_threshold

_EXAMPLES = {
    "eval": """\
  torchtopk eval --model timm/resnet18.a1_in1k --data imagenet/val
  torchtopk eval best.pt --model resnet18 --data val --report report.html
  torchtopk eval runs/*.pt --model resnet18 --data photos --labels labels.csv
  torchtopk eval best.pt --model net.py:build --model-arg width=64 \\
      --data cifar10 --root data --size 32 --mean 0.5 --std 0.5""",
    "predict": """\
  torchtopk predict cat.jpg --model timm/resnet50.a1_in1k
  torchtopk predict photos --model resnet18 --checkpoint best.pt --plot top.png""",
    "compare": """\
  torchtopk eval a.pt --model resnet18 --data val --predictions a.csv
  torchtopk eval b.pt --model resnet18 --data val --predictions b.csv
  torchtopk compare a.csv b.csv""",
}


def build_parser() -> argparse.ArgumentParser:
    examples = "\n".join(text.splitlines()[-1 if name == "compare" else 0] for name, text in _EXAMPLES.items())
    parser = argparse.ArgumentParser("torchtopk", **_texts("Top-k accuracy of image classifiers.", examples))
    parser.add_argument("--version", action="version", version=f"torchtopk {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_eval(_command(commands, "eval", "[CHECKPOINT ...] --data PATH", "score a model on labelled images"))
    _add_predict(_command(commands, "predict", "IMAGE|FOLDER ...", "name the best classes of unlabelled images"))
    _add_compare(
        _command(commands, "compare", "A.csv B.csv", "say whether two prediction files differ by more than noise")
    )
    return parser


def _command(commands: Any, name: str, usage: str, summary: str) -> argparse.ArgumentParser:
    texts = _texts(summary, _EXAMPLES[name])
    return commands.add_parser(name, help=summary, usage=f"torchtopk {name} {usage} [options]", **texts)


def _add_eval(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoints", nargs="*", metavar="CHECKPOINT", help="several give a ranked table")
    data = parser.add_argument_group("data").add_argument
    data("--data", action="append", required=True, metavar="PATH", help="folder, zip, tar, parquet, name or factory")
    data("--train", metavar="PATH", help="the training images, in which to look for leaks")
    data("--root", metavar="FOLDER", help=f"for {', '.join(NAMED)}")
    data("--labels", metavar="FILE", help="a table of images and labels")
    data("--label-column", metavar="NAME", help="its column of labels, by name or number")
    data("--class-order", choices=ORDERS, metavar="ORDER", help=f"with no class list: {', '.join(ORDERS)}")
    data("--only-present", action="store_true", help="rank only the classes in the data")
    data("--skip-broken", action="store_true", help="leave out images that cannot be read")
    _add_model_flags(parser)
    results = _add_result_flags(parser)
    results("-k", nargs="+", type=_positive, default=[1, 5, 10], help="ranks to score (default: 1 5 10)")
    results("--predictions", metavar="FILE.csv", help="write each sample's best classes")
    results("--report", metavar="FILE.html", help="write a page of findings and mistakes")
    results("--group-by", metavar="COLUMN", help="figures and intervals by a column of the label file")
    results(
        "--fail-under",
        action="append",
        type=read_threshold,
        default=[],
        metavar="top1=0.9",
        help="exit with 3 below this",
    )


def _add_predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE|FOLDER")
    parser.add_argument("--checkpoint", metavar="FILE")
    _add_model_flags(parser)
    results = _add_result_flags(parser)
    results("-k", type=_positive, default=5, help="how many classes to show (default: 5)")
    results("--predictions", metavar="FILE.csv", help="write each image's best classes")
    results("--plot", metavar="FILE.png", help="draw the first 16 images with their classes")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A.csv")
    parser.add_argument("b", metavar="B.csv")
    _add_result_flags(parser)("-k", type=_positive, default=1, help="the rank to compare (default: 1)")


def _add_result_flags(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    results = parser.add_argument_group("results").add_argument
    results("--json", metavar="FILE", help="write them as JSON; - for standard output")
    results("--debug", action="store_true", help="show the traceback of an error")
    return results


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model").add_argument
    model("--model", metavar="SPEC", help="resnet18, timm/NAME, OWNER/NAME or file.py:factory")
    model("--model-arg", action="append", type=_keyword, default=[], metavar="NAME=VALUE", help="for its constructor")
    model("--weights", metavar="NAME", help="which of torchvision's weights")
    model("--key", help="which of the checkpoint's weights")
    model("--trust", action="store_true", help="let the checkpoint run code")
    model("--outputs", choices=KINDS, metavar="KIND", help=f"what it returns: {', '.join(KINDS)}")
    model("--classes", metavar="FILE", help="the names of its outputs, in order")
    recipe = parser.add_argument_group("preprocessing (default: the weights' own)").add_argument
    recipe(
        "--preprocessing", choices=["pretrained"], metavar="pretrained", help="fine-tuning kept the pretrained recipe"
    )
    recipe("--resize", nargs="+", type=_positive, metavar="N", help="the short side, or height and width")
    recipe("--size", type=_positive, metavar="N", help="the square that is cut from the centre")
    recipe("--crop", type=float, metavar="FRACTION", help="resize the short side to size/crop")
    recipe("--mean", nargs="+", type=float, metavar="X", help="one number or three")
    recipe("--std", nargs="+", type=float, metavar="X", help="one number or three")
    recipe("--interpolation", choices=INTERPOLATIONS, metavar="KIND", help=", ".join(INTERPOLATIONS))
    recipe("--grey", "--gray", action="store_true", default=None, help="one channel")
    recipe("--upright", action=argparse.BooleanOptionalAction, help="apply EXIF rotation")
    recipe("--value-range", nargs=2, type=float, metavar=("LOW", "HIGH"), help="for images of more than 8 bits")
    recipe("--transform", metavar="SPEC", help="file.py:factory, in place of the above")
    running = parser.add_argument_group("running").add_argument
    running("--device", help="such as cpu or cuda:1 (default: the best)")
    running("--batch-size", type=_positive, metavar="N", help="images at a time")
    running("--workers", type=int, metavar="N", help="processes that load images")
    running("--autocast", choices=("float16", "bfloat16"), metavar="DTYPE", help="float16 or bfloat16")
    running("--fast", action=argparse.BooleanOptionalAction, help="run a checked, quicker copy (on, on a CPU)")


def _texts(summary: str, examples: str) -> dict[str, Any]:
    formatter = partial(argparse.RawDescriptionHelpFormatter, max_help_position=32, width=90)
    return {"description": summary, "epilog": f"examples:\n{examples}", "formatter_class": formatter}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _keyword(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE, where the value is a Python literal or else text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value
