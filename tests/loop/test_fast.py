"""fast=True never changes an answer, and does no work where it has nothing to gain."""

import copy
from functools import partial

import pytest
import torch
import transformers
from sklearn.metrics import cohen_kappa_score
from support import Pairs, noisy, same_samples
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchvision import models

from torchtopk import Restricted, Validator, next_token, per_position, predict, validate
from torchtopk.loop.model import fast, quick_copy, regroup


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(quick_copy, "_is_mkl_held_back", lambda: False)
    monkeypatch.setattr(fast, "_FEWEST_NUMBERS", 0)  # the tests' images are tiny


UNSUITED = {"hook", "view"}  # the modes of Awkward under which no copy gives the model's outputs


class Awkward(nn.Module):
    """Each mode defeats one part of fast=True."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.conv, self.norm = mode, nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.conv(x)
        if self.mode == "branch" and x.sum() > 1e9:
            return x
        x = self.norm(x) + (x if self.mode == "reuse" else 0)
        x = x.view(len(x), -1)[:, :5] if self.mode == "view" else x.mean((2, 3))
        if self.mode == "masked":
            return (x - x.mean(0)).index_fill(1, torch.tensor(4, device=x.device), -1e9)
        return x - x.mean(0) if self.mode == "batch" else x


@pytest.mark.parametrize("batch", [1, 6, 64])
@pytest.mark.parametrize("mode", ["resnet", "plain", "branch", "reuse", "view", "batch", "masked", "hook"])
def test_fast_gives_the_plain_answer_from_the_current_weights(device, mode, batch):
    model = (models.resnet18(num_classes=5) if mode == "resnet" else Awkward(mode)).to(device)
    if mode == "hook":
        model.norm.register_forward_hook(lambda module, inputs, outputs: -outputs)
    loader = DataLoader(Pairs(torch.randn(20, 3, 32, 32), torch.arange(20) % 4), batch)
    for _ in range(2):
        state = copy.deepcopy(model.state_dict())
        result = validate(model, loader, fast=True)
        assert same_samples(result, validate(model, loader), 1e-4 if device.type == "cpu" else 1e-2)
        is_tried = batch < 64 or (device.type == "cpu" and mode not in ("batch", "masked"))  # one batch cannot pay
        assert result.fast == (is_tried and mode not in UNSUITED)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_stride=True)
        next(model.parameters()).data.neg_()


class Calling(nn.Module):
    """Has no hook, so it can be copied. Its copies add to the one list of batch sizes."""

    def __init__(self, function=torch.clone):
        super().__init__()
        sizes = self.sizes = []
        self.run = lambda inputs: sizes.append(len(inputs)) or function(inputs)

    def forward(self, inputs):
        return self.run(inputs)


@pytest.mark.parametrize(
    "function",
    [torch.squeeze, lambda x: x.squeeze().log_softmax(1), lambda x: x.view(205, 7), lambda x: x.cumsum(0),
     lambda x: x / len(x), lambda x: x + x.roll(1, 0).relu() * 1e-9 + x.roll(1, 0) * (x.roll(1, 0) > 3.5),
     lambda x: x * torch.arange(len(x))[:, None]],
)  # fmt: skip
def test_fast_with_a_model_that_is_particular_about_its_batch(function):
    batches = [noisy(205, seed=seed) for seed in range(5)]  # 1,024 and one over
    assert same_samples(validate(Calling(function), batches, fast=True), validate(Calling(function), batches), 1e-6)


def test_fast_folds_batch_norm_and_says_that_it_was_used(monkeypatch):
    calls, real = [], nn.BatchNorm2d.forward
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda self, x: calls.append(x) or real(self, x))
    batches = [(torch.randn(4, 3, 8, 8), torch.arange(4))] * 9
    for model in (Awkward("plain"), Restricted(Awkward("plain"), range(4))):
        calls.clear()
        assert validate(model, batches, fast=True).fast and len(calls) == 1  # the check against the plain forward
    assert not validate(model, batches).fast


def test_fast_regroups_batches_that_are_alike():
    unlike = [[part.double() for part in noisy(5)], {"x": torch.eye(7), "y": range(7)}, noisy(3)]
    model, batches = Calling(), [noisy(300), noisy(800), noisy(2100), *unlike]
    result = validate(model, batches, fast=True)
    assert model.sizes[-5:] == [1100, 1050, 1050, 5, 10] and same_samples(result, validate(model, batches), 1e-6)


def test_fast_with_data_that_refills_one_buffer():
    batches, buffer = [noisy(100, seed=seed) for seed in range(12)], torch.empty(100, 7)
    refilled = ((buffer.copy_(inputs), labels) for inputs, labels in batches)
    assert same_samples(validate(Calling(), refilled, fast=True), validate(Calling(), batches))


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("forward", [None, lambda model, batch: (model(batch[0]), batch[1])])
def test_fast_checks_the_path_that_large_linear_layers_take(monkeypatch, forward, is_broken):
    calls, real = [], nn.functional.conv2d
    monkeypatch.setattr(quick_copy, "_is_mkl_held_back", lambda: True)
    monkeypatch.setattr(quick_copy, "_MANY_WEIGHTS", 1)
    monkeypatch.setattr(nn.functional, "conv2d", lambda *args: calls.append(1) or real(*args) * (1 + is_broken))
    model, batches = nn.Linear(7, 7), [noisy(300, seed=seed) for seed in range(9)]
    result = validate(model, batches, fast=True, forward=forward)
    assert calls and result.fast != is_broken and same_samples(result, validate(model, batches), 1e-5)


def test_fast_leaves_hooked_and_compiled_models_alone():
    hooked, compiled, batches = Awkward("plain"), Awkward("plain"), [(torch.randn(4, 3, 8, 8), torch.arange(4))] * 9
    hooked.conv.register_forward_hook(lambda *_: None)
    compiled.compile(backend="eager")
    assert not any(validate(model, batches, fast=True).fast for model in (hooked, compiled))


def test_fast_with_a_forward_that_reads_what_the_original_model_stored():
    class Storing(Awkward):
        def forward(self, inputs):
            self.stored = super().forward(inputs)

    def forward(model, batch):
        model(batch[0])
        return original.stored, batch[1]

    original, batches = Storing("plain"), [(torch.randn(4, 3, 8, 8), torch.arange(4)) for _ in range(6)]
    assert same_samples(*(validate(original, batches, forward=forward, fast=fast) for fast in (False, True)))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_fast_is_used_in_the_precision_of_any_device(device, autocast):
    model, data = models.resnet18(num_classes=5).to(device), Pairs(torch.randn(20, 3, 32, 32), torch.arange(20) % 5)
    result = validate(model, data, fast=True, autocast=autocast, batch_size=5)
    assert result.fast and result.loss == pytest.approx(validate(model, data).loss, rel=0.05)


def test_an_error_in_the_data_is_not_taken_for_a_failed_trial():
    def batches():
        yield from [noisy(100)] * 3
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk"):
        validate(Calling(), batches(), fast=True)


@pytest.mark.parametrize("is_fast", [False, True])
def test_a_stop_iteration_in_the_forward_does_not_end_the_pass(is_fast):
    scales = iter([1, 2])
    with pytest.raises(RuntimeError, match="StopIteration"):
        validate(
            nn.Identity(), [noisy()] * 5, forward=lambda _, batch: (batch[0] * next(scales), batch[1]), fast=is_fast
        )


@pytest.fixture
def copies(monkeypatch):
    """Gets an entry for each copy that is made."""
    made = []
    monkeypatch.setattr(fast, "quick_copy", lambda *args: made.append(1) or quick_copy.quick_copy(*args))
    return made


def own_forward(model, batch):
    return model(batch[0]).clone(), batch[1]


def test_nothing_is_tried_where_there_is_nothing_to_gain(copies, monkeypatch):
    tokens, images = torch.randint(50, (8, 12)), (torch.randn(8, 3, 8, 8), torch.arange(8) % 5)
    unpadded = [{"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}] * 9
    vit = models.VisionTransformer(8, 4, 1, 2, 8, 8, num_classes=5)
    results = [
        validate(pretrained_style("gpt2"), unpadded, forward=next_token, fast=True),
        validate(vit, [images] * 9, forward=own_forward, fast=True),
        validate(Awkward("plain"), [images] * 2, fast=True),  # too short a pass to pay for a trial
        validate(Calling(), [noisy(1000)] * 9, fast=True),  # of the size that a group would have
    ]
    monkeypatch.setattr(quick_copy, "_is_mkl_held_back", lambda: True)
    few_rows = [(torch.randn(8, 200), torch.arange(8))] * 9
    results.append(validate(nn.Linear(200, 200), few_rows, forward=own_forward, fast=True))
    monkeypatch.setattr(fast, "_FEWEST_NUMBERS", 100_000)
    results += [validate(Awkward("plain"), [images] * 9, forward=one, fast=True) for one in (None, own_forward)]
    assert not copies and not any(result.fast for result in results)


def test_a_validator_remembers_what_it_has_tried_until_the_structure_changes(copies):
    calls, batches = [], [(torch.randn(4, 3, 8, 8), torch.arange(4)) for _ in range(5)]

    def counted(validator):
        calls.clear()
        copies.clear()
        return validator.run().fast, len(calls), len(copies)

    model = nn.Sequential(Awkward("plain"))
    validator = Validator(model, batches, forward=lambda *args: calls.append(1) or own_forward(*args), fast=True)
    first, second = counted(validator), counted(validator)
    assert first[0] and first[1] > 6 and second[::2] == (True, 1) and second[1] <= first[1] - 1
    model[0] = Awkward("view")
    assert counted(validator)[::2] == (False, 2) and counted(validator)[::2] == (False, 0)


# Texts


def pretrained_style(kind, head="CausalLM", **settings):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=1, initializer_range=0.5, **settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def texts(labels="text", side="right", width=None, count=150, batch_size=16, **settings):
    def collate(samples):
        def padded(key, filler):
            widest = [torch.zeros(width or 1, dtype=torch.int64)]
            return pad_sequence([sample[key] for sample in samples] + widest, True, filler, side)[:-1]

        wanted = torch.stack([one["labels"][0] for one in samples]) if labels == "text" else padded("labels", 0)
        return {"input_ids": padded("input_ids", 1), "attention_mask": padded("attention_mask", 0), "labels": wanted}

    lengths = (2 + 60 * torch.rand(count) ** 3).long().tolist()
    tokens = [torch.randint(2, 50, (length,)) for length in lengths]
    samples = [
        {"input_ids": one, "attention_mask": torch.ones_like(one), "labels": one if labels == "own" else one % 3}
        for one in tokens
    ]
    return DataLoader(samples, batch_size, collate_fn=collate, **settings)


@pytest.fixture
def embedded(monkeypatch):
    """Gets the number of tokens of each call of a model's embedding of words."""
    counts, real = [], nn.Embedding.forward

    def forward(self, tokens):
        counts.extend([tokens.numel()] * (self.num_embeddings == 50))
        return real(self, tokens)

    monkeypatch.setattr(nn.Embedding, "forward", forward)
    return counts


