"""torch's losses are exact over the whole set. Any other criterion is called as training calls it."""

from functools import partial

import pytest
import torch
from support import noisy, score
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from torchtopk import Restricted, Validator, next_token, per_position, validate

pytestmark = pytest.mark.usefixtures("short_passes_pay")

X, Y = noisy(100)
X, Y = X[Y.argsort()], Y.sort().values  # so that batches differ in their classes
WEIGHT = torch.arange(1.0, 8) ** 2


def batches(outputs=X, labels=Y, size=16):
    return list(zip(outputs.split(size), labels.split(size), strict=True))


def by_batch_size(losses_and_sizes):
    losses, sizes = zip(*((float(loss.detach().mean()), size) for loss, size in losses_and_sizes), strict=True)
    return pytest.approx(sum(loss * size for loss, size in zip(losses, sizes, strict=True)) / sum(sizes), rel=1e-5)


def focal(outputs, labels):
    losses = cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def in_a_pass_and_in_track(criterion, device, **options):
    criterion = criterion.to(device) if isinstance(criterion, nn.Module) else criterion
    validator = Validator(nn.Identity(), batches(), criterion=criterion, device=device, **options)
    for outputs, labels in batches(X.to(device, copy=True).requires_grad_()):
        validator.track(outputs, labels)
    return validator.run().criterion, validator.best["train_criterion"]


@pytest.mark.parametrize(
    "make",
    [lambda: nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), lambda: nn.NLLLoss(WEIGHT, ignore_index=0),
     lambda: nn.CrossEntropyLoss(WEIGHT, ignore_index=6, reduction="sum"), lambda: cross_entropy,
     lambda: nn.MultiMarginLoss(reduction="sum")],
)  # fmt: skip
def test_torchs_losses_have_their_value_on_the_whole_set(any_device, make):
    assert in_a_pass_and_in_track(make(), any_device) == pytest.approx([make()(X, Y).item()] * 2, rel=1e-5)


@pytest.mark.parametrize(
    "make",
    [lambda: focal, lambda: nn.MultiMarginLoss(), lambda: nn.CrossEntropyLoss(WEIGHT, reduction="none"),
     lambda: lambda outputs, labels: cross_entropy(outputs, labels, WEIGHT.to(outputs.device))],
)  # fmt: skip
def test_any_other_is_averaged_by_batch_size(any_device, make):
    expected = by_batch_size((make()(*batch), len(batch[1])) for batch in batches())
    assert in_a_pass_and_in_track(make(), any_device, samples=False) == (expected, expected)


def test_ignored_and_one_hot_labels():
    criterion, labels = nn.CrossEntropyLoss(WEIGHT), Y.masked_fill(Y == 2, -100)
    for given_as in (labels, functional.one_hot(Y).float()):
        found = validate(nn.Identity(), batches(X, given_as), criterion=criterion).criterion
        assert found == pytest.approx(criterion(X, given_as).item())


def test_the_criterions_ignored_label_is_left_out_of_everything():
    criterion, expected = nn.CrossEntropyLoss(ignore_index=0), score(X[Y != 0], Y[Y != 0])
    for options in ({}, {"ignore_index": 0}):
        result = score(X, Y, criterion=criterion, **options)
        assert (result.accuracy, result.loss) == (expected.accuracy, pytest.approx(result.criterion))
    assert score(X, Y, criterion=criterion, ignore_index=None).count == 100
    with pytest.raises(ValueError, match="ignore_index is 3, but the criterion's is 0"):
        Validator(nn.Identity(), batches(), criterion=criterion, ignore_index=3)


def test_weights_in_half_precision():
    outputs, labels, weight = torch.randn(8, 2).bfloat16(), torch.arange(8) % 2, torch.tensor([1.0, 4.0])
    criterion = nn.CrossEntropyLoss(weight).bfloat16()
    assert score(outputs, labels, criterion=criterion).criterion == pytest.approx(
        cross_entropy(outputs.float(), labels, weight).item()
    )
    assert criterion.weight.dtype == torch.bfloat16 and criterion.reduction == "mean"


@pytest.mark.parametrize(
    "criterion", [nn.BCEWithLogitsLoss(), lambda outputs, labels: (outputs - labels.float()).square()]
)
def test_python_floats_as_labels(any_device, criterion):
    samples = [(torch.tensor(number / 9), float(number % 2)) for number in range(9)]
    outputs, labels = next(iter(DataLoader(samples, 9)))
    result = validate(nn.Identity(), DataLoader(samples, 4), outputs="logits", criterion=criterion, device=any_device)
    assert result.criterion == pytest.approx(criterion(outputs, labels).mean().item())


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(), focal])
def test_waits_for_the_device_do_not_grow_with_the_batches(gpu, criterion):
    waits, on_device = [], (X.cuda(), Y.cuda())
    for count in (2, 20):
        validator = Validator(nn.Identity(), [(X, Y)] * count, criterion=criterion, device="cuda")
        gpu.reset_counts()
        for _ in range(count):
            validator.track(*on_device)
        validator.run()
        waits.append(gpu.waits)
    assert waits[0] == waits[1]


