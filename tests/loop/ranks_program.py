"""Run by test_distributed.py on each rank. Stores what every scenario returned, or its error."""

import copy
import os
import re
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torcheval.metrics
import torchmetrics
from support import Pairs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset
from tqdm import tqdm

from torchtopk import Validator, next_token, validate

COLLECTIVES = "all_gather", "all_reduce", "broadcast", "barrier", "all_gather_object", "broadcast_object_list"


def data(size):
    generator = torch.Generator().manual_seed(size)
    return TensorDataset(torch.randn(size, 6, generator=generator), torch.randint(6, (size,), generator=generator))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 6))


def sharded(dataset, batch=2, drop_last=False, **options):
    return DataLoader(dataset, batch, sampler=DistributedSampler(dataset, **options), drop_last=drop_last)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __iter__(self):
        return iter(self.samples)


class OwnIterator(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.own = super().__iter__()

    def __iter__(self):
        return self.own


class Wrapper:
    def __init__(self, loader, arrange=iter):
        self.loader, self.arrange = loader, arrange

    def __iter__(self):
        return self.arrange(self.loader)


def measured(criterion, rank, world):
    """A binary pass with its criterion, and a Validator's figure for the tracked batches."""
    inputs, labels = data(11).tensors
    validator = Validator(nn.Identity(), sharded(TensorDataset(inputs[:, :2], labels % 2)), criterion=criterion)
    validator.track(inputs[rank::world, :2], labels[rank::world] % 2)
    return validator.run(), validator.best["train_criterion"]


WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))


def count_collectives(action):
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in COLLECTIVES}
    with mock.patch.multiple(dist, **spies):
        return action(), {name: spy.call_count for name, spy in spies.items() if spy.called}


def wrap(model, kind, device):
    if kind == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if kind == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        policy = ModuleWrapPolicy([nn.Linear])
        return FullyShardedDataParallel(model, device_id=device, auto_wrap_policy=policy, use_orig_params=True)
    model = DistributedDataParallel(model)
    return torch.compile(model, backend="eager") if kind == "compiled" else model


def adversarial(model, batch):
    with torch.enable_grad():
        model(batch[0]).sum().backward()
    return model(batch[0]), batch[1]


def train(kind, size, device):
    """The final state, and each pass's result beside that of a plain copy of rank 0's model."""
    model = wrap(network().to(device), kind, device)
    optimizer, passes = torch.optim.SGD(model.parameters(), 0.1), []
    options = {"forward": adversarial if kind == "ddp" else None, "save_best": f"{sys.argv[1]}/{kind}{size}.pt"}
    validator = Validator(model, sharded(data(size or 1)), every=2, **options)
    torch.manual_seed(dist.get_rank())

    def state():
        whole = (one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.state_dict().values())
        return [tensor.cpu().clone() for tensor in whole]

    for _ in range(5):
        optimizer.zero_grad()
        outputs, labels = model(torch.randn(4, 6).to(device)), torch.randint(6, (4,)).to(device)
        nn.functional.cross_entropy(outputs, labels).backward()
        if size:
            validator.track(outputs, labels)
            if result := validator.step():
                passes.append((result, state()))
        optimizer.step()
    return state(), passes, validator.history, torch.load(options["save_best"])["model"] if size else None


def saved_alone(name, distributed):
    """Each rank trains a model of its own, whose bias is its rank. Returns the bias in each file of the folder."""
    model, folder = nn.Linear(6, 6), Path(sys.argv[1], f"alone {name[:4]} {distributed}")
    nn.init.constant_(model.bias, dist.get_rank())
    options = {"save_best": folder / name, "distributed": distributed, "monitor": lambda _: len(validator.history)}
    validator = Validator(model, data(5), **options)
    for _ in range(2):
        dist.barrier()
        validator.run()
    dist.barrier()
    return {path.name: torch.load(path)["model"]["bias"][0].item() for path in folder.iterdir()}


def failing(fault, kind, device):
    last = dist.get_rank() == dist.get_world_size() - 1

    class Faulty(TensorDataset):
        def __getitem__(self, index):
            if last and fault == "load":
                raise OSError("disk on fire")
            return self.tensors[0][index], 77 if last else 0

    return validate(wrap(network().to(device), kind, device), sharded(Faulty(*data(11).tensors)))


