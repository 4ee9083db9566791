import argparse
import logging
import os
import platform
import warnings
from pathlib import Path

import torch

from . import command, features, leaks, other_jobs, own_metrics, passes, scoring, text

BENCHMARKS = {
    "arrays": passes.arrays,
    "other-datasets": passes.other_datasets,
    "images": passes.images,
    "fast": passes.fast,
    "text": text.run,
    "scoring": scoring.run,
    "metrics": own_metrics.run,
    "other-jobs": other_jobs.run,
    "command": command.run,
    "leaks": leaks.run,
    "features": features.run,
    "gpu": passes.gpu,
}

parser = argparse.ArgumentParser("python -m benchmarks", description="Times torchtopk and its peers, in turn.")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
parser.add_argument("--fashion-mnist", type=Path, default=os.environ.get("TORCHTOPK_FASHION_MNIST"), help="its folder")
parser.add_argument("--images", type=Path, default=os.environ.get("TORCHTOPK_IMAGENET_SAMPLE"), help="ImageNet JPEGs")
parser.add_argument("--timm-validate", type=Path, help="validate.py from a checkout of timm, the command's peer")
args = parser.parse_args()
unknown = set(args.names) - set(BENCHMARKS)
if unknown:
    parser.error(f"no such benchmark: {', '.join(unknown)}")

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
print(f"torch {torch.__version__}, Python {platform.python_version()}, {torch.get_num_threads()} threads")
for name in args.names or BENCHMARKS:
    torch.manual_seed(0)
    BENCHMARKS[name](args)