@pytest.mark.parametrize("fast", [False, True])
def test_a_criterion_that_adds_what_the_forward_stored(fast):
    class Storing(nn.Module):
        def forward(self, inputs):
            self.auxiliary = inputs.square().mean()
            return inputs

    def criterion(outputs, labels):
        return cross_entropy(outputs, labels) + model.auxiliary

    model, data = Storing(), [(X[:9] * 3, Y[:9]), (X[9:] / 9, Y[9:])]
    expected = by_batch_size((criterion(model(inputs), labels), len(labels)) for inputs, labels in data)
    assert validate(model, data, criterion=criterion, fast=fast).criterion == expected


def test_a_criterion_gets_the_whole_output_or_else_the_scores():
    class TwoHeads(nn.Module):
        def forward(self, inputs):
            return inputs, inputs / 2

    def both(outputs, labels):
        return focal(outputs[0], labels) + 0.4 * focal(outputs[1], labels)

    assert validate(TwoHeads(), batches(), criterion=both).criterion == pytest.approx(both((X, X / 2), Y).item())
    assert validate(TwoHeads(), batches(), criterion=focal).criterion == pytest.approx(focal(X, Y).item())
    with pytest.raises(ZeroDivisionError):
        validate(TwoHeads(), batches(), criterion=lambda outputs, labels: 1 / 0)


def test_a_criterion_that_writes_to_the_outputs_does_not_change_the_ranking():
    result = validate(nn.Identity(), batches(X.clone()), criterion=lambda outputs, labels: outputs.neg_().mean())
    assert result.accuracy == score(X, Y).accuracy


def test_a_criterion_runs_in_the_precision_of_the_forward():
    model = nn.Linear(7, 7)
    with torch.autocast("cpu", torch.bfloat16):
        expected = by_batch_size((focal(model(inputs), labels), len(labels)) for inputs, labels in batches())
    assert validate(model, batches(), criterion=focal, autocast=torch.bfloat16).criterion == expected


def dice(outputs, masks):
    chances, truth = outputs.softmax(1).flatten(2), functional.one_hot(masks, 2).movedim(-1, 1).flatten(2)
    return 1 - (2 * (chances * truth).sum(2) / (chances + truth).sum(2)).mean()


@pytest.mark.parametrize("forward", [per_position, lambda model, batch: per_position(model, (batch[0], batch[1]))])
def test_dice_gets_whole_images(forward):
    data = batches(torch.randn(5, 2, 4, 6), torch.randint(2, (5, 4, 6)), 3)
    validator = Validator(nn.Identity(), data, forward=forward, criterion=dice)
    for batch in data:
        validator.track(*batch)
    expected = by_batch_size((dice(*batch), len(batch[1])) for batch in data)
    assert (validator.run().criterion, validator.best["train_criterion"]) == (expected, expected)


def test_a_taggers_criterion_that_takes_only_rows_gets_rows():
    outputs, tags = torch.randn(3, 5, 4), torch.randint(4, (3, 5))
    expected = focal(outputs.flatten(0, 1), tags.flatten()).item()
    assert score(outputs, tags, forward=per_position, criterion=focal).criterion == pytest.approx(expected)


@pytest.mark.parametrize(
    "criterion",
    [
        focal,
        lambda logits, labels: focal(logits.view(-1, 9), labels.view(-1)),
        lambda logits, labels: focal(logits.transpose(1, 2), labels),
        lambda logits, labels: focal(logits[..., :-1, :].reshape(-1, 9), labels[..., 1:].reshape(-1)),
        lambda logits, labels: focal(logits[:, :-1].transpose(1, 2), labels[:, 1:]),
    ],
)
def test_a_language_models_labels_are_shifted_once_whether_or_not_the_criterion_does_it(criterion):
    model, tokens = nn.Embedding(9, 9), torch.randint(9, (4, 5))
    validator = Validator(model, list(tokens.split(3)), forward=next_token, criterion=criterion)
    validator.track(model(tokens), tokens)
    expected = pytest.approx(focal(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).item())
    assert (validator.run().criterion, validator.best["train_criterion"]) == (expected, expected)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.calls = []

    def forward(self, outputs, labels):
        self.seen += len(labels)
        self.calls.append(len(labels))
        return cross_entropy(outputs, labels) + 0 * torch.rand(())


def test_a_criterion_keeps_its_state_and_the_generators_theirs():
    criterion = Counting()
    validator, before = Validator(nn.Identity(), batches(size=60), criterion=criterion), torch.get_rng_state()
    validator.track(X, Y)
    validator.run()
    assert criterion.calls == [100, 60, 40]
    assert criterion.seen == 0 and criterion.training and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("criterion", [None, Counting(), nn.CrossEntropyLoss(WEIGHT)])