@contextmanager
def failing_context(moment):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    if is_last and moment == "entering":
        raise MemoryError("no room")
    yield
    if is_last:
        raise MemoryError("no room")


class Augmented(Stream):
    def __iter__(self):
        return ((inputs + torch.randn(6), label) for inputs, label in self.samples)


def accelerated(dataset, shuffle=False, drop_last=False, around=None, max_batches=None, **settings):
    from accelerate import Accelerator, DataLoaderConfiguration

    torch.manual_seed(dist.get_rank())
    accelerator = Accelerator(cpu=dist.get_backend() == "gloo", dataloader_config=DataLoaderConfiguration(**settings))
    loader = accelerator.prepare(DataLoader(dataset, 6, shuffle=shuffle, drop_last=drop_last))
    return validate(nn.Identity(), around(loader) if around else loader, max_batches=max_batches)


def shares_of_a_stream(**settings):
    """The result, and how many samples this rank's model saw."""
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=dist.get_backend() == "gloo", dataloader_config=DataLoaderConfiguration(**settings))
    model, sizes = nn.Identity(), []
    model.register_forward_hook(lambda module, inputs, outputs: sizes.append(len(outputs)))
    return validate(model, accelerator.prepare(DataLoader(Stream(data(50)), 4))), sum(sizes)


def hub_stream(shards):
    import datasets

    inputs, labels = data(50).tensors
    table = datasets.Dataset.from_dict({"x": inputs.tolist(), "label": labels.tolist()})
    return table.to_iterable_dataset(shards).with_format("torch")


def growth_with_a_large_buffer(device):
    """In copies of the buffer; and whether the pass saw rank 0's values, and this rank got its own back."""
    model, seen = nn.Identity(), []
    model.register_buffer("table", torch.full((24 << 20,), float(dist.get_rank()), device=device))
    model.register_forward_hook(lambda module, *_: seen.append(float(module.table.max())))
    status = Path("/proc/self/status")
    Path("/proc/self/clear_refs").write_text("5")
    before = int(re.search(r"VmRSS:\s+(\d+)", status.read_text())[1])
    validate(model, sharded(data(11)))
    peak = int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1])
    return (peak - before << 10) / model.table.nbytes, set(seen), float(model.table.min())


