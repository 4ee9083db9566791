"""The `torchtopk` command."""

import ctypes
import gc
import io
import os
import platform
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import torch.distributed as dist

from ..processes import rank
from ..scoring.table import printable
from .arguments import build_parser
from .commands import run_compare, run_predict
from .evaluate import run_eval
from .messages import explain
from .output import check_paths

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def program() -> int:
    """Run `main`, with the settings that only the owner of a process may choose."""
    gc.set_threshold(200_000)  # collecting during the imports, and at exit, would cost over a second
    if platform.libc_ver()[0] == "glibc":  # reuse freed activations; fresh pages are a sixth of ResNet-50's time
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    try:
        return main()
    finally:
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    args = build_parser().parse_args(arguments)
    try:
        check_paths(args)
        with _processes(args), redirect_stdout(sys.stderr):  # what a factory prints is not our output
            output = {"eval": run_eval, "predict": run_predict, "compare": run_compare}[args.command](args)
            first = rank() == 0
        if first:
            output.deliver(args.json)
            for failure in output.failures:
                print(f"torchtopk: error: {explain(failure, arguments)}", file=sys.stderr)
            for shortfall in output.shortfalls:
                print(f"torchtopk: {printable(shortfall)}", file=sys.stderr)
        return output.status
    except KeyboardInterrupt:
        print("torchtopk: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it closes the stream
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.debug:
            raise
        print(f"torchtopk: error: {explain(error, arguments)}", file=sys.stderr)
        return 1


@contextmanager
def _processes(args: Namespace) -> Iterator[None]:
    """Start and end the process group, if the command runs under torchrun."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "LOCAL_RANK" not in os.environ or dist.is_initialized():
        yield
        return
    if args.command != "eval":
        raise ValueError(f"only eval runs on several processes; run {args.command} without torchrun")
    # What the ranks exchange is on the CPU already, so gloo serves whatever the device.
    dist.init_process_group("gloo")
    try:
        yield
        # Let gloo's threads drop their last tensors. One that does so while Python is ending aborts the process.
        dist.barrier()
        time.sleep(0.1)
    finally:
        dist.destroy_process_group()
