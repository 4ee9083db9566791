"""Training must not notice."""

import copy
import random
import signal
import sys
import types
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import Pairs, noisy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from torchtopk import Validator, validate

pytestmark = pytest.mark.usefixtures("short_passes_pay")

BATCHES = [noisy(8, 4, seed) for seed in range(2)]
SHARED_RNG = np.random.default_rng(0)


class LoRA(nn.Linear):
    """Merges its adapter into its weight in eval mode."""

    def __init__(self, through_data=True):
        super().__init__(4, 4)
        self.adapter, self.merged, self.through_data = nn.Parameter(torch.randn(4, 4) * 30), False, through_data

    def train(self, mode=True):
        super().train(mode)
        if self.merged == mode:
            with torch.no_grad():
                if self.through_data:
                    self.weight.data += self.adapter * (-1 if mode else 1)
                else:
                    self.weight += self.adapter * (-1 if mode else 1)
            self.merged = not mode
        return self

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


def modes(model):
    return [module.training for module in model.modules()]


def same_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    return True


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("training", [True, False])
def test_every_module_gets_its_own_mode_back(device, failure, training):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device).train(training)
    model[1].eval()
    before, state, seen = modes(model), torch.get_rng_state(), []

    def forward(model, batch):
        seen.append((any(modes(model)), torch.is_grad_enabled(), torch.rand(1)))
        if failure:
            raise failure
        return model(batch[0]), batch[1]

    with pytest.raises(failure) if failure else nullcontext():
        validate(model, BATCHES, forward=forward)
    assert seen[0][:2] == (False, False) and modes(model) == before
    assert torch.is_grad_enabled() and torch.is_autocast_cache_enabled() and torch.equal(torch.get_rng_state(), state)


def test_random_trees_with_shared_and_merging_modules_come_back_bit_for_bit(device):
    for seed in range(150):
        rng = random.Random(seed)
        nodes = [LoRA(rng.random() < 0.5) for _ in range(3)] + [nn.Dropout(), nn.BatchNorm1d(4)]
        for _ in range(4):
            nodes.append(nn.Sequential(*rng.choices(nodes, k=2)))
        model = nodes[-1].to(device)
        for node in rng.choices(nodes, k=4):
            node.train(rng.random() < 0.5)
        if seed % 5 == 0:
            nodes[0].training = False  # by hand, so its adapter is not merged
        before, state = (modes(model), [node.merged for node in nodes[:3]]), copy.deepcopy(model.state_dict())
        validate(model, BATCHES)
        assert (modes(model), [node.merged for node in nodes[:3]]) == before and same_state(model, state)


@pytest.mark.parametrize("through_data", [True, False])
def test_a_train_hook_runs_both_ways_without_upsetting_a_pending_backward(real_device, through_data):
    model, merged = LoRA(through_data).to(real_device), []
    loss = model(torch.randn(2, 4, device=real_device, requires_grad=True)).sum()
    model.register_forward_hook(lambda module, *_: merged.append(module.merged))
    result = validate(model, BATCHES)
    loss.backward()
    assert merged == [True, True] and not model.merged and model.adapter.grad.any()
    assert result.loss == validate(copy.deepcopy(model).eval(), BATCHES).loss


def test_a_hook_that_freezes_weights_leaves_them_as_they_were():
    class Freezing(nn.Linear):
        def train(self, mode=True):
            self.weight.requires_grad = False
            self.bias.requires_grad_(False)
            return super().train(mode)

    model = Freezing(4, 4)
    validate(model, BATCHES)
    assert model.weight.requires_grad and model.bias.requires_grad


def test_every_source_of_randomness_is_put_back(device):
    closed_over = random.Random(1)

    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator, self.legacy = torch.Generator().manual_seed(1), np.random.RandomState(1)

        def forward(self, x):
            return x + torch.rand_like(x) + torch.rand(1, generator=self.generator).item() + self.legacy.randn()

    def augment(x):
        return x + random.gauss(0, 1) + np.random.randn() + SHARED_RNG.random() + closed_over.random()

    model, data = Noise(), Pairs(*noisy(20), augment)
    sampler = RandomSampler(data, generator=torch.Generator().manual_seed(2))
    loader = DataLoader(data, 8, sampler=sampler, generator=torch.Generator().manual_seed(3))

    def states():
        generators = torch.default_generator, model.generator, sampler.generator, loader.generator
        on_device = torch.get_device_module(device).get_rng_state() if device.type != "cpu" else torch.empty(0)
        return [
            *(one.get_state().tolist() for one in generators),
            *(repr(one.get_state()[1:]) + repr(one.get_state()[1].tolist()) for one in (np.random, model.legacy)),
            *(on_device.tolist(), random.getstate(), closed_over.getstate(), SHARED_RNG.bit_generator.state),
        ]

    before = states()
    validate(model, loader, device=device)
    assert states() == before


