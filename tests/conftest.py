import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from simulated_gpu import CAN_SIMULATE, DEVICES, HARDWARE, SIMULATED, device_named, marks_for, simulated_gpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def on_devices(*names):
    return [pytest.param(name, marks=marks_for(name)) for name in names]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=on_devices("cpu", *HARDWARE, *SIMULATED[:1]))
def device(request):
    """Every device that is present, and the simulated one."""
    with device_named(request.param) as device:
        yield device


@pytest.fixture(params=on_devices(*DEVICES))
def any_device(request):
    """Those of `device`, and a simulated one without float64."""
    with device_named(request.param) as device:
        yield device


@pytest.fixture(params=on_devices("cpu", *HARDWARE))
def real_device(request):
    """For a test that needs what the simulation lacks: backward, lazy modules or compiling."""
    return torch.device(request.param)


@pytest.fixture(params=on_devices(*(name for name in HARDWARE + SIMULATED if name.endswith("cuda"))))
def cuda(request):
    """A real CUDA device, or else the simulated one."""
    with device_named(request.param) as device:
        yield device


@pytest.fixture
def gpu():
    """The simulated GPU itself, for its counts."""
    if not CAN_SIMULATE:
        pytest.skip("needs a newer torch, on a machine without CUDA")
    with simulated_gpu() as gpu:
        yield gpu


@pytest.fixture
def short_passes_pay(monkeypatch):
    """Makes fast=True try to speed up passes as short as those of the tests."""
    for name in ("_FEWEST_SAMPLES", "_FEWEST_BATCHES", "_FEWEST_NUMBERS"):
        monkeypatch.setattr(f"torchtopk.loop.model.fast.{name}", 0)


@pytest.fixture(params=[one for one in ("fork", "spawn") if one in multiprocessing.get_all_start_methods()])
def start_method(request):
    """Workers are forked on Linux, and spawned on macOS and Windows."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(request.param, force=True)
    yield request.param
    multiprocessing.set_start_method(before, force=True)


def folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).resolve()


@pytest.fixture(scope="session")
def imagenet_sample():
    return folder_from("TORCHTOPK_IMAGENET_SAMPLE")


@pytest.fixture(scope="session")
def downloads():
    """For a test that downloads a pretrained model."""
    if not os.environ.get("TORCHTOPK_DOWNLOADS"):
        pytest.skip("TORCHTOPK_DOWNLOADS is not set")


@pytest.fixture(scope="session")
def fashion_mnist():
    return folder_from("TORCHTOPK_FASHION_MNIST")


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns (exit status, standard output, standard error)."""
    from torchtopk.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