class Squares(torchmetrics.Metric):
    """A metric as users write one, with a state of each kind."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()), "sum")
        self.add_state("largest", torch.zeros(()), "max")
        self.add_state("labels", [], None)
        self.add_state("firsts", torch.zeros(0), "cat")

    def update(self, outputs, labels):
        self.total += outputs.square().sum()
        self.largest = self.largest.max(outputs.max())
        self.labels.append(labels)
        self.firsts = torch.cat([self.firsts, outputs[:, 0]])

    def compute(self):
        joined = {"labels": torch.cat(self.labels).sum(), "firsts": self.firsts.sum()}
        return {"total": self.total, "largest": self.largest} | joined


class Spread:
    """An object of no library, whose states cannot be merged."""

    def __init__(self):
        self.parts = [torchmetrics.CatMetric()]

    def reset(self):
        self.parts[0].reset()

    def update(self, outputs, labels):
        self.parts[0].update(outputs)

    def compute(self):
        return self.parts[0].compute().std()


def own_metrics():
    classes = {"task": "multiclass", "num_classes": 6}
    sharing_a_state = [
        torchmetrics.Precision(**classes, average="macro"),
        torchmetrics.F1Score(**classes, average="macro"),
    ]
    return {
        "all": torchmetrics.MetricCollection([*sharing_a_state, torchmetrics.AUROC(**classes)]),
        "wrapped": torchmetrics.ClasswiseWrapper(torchmetrics.Recall(**classes, average=None)),
        "squares": Squares(),
        "eval": torcheval.metrics.MulticlassAUROC(num_classes=6),
        "spread": Spread(),
        "in_order": lambda outputs, labels: outputs[:, 0] @ torch.arange(float(len(labels))),
    }


def regression(loader, **options):
    metrics = {"pearson": torchmetrics.PearsonCorrCoef()}
    forward = lambda model, batch: (batch[0][:, 0], batch[0][:, 1])  # noqa: E731
    validator = Validator(
        nn.Identity(), loader, k=None, forward=forward, criterion=nn.MSELoss(), metrics=metrics, **options
    )
    return validator.run(), validator.history


def by_class():
    labels = torch.arange(6).repeat_interleave(20)
    return TensorDataset(torch.eye(6)[labels], labels)


def cached():
    loader = sharded(data(11))
    validator = Validator(nn.Identity(), loader, every=1, cache=True)
    return [loader.sampler.set_epoch(epoch) or validator.run() for epoch in (0, 0, 1)]


def scenarios(rank, world, device):
    check, eleven, mine = partial(validate, nn.Identity(), device=device), data(11), range(rank, 11, world)
    for size in (1, 2, 11, 50):
        for shuffle in (False, True):
            yield ("sampler", size, shuffle), partial(check, sharded(data(size), shuffle=shuffle))
            yield ("accelerate", size, shuffle), partial(accelerated, data(size), shuffle)
    yield "accelerate, split", partial(accelerated, eleven, split_batches=True)
    yield "accelerate, dispatched", partial(accelerated, eleven, dispatch_batches=True)
    yield "accelerate, seedable", partial(accelerated, eleven, True, use_seedable_sampler=True)
    yield "accelerate, stateful", partial(accelerated, eleven, use_stateful_dataloader=True)
    yield "accelerate, stream", partial(accelerated, Stream(eleven))
    yield "accelerate, sharded stream", partial(accelerated, Stream(eleven), dispatch_batches=False)
    quiet = partial(tqdm, disable=True)
    for dispatch in (False, True):
        yield ("shares", dispatch), partial(shares_of_a_stream, dispatch_batches=dispatch)
        yield ("bar", dispatch), partial(accelerated, Stream(data(50)), around=quiet, dispatch_batches=dispatch)
        yield ("wrapper", dispatch), partial(accelerated, data(50), around=Wrapper, dispatch_batches=dispatch)
        for shards in (1, 3):
            yield ("hub", shards, dispatch), partial(accelerated, hub_stream(shards), dispatch_batches=dispatch)
    yield "wrapped", partial(check, Wrapper(sharded(eleven, 4, shuffle=False)))
    yield "wrapped, reversed", partial(check, Wrapper(sharded(eleven), lambda loader: reversed(list(loader))))
    tokens = Wrapper(sharded(TensorDataset(torch.arange(33).view(11, 3) % 4)))
    yield "wrapped tokens", partial(validate, nn.Embedding(4, 4).to(device), tokens, forward=next_token)
    yield "stock criterion", partial(measured, WEIGHTED, rank, world)
    yield "own criterion", partial(measured, lambda *batch: nn.functional.cross_entropy(*batch), rank, world)
    yield "sums", partial(check, sharded(eleven), samples=False)
    yield "sums, one sample", partial(check, sharded(data(1)), samples=False)
    yield "sums, whole set", partial(check, eleven, samples=False, distributed=True)
    if sys.platform == "linux":
        yield "large buffer", partial(growth_with_a_large_buffer, device)
    yield "accelerate drops", partial(accelerated, data(50), drop_last=True)
    yield "one right", partial(check, sharded(TensorDataset(torch.eye(2)[[0] + [1] * 10], torch.zeros(11))))
    yield "sampler drops", lambda: check(DataLoader(eleven, 2, sampler=DistributedSampler(eleven, drop_last=True)))
    yield "loader drops", partial(check, sharded(eleven, 3, drop_last=True))
    yield (
        "tokens",
        partial(check, sharded(eleven), forward=lambda _, batch: (batch[0].repeat(2, 1), batch[1].repeat(2))),
    )
    yield "whole set", partial(check, DataLoader(eleven, 4, shuffle=True), distributed=True)
    torch.manual_seed(rank)
    yield "augmented", partial(check, Pairs(*eleven.tensors, lambda x: x + torch.randn(6)), distributed=True)
    generator = torch.Generator().manual_seed(rank)
    noisy = Pairs(*eleven.tensors, lambda x: x + torch.randn(6, generator=generator))
    for option in (True, "replicated", "divided"):
        yield ("own generator", option), partial(check, noisy, distributed=option)
    scaled = partial(check, forward=lambda model, batch: (batch[0] * (1 + rank), batch[1]), distributed=True)
    yield "other outputs", partial(scaled, eleven)
    shuffled = [eleven[index] for index in torch.randperm(11).tolist()]
    yield "whole stream", partial(check, Stream(shuffled), distributed=True, batch_size=4)
    alike = TensorDataset(torch.full((4, 6), rank * 1e-6), torch.zeros(4))
    yield "alike", partial(check, alike, distributed=True)
    yield "alike stream", partial(check, Stream(alike), distributed=True)
    batches = [[column[None] for column in sample] for sample in eleven]
    yield "batches", partial(check, sharded(batches, None))
    yield "own iterator", partial(check, OwnIterator(eleven, 2, sampler=DistributedSampler(eleven)))
    yield "own sampler", partial(check, DataLoader(eleven, 2, sampler=mine), distributed=True)
    yield "own subset", partial(check, Subset(eleven, mine), distributed=True)
    yield "own dataset", partial(check, TensorDataset(*data(12)[rank::world]), distributed=True)
    yield "own stream", partial(check, Stream(eleven[index] for index in mine), distributed=True)
    yield "one stream", partial(check, Stream(eleven if rank == world - 1 else []), distributed=True)
    own_stream = Stream(eleven[index] for index in mine)
    yield "replicated, self-dividing", partial(check, DataLoader(own_stream, 2), distributed="replicated")
    yield "replicated, augmented", partial(check, DataLoader(Augmented(eleven), 2), distributed="replicated")
    for moment in ("entering", "leaving"):
        yield ("context fails", moment), partial(check, sharded(eleven), context=partial(failing_context, moment))
    yield "nothing", partial(check, [], distributed=True)
    yield "never", partial(count_collectives, partial(check, sharded(eleven), distributed=False))
    yield "cached", cached
    for size in (1, 11):
        yield ("metrics", size), partial(check, sharded(data(size)), metrics=own_metrics(), samples=False)
    yield "metrics, whole set", partial(check, eleven, metrics=own_metrics(), distributed=True)
    yield "regression", partial(regression, sharded(eleven), device=device)
    yield "short pass", partial(check, sharded(by_class(), 3, seed=rank), max_batches=2)
    yield "short pass, accelerate", partial(accelerated, by_class(), True, max_batches=1)
    for distributed in (False, "auto"):
        yield ("own file", distributed), partial(saved_alone, f"fold{rank}.pt", distributed)
        yield ("one file", distributed), partial(saved_alone, "best.pt", distributed)
    for size in (3, 50):
        yield ("collectives", size), partial(count_collectives, partial(check, sharded(data(size))))
    model = wrap(network().to(device), "ddp", device)
    if rank == 0:
        yield "rank 0 alone", partial(count_collectives, partial(validate, model, eleven))
        yield "metrics, rank 0 alone", partial(check, eleven, metrics=own_metrics())
    for kind in ("ddp", "compiled", "fsdp", "fsdp1"):
        for size in (0, 1, 7):
            yield ("train", kind, size), partial(train, kind, size, device)
        for fault in ("load", "label"):
            yield ("fails", kind, fault), partial(failing, fault, kind, device)


if __name__ == "__main__":
    folder, backend = sys.argv[1:]
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    rank, outcomes = dist.get_rank(), {}
    device = torch.device(f"cuda:{rank}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    for name, scenario in scenarios(rank, dist.get_world_size(), device):
        try:
            outcomes[name] = copy.deepcopy(scenario())
        except Exception as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    torch.save(outcomes, f"{folder}/{rank}.pt")
    dist.barrier()
    time.sleep(0.1)  # a thread of gloo's that is still busy when Python ends aborts the process
    dist.destroy_process_group()
    os._exit(0)
