import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[*DEVICES, "cpu-as-device"])
def scoring_device(request, monkeypatch):
    """Every device present, and the CPU made to take the path of a device that cannot be read."""
    if request.param == "cpu-as-device":
        for module in ("ranking", "scores", "inputs"):
            monkeypatch.setattr(f"torchtopk.scoring.{module}.can_read", lambda tensor: False)
    return torch.device(request.param.partition("-")[0])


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