@pytest.mark.parametrize("outer", [torch.enable_grad, torch.inference_mode])
def test_cached_tensors_and_lazy_modules_go_on_training(real_device, outer):
    class Caching(nn.Module):
        scale = None

        def forward(self, x):
            self.scale = torch.full_like(x[0], 2) if self.scale is None else self.scale
            return x * self.scale

    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), Caching()).to(real_device)
    with outer():
        validate(model, BATCHES)
    model(torch.randn(3, 4, device=real_device)).square().sum().backward()
    assert model[0].weight.grad.any()


def test_buffers_are_put_back_without_upsetting_a_pending_backward(real_device):
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(4))
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def forward(self, x):
            self.scale.add_(1)
            self.calls = self.calls + 1
            return x * self.scale

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Observer()).to(real_device)
    loss = model(torch.randn(3, 4, device=real_device)).sum()
    state, scale = copy.deepcopy(model.state_dict()), model[2].scale
    validate(model, BATCHES)
    loss.backward()
    assert same_state(model, state) and model[2].scale is scale and model[2].calls == 1


def test_weights_in_buffers_keep_their_address_and_are_not_copied_on_the_device(gpu):
    model, addresses = nn.Identity(), []
    model.register_buffer("packed", torch.ones(1 << 20, dtype=torch.uint8, device="cuda"))

    def forward(model, batch):
        addresses.append(model.packed.add_(1).data_ptr())
        assert gpu.allocated < 1.5 * (1 << 20)
        return batch

    validate(model, BATCHES[:1], forward=forward)
    assert addresses == [model.packed.data_ptr()] and (model.packed.cpu() == 1).all()


def test_real_quantisation_observers_are_put_back():
    from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver

    model = nn.Sequential(FakeQuantize(), PerChannelMinMaxObserver(ch_axis=1))
    state = copy.deepcopy(model.state_dict())
    validate(model, BATCHES)
    assert same_state(model, state)


def test_a_table_that_grows_in_forward_stays_in_step_with_its_length():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 1
            self.register_buffer("table", torch.arange(1))

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x))
            return x + self.table[: len(x), None]

    model = Table()
    validate(model, BATCHES)
    assert model.length == len(model.table) == 1


def test_an_embedding_with_max_norm_is_put_back(device):
    model = nn.Embedding(5, 4, max_norm=0.1).to(device)
    state = copy.deepcopy(model.state_dict())
    validate(model, [(torch.arange(4), torch.arange(4))])
    assert same_state(model, state)


def test_inside_an_autocast_block(real_device):
    model, inputs = nn.Linear(4, 4).to(real_device), torch.randn(3, 4, device=real_device)
    with torch.autocast(real_device.type, torch.bfloat16):
        validate(model, BATCHES)
        model(inputs).sum().backward()
        assert model.weight.grad.any()  # no cast without a gradient was left behind
        model.weight.data.mul_(-3)
        inside = validate(model, BATCHES)
    assert inside.loss == validate(model, BATCHES, autocast=torch.bfloat16).loss != validate(model, BATCHES).loss


def test_a_generator_named_by_a_helper_method_and_a_parameter_as_a_buffer():
    class Model(nn.Module):
        def noise(self):
            return SHARED_RNG.random()

        def forward(self, x):
            return x + self.noise()

    model, before = Model(), SHARED_RNG.bit_generator.state
    model.register_buffer("mean", nn.Parameter(torch.ones(1), requires_grad=False))
    validate(model, BATCHES)
    assert SHARED_RNG.bit_generator.state == before and not list(model.parameters())


HELPER = sys.modules["a_helper"] = types.ModuleType("a_helper")
exec("import random\nrng, other = random.Random(0), random.Random(0)\ndef draw(): return other.random()", vars(HELPER))
draw = HELPER.draw


@dataclass(slots=True)
class Noise:
    rng: random.Random


def test_generators_in_a_class_attribute_in_slots_and_in_a_helper_module():
    class Base(Pairs):
        rng = random.Random(0)

    class Data(Base):
        def __getitem__(self, index):
            return torch.tensor([self.rng.random(), self.noise.rng.random(), HELPER.rng.random(), draw()]), 0

    data = Data(*noisy(4))
    data.noise = Noise(random.Random(0))
    validate(nn.Identity(), data)
    generators = Base.rng, data.noise.rng, HELPER.rng, HELPER.other
    assert [one.getstate() == random.Random(0).getstate() for one in generators] == [True] * 4


def test_nested_records_are_not_searched_for_generators():
    looked_at = []

    class Frame:
        def __getattribute__(self, name):
            looked_at.append(name)
            return object.__getattribute__(self, name)

    data = Pairs(*noisy(4))
    data.index = {kind: {video: [Frame() for _ in range(30)] for video in range(30)} for kind in range(30)}
    validate(nn.Identity(), data)
    assert len(looked_at) < 1000


