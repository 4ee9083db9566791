"""Never worse than a plain loop: `validate` beside one, over the real objects of other libraries."""

import io
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image
from support import Pairs, noisy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from torchtopk import Validator

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_passes_pay")]

COUNT, CLASSES = 45, 7
X, Y = noisy(COUNT, CLASSES)
IMAGES = torch.randn(COUNT, 3, 8, 8, generator=torch.Generator().manual_seed(0))
CASES = {}


def pair(model, batch):
    return model(batch[0]), torch.as_tensor(batch[1])


def record(model, batch):
    return model(batch["x"]), batch["label"]


@dataclass
class Case:
    model: nn.Module
    data: Any
    call: Any = pair  # as its owner would write it
    batches: Any = None  # what the plain loop reads, in the dataset's order; by default `data`
    needs_forward: bool = False
    is_traced: bool = True
    is_trainable: bool = True


def case(build):
    CASES[build.__name__] = build
    return build


def mlp():
    return nn.Sequential(nn.Linear(CLASSES, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, CLASSES))


def cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(8, CLASSES))


def in_order(inputs=X):
    return DataLoader(Pairs(inputs, Y), 8)


def table():
    import datasets

    return datasets.Dataset.from_dict({"x": X.tolist(), "label": Y.tolist()})


@case
def datasets_directly(folder):
    return Case(mlp(), table(), record, DataLoader(table().with_format("torch"), 8))


@case
def datasets_mapped_and_shuffled(folder):
    mapped = table().map(lambda row: {"x": [2 * value for value in row["x"]]}).with_format("torch")
    return Case(mlp(), DataLoader(mapped, 8, shuffle=True), record, DataLoader(mapped, 8))


@case
def datasets_streaming(folder):
    stream = table().to_iterable_dataset(num_shards=3).with_format("torch")
    return Case(mlp(), stream, record, DataLoader(stream, 8))


@case
def datasets_streaming_on_workers(folder):
    return Case(mlp(), DataLoader(table().to_iterable_dataset(3).with_format("torch"), 5, num_workers=2), record)


def shards(folder):
    import webdataset

    with webdataset.TarWriter(str(folder / "0.tar")) as writer:
        for number in range(COUNT):
            writer.write({"__key__": f"{number:03}", "npy": X[number].numpy(), "cls": int(Y[number])})
    return webdataset.WebDataset(str(folder / "0.tar"), shardshuffle=False).decode().to_tuple("npy", "cls")


@case
def webdataset_samples(folder):
    return Case(mlp(), shards(folder), batches=in_order())


@case
def webdataset_batched(folder):
    return Case(mlp(), shards(folder).batched(8), batches=in_order())


@case
def webdataset_loader(folder):
    import webdataset

    return Case(mlp(), webdataset.WebLoader(shards(folder).batched(8), batch_size=None))


@case
def torchdata_stateful(folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return Case(mlp(), StatefulDataLoader(Pairs(X, Y), 8, shuffle=True), batches=in_order())


@case
def torchdata_nodes(folder):
    from torchdata import nodes

    batches = nodes.Batcher(nodes.IterableWrapper(list(zip(X, Y, strict=True))), 8, drop_last=False)
    return Case(mlp(), nodes.Loader(nodes.Mapper(batches, torch.utils.data.default_collate)))


@case
def pytorch_geometric(folder):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = GCNConv(CLASSES, CLASSES)

        def forward(self, graphs):
            return global_mean_pool(self.conv(graphs.x, graphs.edge_index), graphs.batch)

    edges = torch.tensor([[0, 1], [1, 0]])
    graphs = [Data(x=X[i].repeat(2 + i % 3, 1), edge_index=edges, y=Y[i, None]) for i in range(COUNT)]
    shuffled, ordered = GraphLoader(graphs, 8, shuffle=True), GraphLoader(graphs, 8)
    return Case(Net(), shuffled, lambda model, batch: (model(batch), batch.y), ordered, needs_forward=True)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def accelerated(loader, **settings):
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings)).prepare(mlp(), loader)


@case
def accelerate_shuffled(folder):
    return Case(*accelerated(DataLoader(Pairs(X, Y), 8, shuffle=True)), batches=in_order())


@case
def accelerate_dispatched_stream(folder):
    return Case(*accelerated(DataLoader(Stream(), 8), dispatch_batches=True))


@case
def timm_loader(folder):
    from timm.data import create_loader

    class Photos(Pairs):
        def __getitem__(self, index):
            pixels = np.random.default_rng(index).integers(0, 256, (10, 10, 3), np.uint8)
            return self.transform(Image.fromarray(pixels)), int(Y[index])

    loader = create_loader(Photos(X, Y), (3, 8, 8), 8, num_workers=0, persistent_workers=False, device=X.device)
    return Case(cnn(), loader, is_traced=False)


@case
def timm_multi_epochs(folder):
    from timm.data.loader import MultiEpochsDataLoader

    return Case(mlp(), MultiEpochsDataLoader(Pairs(X, Y), 8, shuffle=True), batches=in_order(), is_traced=False)


def text_classifier():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=16, num_labels=CLASSES)
    config.initializer_range = 0.5
    return DistilBertForSequenceClassification(config)


