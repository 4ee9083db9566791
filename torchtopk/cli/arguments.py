"""The command line's flags."""

import argparse
import ast
from importlib import metadata
from typing import Any

from ..recipes import INTERPOLATIONS
from ..scoring.scores import KINDS
from ..sources.datasets import NAMED
from ..sources.orders import ORDERS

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
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, **_texts(summary, _EXAMPLES[name]))
        sub.add_argument("--json", metavar="FILE|-", help="write the results as JSON; - for standard output")
        sub.add_argument("--debug", action="store_true", help="show the traceback of an error")
        return sub

    evaluate = command("eval", "score a model on labelled images")
    evaluate.add_argument("checkpoints", nargs="*", metavar="CHECKPOINT", help="several give a ranked table")
    evaluate.add_argument("-k", nargs="+", type=_positive, default=[1, 5, 10], help="ranks to score (default: 1 5 10)")
    evaluate.add_argument("--predictions", metavar="FILE.csv", help="write each sample's best classes")
    evaluate.add_argument("--report", metavar="FILE.html", help="write a page of tables, plots and mistakes")
    data = evaluate.add_argument_group("data").add_argument
    kinds = f"a folder of images; {', '.join(NAMED)}; or file.py:factory"
    data("--data", action="append", required=True, metavar="PATH", help=f"{kinds}. Give it again for a second set")
    data("--root", metavar="FOLDER", help="where the named data set is")
    data("--labels", metavar="FILE", help="a table of images and labels, or ImageNet-ReaL's real.json")
    data("--label-column", metavar="NAME|NUMBER", help="its column of labels, where several could be")
    data("--class-order", choices=ORDERS, help="how labels map to outputs where there is no class list")
    data("--only-present", action="store_true", help="rank only the classes in the data, as for ImageNet-A and -R")
    data("--skip-broken", action="store_true", help="leave out and count images that cannot be read")
    _add_model_flags(evaluate)

    predict = command("predict", "name the best classes of unlabelled images")
    predict.add_argument("images", nargs="+", metavar="IMAGE|FOLDER")
    predict.add_argument("--checkpoint", metavar="FILE")
    predict.add_argument("-k", type=_positive, default=5, help="how many classes to show (default: 5)")
    predict.add_argument("--plot", metavar="FILE.png", help="draw the first 16 images with their classes")
    _add_model_flags(predict)

    compare = command("compare", "say whether two prediction files differ by more than noise")
    compare.add_argument("a", metavar="A.csv")
    compare.add_argument("b", metavar="B.csv")
    compare.add_argument("-k", type=_positive, default=1, help="the rank to compare (default: 1)")
    return parser


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model").add_argument
    model("--model", metavar="SPEC", help="a torchvision name, timm/NAME, file.py:factory or module:factory")
    model("--model-arg", action="append", type=_keyword, default=[], metavar="NAME=VALUE", help="for its constructor")
    model("--weights", metavar="NAME", help="which of torchvision's weights, such as IMAGENET1K_V1")
    model("--key", help="which weights, where a checkpoint holds several, such as model_ema")
    model("--trust", action="store_true", help="let the checkpoint run code, as a whole pickled module needs")
    model("--outputs", choices=KINDS, help="what it returns; needed for one output an image")
    model("--classes", metavar="FILE", help="the names of the model's outputs, in order")
    recipe = parser.add_argument_group("preprocessing (default: the weights' own)").add_argument
    recipe("--preprocessing", choices=["pretrained"], help="a fine-tuned checkpoint kept the pretrained recipe")
    recipe("--resize", nargs="+", type=_positive, metavar="N", help="the short side, or height and width")
    recipe("--size", type=_positive, help="the side of the square that is cut from the centre")
    recipe("--crop", type=float, help="the fraction kept: resize the short side to size/crop, then crop")
    recipe("--mean", nargs="+", type=float, help="one number or three")
    recipe("--std", nargs="+", type=float, help="one number or three")
    recipe("--interpolation", choices=INTERPOLATIONS)
    recipe("--grey", "--gray", action="store_true", default=None, help="one channel")
    recipe("--upright", action=argparse.BooleanOptionalAction, help="apply EXIF rotation")
    recipe("--value-range", nargs=2, type=float, metavar=("BLACK", "WHITE"), help="for images of more than 8 bits")
    recipe("--transform", metavar="SPEC", help="file.py:factory that returns a transform, in place of the above")
    running = parser.add_argument_group("running").add_argument
    running("--device", help="such as cpu or cuda:1 (default: the best there is)")
    running("--batch-size", type=_positive)
    running("--workers", type=int, help="processes that load images")
    running("--autocast", choices=("float16", "bfloat16"), help="run in lower precision")
    running("--fast", action=argparse.BooleanOptionalAction, help="run a self-checked quicker copy (on, on a CPU)")


def _texts(summary: str, examples: str) -> dict[str, Any]:
    formatter = argparse.RawDescriptionHelpFormatter
    return {"description": summary, "epilog": f"examples:\n{examples}", "formatter_class": formatter}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"torchtopk {metadata.version('torchtopk')}")
        parser.exit()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _keyword(text: str) -> tuple[str, Any]:
    """The value is a Python literal, or else text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value
