"""The `torchtopk` command."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch.distributed as dist

from ..loop import ranks
from ..views.files import check_writable, replacing
from .arguments import build_parser
from .commands import run_compare, run_predict
from .evaluate import run_eval

_OUTPUTS = ("json", "predictions", "report", "plot")
_INPUTS = ("checkpoint", "labels", "classes", "a", "b")


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(arguments)
    try:
        _check_outputs(args)
        with _processes(args), redirect_stdout(sys.stderr):  # what a factory prints is not our output
            text, data = {"eval": run_eval, "predict": run_predict, "compare": run_compare}[args.command](args)
            first = ranks.rank() == 0
        if first:
            document = json.dumps(data, indent=2, allow_nan=False)
            print(document if args.json == "-" else text, flush=True)
            if args.json not in (None, "-"):
                with replacing(args.json) as file:
                    file.write(document + "\n")
        return 0
    except KeyboardInterrupt:
        print("torchtopk: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it closes the stream
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.debug:
            raise
        print(f"torchtopk: error: {_message(error)}", file=sys.stderr)
        return 1


def _message(error: Exception) -> str:
    text = str(error).strip()
    if "Original Traceback" in text:  # from a DataLoader's worker; the cause is the last line
        return text.splitlines()[-1].removeprefix("ValueError: ")
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | ImportError):
        return text
    return f"{type(error).__name__}: {text} (--debug shows where)"


def _check_outputs(args: Namespace) -> None:
    inputs = [
        *(getattr(args, name, None) for name in _INPUTS),
        *getattr(args, "checkpoints", ()),
        *getattr(args, "images", ()),
    ]
    taken = {Path(path).resolve() for path in inputs if path}
    for name in _OUTPUTS:
        if (path := getattr(args, name, None)) is None or (name, path) == ("json", "-"):
            continue
        if path == "-":
            raise ValueError(f"--{name} needs a file; only --json can go to standard output")
        if Path(path).resolve() in taken:
            raise ValueError(f"--{name} {path} would overwrite another file of this command")
        taken.add(Path(path).resolve())
        if os.environ.get("RANK", "0") == "0":
            check_writable(path)


@contextmanager
def _processes(args: Namespace) -> Iterator[None]:
    """Under torchrun, the command is the program that owns the process group."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "LOCAL_RANK" not in os.environ or dist.is_initialized():
        yield
        return
    if args.command != "eval":
        raise ValueError(f"only eval runs on several processes; run {args.command} without torchrun")
    # What the ranks exchange is on the CPU already, so gloo serves whatever the device.
    dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