def texts(model):
    from transformers import BatchEncoding

    rows = [(torch.arange(1, 3 + i % 5) + i % 40, Y[i]) for i in range(COUNT)]

    def collate(samples):
        ids = nn.utils.rnn.pad_sequence([tokens for tokens, _ in samples], batch_first=True)
        labels = torch.stack([label for _, label in samples])
        return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels})

    def call(model, batch):
        return model(**batch).logits, batch["labels"]

    shuffled = DataLoader(rows, 8, shuffle=True, collate_fn=collate)
    return Case(model, shuffled, call, DataLoader(rows, 8, collate_fn=collate))


@case
def transformers_classifier(folder):
    return texts(text_classifier())


@case
def peft_lora(folder):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], init_lora_weights=False)
    return texts(get_peft_model(text_classifier(), config))


@case
def hooked(folder):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head, self.captured = cnn(), nn.Linear(8, CLASSES), {}
            captured = self.captured
            self.backbone[4].register_forward_hook(lambda module, inputs, outputs: captured.update(features=outputs))

        def forward(self, images):
            self.backbone(images)
            return self.head(self.captured.pop("features"))

    return Case(Probe(), in_order(IMAGES))


@case
def compiled(folder):
    return Case(torch.compile(cnn(), backend="aot_eager"), in_order(IMAGES))


@case
def compiled_in_place(folder):
    model = cnn()
    model.compile(backend="eager")
    return Case(model, in_order(IMAGES))


@case
def quantised_dynamically(folder):
    return Case(torch.ao.quantization.quantize_dynamic(mlp()), in_order(), is_trainable=False)


@case
def quantisation_aware(folder):
    model = torch.ao.quantization.QuantWrapper(cnn())
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    model = torch.ao.quantization.prepare_qat(model)
    model(IMAGES)
    return Case(model, in_order(IMAGES))


@case
def offloaded(folder):
    from accelerate import cpu_offload

    return Case(cpu_offload(cnn(), X.device), in_order(IMAGES), is_trainable=False)


@case
def recurrent_across_the_batch(folder):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(CLASSES, CLASSES)

        def forward(self, inputs):
            return 9 * self.lstm(inputs)[0]

    return Case(Net(), in_order())


@case
def loader_with_its_own_iterator(folder):
    class Decoding(DataLoader):
        def _get_iterator(self):
            return ((-inputs, labels) for inputs, labels in super()._get_iterator())

    return Case(mlp(), Decoding(Pairs(X, Y), 8), is_traced=False)


class Wrapper:
    def __init__(self, loader, arrange=iter):
        self.loader, self.arrange = loader, arrange

    def __iter__(self):
        yield from self.arrange(list(self.loader))


@case
def wrapper_that_keeps_the_order(folder):
    return Case(mlp(), Wrapper(in_order()))


@case
def wrapper_that_reorders(folder):
    swap_two = Wrapper(in_order(), lambda batches: [batches[0], batches[2], batches[1], *batches[3:]])
    return Case(mlp(), swap_two, batches=in_order(), is_traced=False)


@case
def progress_bar(folder):
    return Case(mlp(), tqdm(DataLoader(Pairs(X, Y), 8, shuffle=True), file=io.StringIO()), batches=in_order())


def build(name, folder):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return CASES[name](folder)


def validator_of(case, options):
    return Validator(
        case.model, case.data, every=1, k=(1, 3), forward=case.call if case.needs_forward else None, **options
    )


@torch.no_grad()
def plain_loop(case):
    """Each sample's loss, and the hits at k = 1 and 3."""
    case.model.eval()
    losses, hits = [], torch.zeros(2)
    for batch in case.data if case.batches is None else case.batches:
        outputs, labels = case.call(case.model, batch)
        found = outputs.argsort(dim=1, descending=True, stable=True) == labels[:, None]
        hits += torch.stack([found[:, :1].sum(), found[:, :3].sum()])
        losses.append(nn.functional.cross_entropy(outputs, labels, reduction="none"))
    return torch.cat(losses).double(), hits.tolist()


MODES = pytest.mark.parametrize("options", [{}, {"cache": True}, {"fast": True}], ids=["default", "cache", "fast"])


@MODES
@pytest.mark.parametrize("name", CASES)
def test_the_figures_are_a_plain_loops(tmp_path, recwarn, name, options):
    losses, hits = plain_loop(build(name, tmp_path))
    case = build(name, tmp_path)
    validator = validator_of(case, options)
    for result in (validator.run(), validator.run()):
        assert (result.count, result.left_out, result.repeated) == (COUNT, 0, 0)
        assert [result.count_hits(1), result.count_hits(3)] == hits
        assert result.loss == pytest.approx(float(losses.mean()), abs=1e-5)
        index = result.samples.index
        if case.is_traced or index.max() >= 0:
            torch.testing.assert_close(result.samples.loss, losses[index], rtol=1e-4, atol=1e-4)
            assert sorted(index.tolist()) == list(range(COUNT))
    assert not [warning for warning in recwarn if "not cached" in str(warning.message)]


@MODES
@pytest.mark.parametrize("name", CASES)
def test_training_is_bit_identical(tmp_path, name, options):
    def train(validating):
        case = build(name, tmp_path)
        batch = next(iter(case.data if case.batches is None else case.batches))
        validator = validator_of(case, options)
        weights = [weight for weight in case.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(weights, 0.1) if case.is_trainable else None
        case.model.train()
        seen = []
        for _ in range(3):
            outputs, labels = case.call(case.model, batch)
            seen.append(outputs.detach())
            if optimizer:
                nn.functional.cross_entropy(outputs, labels).backward()
            if validating:
                validator.step()
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
        return seen, [weight for weight in weights if not weight.is_meta], torch.get_rng_state()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