def test_gradients_are_put_back_after_a_forward_that_calls_backward(real_device):
    def adversarial(model, batch):
        with torch.enable_grad():
            inputs = batch[0].clone().requires_grad_()
            nn.functional.cross_entropy(model(inputs), batch[1]).backward()
        return model(inputs + 0.1 * inputs.grad.sign()), batch[1]

    model = nn.Linear(4, 4).to(real_device)
    model.weight.grad = gradient = torch.ones_like(model.weight)
    validate(model, BATCHES, forward=adversarial)
    assert model.weight.grad is gradient and (gradient == 1).all() and model.bias.grad is None


def test_batch_norms_statistics_keep_their_address_and_their_values(device):
    model, addresses = nn.BatchNorm1d(4).to(device), []
    state = copy.deepcopy(model.state_dict())

    def in_training_mode(model, batch):
        addresses.append(model.running_mean.data_ptr())
        return model.train()(batch[0]), batch[1]

    validate(model, BATCHES, forward=in_training_mode)
    assert set(addresses) == {model.running_mean.data_ptr()} and same_state(model, state)


@pytest.mark.hardware
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_compiled_model_records_no_more_cuda_graphs():
    from torch._inductor.cudagraph_trees import get_container

    model = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda(), mode="reduce-overhead")
    recorded = []
    for _ in range(6):
        validate(model, BATCHES)
        recorded.append(get_container(0).tree_manager.new_graph_id().id)
    assert recorded[-1] - recorded[-3] == 2  # just the two ids that were asked for


class Signalling(nn.Dropout):
    """Sends a signal to its own process while its mode is being set."""

    def train(self, mode=True):
        if mode == self.on_mode:
            signal.raise_signal(self.number)
        return super().train(mode)


def fail(number, frame):
    raise KeyboardInterrupt


@pytest.mark.parametrize("on_mode", [False, True])
@pytest.mark.parametrize("name", [name for name in ("SIGINT", "SIGCHLD") if hasattr(signal, name)])
def test_a_signal_waits_until_everything_is_put_back(name, on_mode):
    model = nn.Sequential(Signalling(), nn.BatchNorm1d(4))
    model[0].number, model[0].on_mode = getattr(signal, name), on_mode
    state, before = torch.get_rng_state(), signal.signal(model[0].number, fail)
    try:
        with pytest.raises(KeyboardInterrupt):
            validate(model, DataLoader(Pairs(*noisy(8, 4)), 4, shuffle=True))
        assert signal.getsignal(model[0].number) is fail
    finally:
        signal.signal(model[0].number, before)
    assert all(modes(model)) and torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), state)


def test_ctrl_c_stops_a_pass_at_once():
    batches = []

    def forward(model, batch):
        batches.append(batch)
        signal.raise_signal(signal.SIGINT)
        return batch

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        validate(nn.Identity(), BATCHES, forward=forward)
    signal.signal(signal.SIGINT, before)
    assert len(batches) == 1


class InPlace:
    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(torch.eye(20), range(20), strict=True)


@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_the_epoch_of_the_same_loader_goes_on(start_method, kind):
    sampler, seen = InPlace(), []
    sampler.order = list(range(20))
    loader = DataLoader(Pairs(torch.eye(20), range(20)), 2, sampler=sampler)
    if kind == "stream":
        loader = DataLoader(Stream(), 2, num_workers=1, persistent_workers=True)
    for _, labels in loader:
        seen += labels.tolist()
        assert validate(nn.Identity(), loader).count == 20
    assert sorted(seen) == list(range(20))


def augment(x):
    return x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand())


@pytest.mark.filterwarnings("ignore:the validation data differs")
@pytest.mark.parametrize("options", [{}, {"fast": True}, {"cache": True}, {"autocast": torch.bfloat16}])
def test_training_ends_in_the_same_weights(real_device, options):
    assert_training_does_not_notice(real_device, 0, options)


def test_training_on_the_same_workers_ends_in_the_same_weights(real_device, start_method):
    assert_training_does_not_notice(real_device, 1, {})


def assert_training_does_not_notice(device, workers, options):
    def train(validating):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        layers = nn.Unflatten(1, (4, 1, 1)), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), LoRA()
        model = nn.Sequential(*layers).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        # The very loader that training is half-way through.
        data = Pairs(*noisy(60, 4), augment)
        loader = DataLoader(data, 10, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
        validator = Validator(model, loader, every=4, **options)
        for _ in range(2):
            for inputs, labels in loader:
                outputs = model(inputs.to(device))
                if validating:
                    validator.track(outputs, labels)
                    validator.step()
                optimizer.zero_grad()
                nn.functional.cross_entropy(outputs, labels.to(device)).backward()
                optimizer.step()
        assert len(validator.history) == 3 * validating
        return model

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert same_state(train(True), train(False).state_dict())