def both_ways(embedded, *arguments, **options):
    """The result under fast=True, once it is the plain one, and the share of the tokens that the model got."""
    embedded.clear()
    expected = validate(*arguments, **options)
    tokens = sum(embedded)
    result = validate(*arguments, **options, fast=True)
    assert same_samples(result, expected, 1e-4) and result.metrics() == pytest.approx(expected.metrics(), rel=1e-4)
    return result, sum(embedded) / tokens - 1


def kappa(outputs, labels):
    return cohen_kappa_score(labels, outputs.argmax(1))


@pytest.mark.parametrize(("width", "batch_size"), [(None, 16), (64, 16), (64, 1)])
@pytest.mark.parametrize(
    ("kind", "side", "is_cut"),
    [("bert", "right", True), ("roberta", "right", True), ("gpt2", "right", True), ("llama", "left", True),
     ("bert", "left", False)],  # BERT counts the padding among its positions
)  # fmt: skip
def test_a_classifier_gets_its_texts_without_their_padding(embedded, kind, side, is_cut, width, batch_size):
    model = pretrained_style(kind, "SequenceClassification", num_labels=3, intermediate_size=16)
    loader = texts(side=side, width=width, batch_size=batch_size, sampler=torch.randperm(150).tolist())
    options = {"criterion": nn.MultiMarginLoss(), "metrics": {"kappa": kappa}}
    result, share = both_ways(embedded, model, loader, **options)
    assert result.fast == is_cut and share < (0.6 if is_cut else 1.05)
    assert result.samples.index.tolist() == loader.sampler


