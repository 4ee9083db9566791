import argparse
import logging
import os
import platform
import warnings
from pathlib import Path

import torch

from . import command, passes, tally, wide

ROWS = {"A": passes.row_a, "B": passes.rows_b_and_c, "D": tally.row_d, "E": command.row_e, "F": passes.row_f}
ROWS["wide"] = wide.run

parser = argparse.ArgumentParser("python -m benchmarks", description="Times torchtopk and its peers, interleaved.")
parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)} (default: all; B includes C)")
parser.add_argument(
    "--fashion-mnist",
    type=Path,
    default=os.environ.get("TORCHTOPK_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"),
    help="a folder of the four idx.gz files",
)
parser.add_argument("--images", type=Path, default=os.environ.get("TORCHTOPK_IMAGENET_SAMPLE"), help="ImageNet JPEGs")
parser.add_argument("--timm-validate", type=Path, help="validate.py from a checkout of timm, the peer of row E")
args = parser.parse_args()
if unknown := set(args.rows) - set(ROWS):
    parser.error(f"no such row: {', '.join(unknown)}")

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
print(f"torch {torch.__version__}, Python {platform.python_version()}, {torch.get_num_threads()} threads")
for row in args.rows or ROWS:
    torch.manual_seed(0)
    ROWS[row](args)
