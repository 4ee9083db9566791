"""Scores for each token or pixel."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from torchtopk import Validator, next_token, per_position, predict, validate

TEXTS = ["The cat sat on the mat, and then the cat sat on the mat again.", "Hello there.", "One two three four five"]


def models_own(model, batches):
    """Its loss, weighted by the tokens that it predicts."""
    with torch.no_grad():
        losses = [
            (model.eval()(**batch).loss.item(), (batch["labels"][:, 1:] != -100).sum().item()) for batch in batches
        ]
    tokens = sum(count for _, count in losses)
    return pytest.approx(sum(loss * count for loss, count in losses) / tokens, rel=1e-5), tokens


@pytest.mark.parametrize("side", ["right", "left"])
def test_distilgpt2_has_its_own_loss(downloads, side):
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side=side)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    loader = DataLoader(
        [tokenizer(text) for text in TEXTS], 2, collate_fn=DataCollatorForLanguageModeling(tokenizer, False)
    )
    unlabelled = [{name: batch[name] for name in ("input_ids", "attention_mask")} for batch in loader]
    for data, samples in ((loader, True), (loader, False), (unlabelled, False)):
        result = validate(model, data, forward=next_token, samples=samples)
        assert (result.loss, result.count) == models_own(model, loader)


@pytest.mark.parametrize("ignore_index", [-100, None, 0])
def test_next_token_in_a_pass_and_in_training(ignore_index):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)).eval()
    ids = torch.randint(1, 20, (6, 9))
    expected = models_own(model, [{"input_ids": ids, "labels": ids}])
    options = {"forward": next_token, "ignore_index": ignore_index, "criterion": nn.CrossEntropyLoss()}
    validator = Validator(model, ids.split(4), **options)
    validator.track(model(ids[:2]), ids[:2])
    validator.track(model(ids[2:]), {"input_ids": ids[2:]})
    assert (validator.run().loss, validator.best["count"]) == expected
    assert validator.best["train_loss"] == expected[0] and validator.best["criterion"] == expected[0]
    with pytest.raises(TypeError, match="already shifted.*per_position"):
        validate(model, [(ids[:, :-1], ids[:, 1:])], forward=next_token)
    shifted = validate(model, [(ids[:, :-1], ids[:, 1:])], forward=per_position)
    assert (shifted.loss, shifted.count) == expected


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 5, 4, 6)])
@pytest.mark.parametrize("place", [1, -1])
def test_per_position_with_the_classes_first_or_last(device, shape, place):
    scores, labels = torch.randn(shape), torch.randint(5, shape[:1] + shape[2:])
    labels[0, 0] = 255
    data = [(scores.movedim(1, place), labels.byte())]
    validator = Validator(nn.Identity(), data, forward=per_position, ignore_index=255, samples=False, device=device)
    validator.track(*data[0])
    result, expected = validator.run(), pytest.approx(cross_entropy(scores, labels, ignore_index=255).item())
    assert (result.loss, validator.best["train_loss"]) == (expected, expected)
    assert result.count_hits(1) == (scores.argmax(1) == labels).sum()


def test_as_many_positions_as_classes_needs_evidence_or_an_answer():
    square, other = ((torch.randn(2, length, 5), torch.randint(5, (2, length))) for length in (5, 4))
    with pytest.raises(ValueError, match="could be first or last"):
        validate(nn.Identity(), [square], forward=per_position)
    stated = validate(nn.Identity(), [other, square], forward=partial(per_position, classes="last"))
    assert validate(nn.Identity(), [other, square], forward=per_position).loss == stated.loss
    first = validate(nn.Identity(), [square], forward=partial(per_position, classes="first"))
    assert first.loss == pytest.approx(cross_entropy(*square).item())


def test_torchvisions_segmentation_models_and_an_encoder_decoder():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large
    from transformers import T5Config, T5ForConditionalGeneration

    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=4).eval()
    images, masks = torch.randn(2, 3, 32, 32), torch.randint(4, (2, 1, 32, 32))
    expected = cross_entropy(model(images)["out"], masks[:, 0]).item()
    assert validate(model, [(images, masks)], forward=per_position).loss == pytest.approx(expected)

    config = T5Config(vocab_size=20, d_model=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval()
    batch = {"input_ids": torch.randint(20, (2, 5)), "labels": torch.randint(20, (2, 3))}
    assert validate(model, [batch], forward=per_position).loss == pytest.approx(model(**batch).loss.item())


def test_predict_takes_a_tokenizers_output(downloads):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = ["A delight.", "Dull, and far too long.", "I loved it."]
    assert predict(model, tokenizer(texts, padding=True, return_tensors="pt"), k=1, batch_size=2).classes.tolist() == [
        [1],
        [0],
        [1],
    ]
    with pytest.raises(TypeError, match="return_tensors"):
        predict(model, tokenizer(texts))


def focal(outputs, labels):
    losses = cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-losses).exp()) * losses).mean()


@pytest.mark.parametrize("samples", [True, False])
def test_a_criterion_of_ones_own_is_not_given_the_padding(samples):
    model, tokens = nn.Embedding(9, 9), torch.randint(9, (4, 5))
    result = validate(model, list(tokens.split(3)), forward=next_token, criterion=focal, samples=samples)
    assert result.criterion == pytest.approx(focal(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).item())


def test_a_criterion_that_may_need_whole_images_is_refused():
    outputs, masks = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    with pytest.raises(ValueError, match="whole images"):
        validate(nn.Identity(), [(outputs, masks)], forward=per_position, criterion=focal)
    result = validate(
        nn.Identity(), [(outputs, masks)], forward=lambda model, batch: per_position(model, batch), criterion=focal
    )
    assert result.criterion == pytest.approx(focal(outputs, masks).item())