class Pooling(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.words, self.head = how, nn.Embedding(50, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        words, mask = self.words(input_ids), attention_mask[..., None]
        if self.how == "neighbour":  # as a convolution does, it sees the first token of the padding alone
            words = words + nn.functional.pad(words[:, 1:], (0, 0, 0, 1))
        pooled = {"mean": words.mean(1), "max": words.amax(1), "last": words[:, -1]}.get(self.how)
        pooled = (words * mask).sum(1) / mask.sum(1) if pooled is None else pooled
        return self.head(pooled - pooled.mean(0) if self.how == "batch" else pooled).squeeze()


@pytest.mark.parametrize("how", ["masked", "mean", "max", "last", "neighbour", "batch"])
def test_a_model_that_reads_its_padding_keeps_it(embedded, how):
    model = Pooling(how)
    model.words.weight.data[1] = 3
    assert both_ways(embedded, model, texts())[0].fast == (how == "masked")


class Convolving(nn.Module):
    """Its padding is zeros, which win the maximum only beside very short texts. It refuses fewer than `span` tokens."""

    def __init__(self, span):
        super().__init__()
        self.words, self.filters = nn.Embedding(50, 8, padding_idx=1), nn.Conv1d(8, 3, span)

    def forward(self, input_ids, attention_mask):
        found = self.filters(self.words(input_ids).transpose(1, 2))
        is_whole = attention_mask[:, None, self.filters.kernel_size[0] - 1 :] | (found.shape[2] == input_ids.shape[1])
        return (found.relu() * is_whole).amax(2)


def of_lengths(*batches):
    masks = [(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long() for lengths in batches]
    tokens = [torch.randint(2, 50, mask.shape).masked_fill(mask == 0, 1) for mask in masks]
    return [
        {"input_ids": one, "attention_mask": mask, "labels": one[:, 0] % 3}
        for one, mask in zip(tokens, masks, strict=True)
    ]


@pytest.mark.parametrize("span", [1, 5])
def test_later_texts_that_are_shorter_than_any_in_the_first_batch(embedded, span):
    model = Convolving(span)
    model.filters.bias.data.fill_(0.3)
    both_ways(embedded, model, of_lengths(*[[60] + [30] * 31] * 32, [30] * 40 + [2] * 9))


def test_later_batches_so_wide_that_the_model_counts_positions_in_another_way(embedded):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    limits = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
    model = pretrained_style("phi3", rope_parameters=rope, intermediate_size=16, eos_token_id=0, **limits)
    batches = of_lengths([30] + [9] * 15, [50] + [9] * 15, [20] + [9] * 15, [60] + [9] * 15)
    batches = [batch | {"labels": batch["input_ids"]} for batch in batches]
    assert both_ways(embedded, model, batches, forward=next_token)[0].fast


def test_half_precision_does_not_hide_a_small_effect_of_the_padding(embedded):
    class Slightly(Pooling):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask) * (1 + input_ids.shape[1] / 2000)

    for model, is_cut in ((Slightly("masked"), False), (Pooling("masked"), True)):
        assert validate(model, texts(), fast=True, autocast=torch.bfloat16).fast == is_cut


def test_padding_is_tried_again_once_a_head_has_left_zero():
    model, loader = Pooling("mean"), texts()
    nn.init.zeros_(model.head.weight)
    validator = Validator(model, loader, fast=True)
    assert validator.run().fast
    nn.init.normal_(model.head.weight)
    assert same_samples(validator.run(), validate(model, loader))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("window", [regroup.WINDOW_BYTES, 1])
def test_taggers_and_language_models(embedded, monkeypatch, side, window):
    monkeypatch.setattr(regroup, "WINDOW_BYTES", window)
    tagger = pretrained_style("roberta", "TokenClassification", num_labels=3, intermediate_size=16)
    in_lambda = lambda model, batch: next_token(model, batch)  # noqa: E731
    for model, labels, forward in ((tagger, "tags", per_position), (pretrained_style("gpt2"), "own", in_lambda)):
        loader = texts(labels, side, batch_size=32)
        result, share = both_ways(embedded, model, loader, forward=forward, criterion=nn.CrossEntropyLoss())
        assert result.fast and share < 0.65
        found, expected = (predict(model, loader, forward=forward, k=1, fast=is_fast) for is_fast in (True, False))
        assert torch.equal(found.classes, expected.classes)


def test_a_metric_or_criterion_that_reads_the_paddings_outputs_gets_them(embedded):
    tagger = pretrained_style("bert", "TokenClassification", num_labels=3, intermediate_size=16)
    run = partial(both_ways, embedded, tagger, texts("tags", width=64), forward=per_position)
    assert not run(metrics={"mean": lambda outputs, labels: outputs.mean()})[0].fast
    assert not run(criterion=nn.CrossEntropyLoss(reduction="none"))[0].fast


def test_texts_of_all_padding_a_second_text_and_a_window_that_is_bounded(embedded):
    class TwoTexts(Pooling):
        def forward(self, input_ids, attention_mask, other_ids):
            return super().forward(input_ids, attention_mask.clamp(min=1e-9)) + self.words(other_ids).mean(1)[:, :3]

    batches = [batch | {"other_ids": torch.randint(50, (len(batch["labels"]), 64))} for batch in texts(width=64)]
    batches[3]["attention_mask"][0] = 0
    assert both_ways(embedded, TwoTexts("masked"), batches)[0].fast

    ahead = []

    def stream():
        for batch in [batches[0]] * 300:
            ahead.append(len(embedded))
            yield batch

    validate(TwoTexts("masked"), stream(), fast=True)
    assert max(map(ahead.count, ahead)) == 1024 // 16


def test_a_trial_leaves_no_state_in_the_model():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.zeros(7)

        def forward(self, inputs):
            self.last = self.last + inputs.mean(0)
            return inputs + self.last

    batches = [noisy(100, seed=seed) for seed in range(12)]
    assert same_samples(validate(Remembering(), batches, fast=True), validate(Remembering(), batches))