def test_given_trainings_loss_track_does_not_call_the_criterion(criterion):
    validator = Validator(nn.Identity(), batches(), criterion=criterion)
    validator.track(X[:75], Y[:75], loss=torch.tensor(2.0, requires_grad=True) * 1)
    validator.track(X[75:], Y[75:], loss=6.0)
    assert not getattr(criterion, "calls", None)
    validator.run()
    assert validator.best["train_criterion"] == 3


def flat_cross_entropy(outputs, labels):
    return nn.functional.cross_entropy(outputs.flatten(0, -2), labels.flatten())


def shifting_cross_entropy(outputs, labels):
    return flat_cross_entropy(outputs[:, :-1], labels[:, 1:])


def padded_texts():
    tokens, mask = torch.randint(7, (4, 6)), (torch.arange(6) < torch.tensor([[6], [3], [4], [2]])).long()
    return {"input_ids": tokens, "attention_mask": mask}, tokens.masked_fill(mask == 0, -100)


@pytest.mark.parametrize("ignore_index", [-100, 0, None])
@pytest.mark.parametrize("criterion", [flat_cross_entropy, shifting_cross_entropy])
def test_a_criterion_never_scores_a_texts_padding(criterion, ignore_index):
    model, (batch, labels) = nn.Embedding(7, 7), padded_texts()
    result = validate(model, [batch], forward=next_token, criterion=criterion, ignore_index=ignore_index)
    assert result.criterion == pytest.approx(shifting_cross_entropy(model(batch["input_ids"]), labels).item())


def test_a_head_that_starts_at_zero_does_not_hide_whether_the_criterion_shifts():
    model, (batch, labels) = nn.Embedding(7, 7), padded_texts()
    validator = Validator(model, [batch], forward=next_token, criterion=flat_cross_entropy)
    outputs = model(batch["input_ids"])
    for tracked in (outputs * 0, outputs):
        validator.track(tracked, batch)
        validator.run()
    assert validator.history[1]["train_criterion"] == pytest.approx(shifting_cross_entropy(outputs, labels).item())


def test_as_many_tokens_as_classes_are_not_taken_for_the_classes():
    outputs, labels = torch.randn(2, 4, 4), torch.randint(4, (2, 4))
    forward = partial(per_position, classes="last")
    result = validate(nn.Identity(), [(outputs, labels)], forward=forward, criterion=partial(cross_entropy))
    assert result.criterion == pytest.approx(flat_cross_entropy(outputs, labels).item())


def test_unpacked_rows_keep_their_padding_out_beside_another_ignore_index():
    model, (batch, labels) = nn.Embedding(7, 7), padded_texts()
    criterion = nn.CrossEntropyLoss(ignore_index=0)
    result = validate(model, [batch], forward=lambda model, batch: tuple(next_token(model, batch)), criterion=criterion)
    expected = shifting_cross_entropy(model(batch["input_ids"]), labels.masked_fill(labels == 0, -100))
    assert (result.loss, result.criterion) == pytest.approx((expected.item(),) * 2)


def test_track_takes_half_precision_outputs_and_leaves_them_unchanged():
    outputs, labels, weight = torch.randn(6, 3).bfloat16(), torch.arange(6) % 3, torch.tensor([1.0, 2, 3])
    before = outputs.clone()

    def doubling(outputs, labels):
        return cross_entropy(outputs.float().mul_(2) if outputs.dtype != torch.bfloat16 else outputs, labels, weight)

    for tracked in (outputs, outputs.float()):
        validator = Validator(nn.Identity(), [(outputs.float(), labels)], criterion=doubling)
        validator.track(tracked, labels)
        validator.run()
        assert torch.equal(tracked.float(), before.float())
        assert validator.best["train_criterion"] == pytest.approx(cross_entropy(2 * before.float(), labels, weight))


def test_track_finds_the_layout_of_a_forward_that_reads_keys_of_its_own():
    batch = {"image": torch.randn(2, 3, 4, 5), "mask": torch.randint(3, (2, 4, 5))}
    validator = Validator(nn.Identity(), [batch], forward=lambda m, b: per_position(m, (b["image"], b["mask"])))
    validator.track(batch["image"], batch["mask"])
    validator.run()
    assert validator.best["train_loss"] == pytest.approx(cross_entropy(batch["image"], batch["mask"]).item())


def test_track_takes_the_probabilities_of_the_model_inside_a_restricted_one():
    chances, labels = torch.randn(6, 3).softmax(1), torch.arange(6) % 2
    validator = Validator(Restricted(nn.Identity(), [0, 1]), [(chances, labels)], outputs="probs")
    validator.track(chances, labels)
    validator.run()
    assert validator.best["train_loss"] == pytest.approx(cross_entropy(chances.log(), labels).item())


def test_a_pixel_loss_may_have_weights_shaped_for_broadcasting():
    outputs, masks = torch.randn(2, 1, 3, 4), torch.randint(2, (2, 1, 3, 4)).float()
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.full((1, 1, 1), 3.0))
    result = validate(nn.Identity(), [(outputs, masks)], forward=per_position, criterion=criterion)
    assert result.criterion == pytest.approx(criterion(outputs, masks).item())
