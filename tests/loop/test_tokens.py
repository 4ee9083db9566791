"""Scores for each token or pixel."""

from functools import partial

import pytest
import torch
import transformers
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
def test_distilgpt2_has_its_own_loss_on_each_text_alone(downloads, side):
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side=side)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    loader = DataLoader(
        [tokenizer(text) for text in TEXTS], 2, collate_fn=DataCollatorForLanguageModeling(tokenizer, False)
    )
    alone = DataLoader(loader.dataset, 1, collate_fn=loader.collate_fn)
    unlabelled = [{name: batch[name] for name in ("input_ids", "attention_mask")} for batch in loader]
    for data, samples in ((loader, True), (loader, False), (unlabelled, False)):
        result = validate(model, data, forward=next_token, samples=samples)
        assert (result.loss, result.count) == models_own(model, alone)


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


def test_the_same_call_gives_the_same_answer():
    model = nn.Embedding(9, 4)
    square, other = ((torch.randint(9, (2, length)), torch.randint(4, (2, length))) for length in (4, 5))
    assert validate(model, [other, square], forward=per_position).count == 18
    with pytest.raises(ValueError, match="could be first or last"):
        validate(model, [square, other], forward=per_position)


def test_the_value_of_a_forward_unpacks_as_rows_and_labels():
    model, tokens = nn.Embedding(9, 9), torch.randint(9, (2, 5))
    rows, labels = next_token(model, tokens)
    assert torch.equal(rows, model(tokens).flatten(0, 1)) and labels.tolist()[:5] == [*tokens[0, 1:].tolist(), -100]
    repacked = validate(model, [tokens], forward=lambda model, batch: tuple(next_token(model, batch)))
    assert repacked.loss == validate(model, [tokens], forward=next_token).loss


class Tagger(nn.Module):
    def forward(self, input_ids, attention_mask=None):
        return 9 * torch.eye(4, device=input_ids.device)[input_ids.clamp(min=1)]  # right on every real token


def test_a_taggers_padding_is_left_out(device):
    tags = torch.tensor([[1, 2, 3, 0, 0, 0], [3, 2, 1, 1, 2, 0]])
    masked = {"input_ids": tags, "attention_mask": (tags > 0).long(), "labels": tags.byte()}
    for batch, targets, options in (
        (masked, masked, {}),
        ((tags, tags), tags, {"criterion": nn.NLLLoss(ignore_index=0)}),
    ):
        validator = Validator(Tagger(), [batch], forward=per_position, device=device, **options)
        validator.track(Tagger()(tags.to(device)), targets)
        result = validator.run()
        assert (result.count, result.ignored, result.accuracy[1], validator.best["train_top1"]) == (8, 4, 1, 1)


def test_an_encoder_decoders_mask_is_not_for_its_labels():
    config = transformers.T5Config(
        vocab_size=20, d_model=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0
    )
    model, tokens = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(20, (2, 4))
    batch = {"input_ids": tokens, "attention_mask": torch.tensor([[1, 1, 0, 0]] * 2), "labels": tokens}
    result = validate(model, [batch], forward=per_position)
    assert (result.count, result.loss) == (8, pytest.approx(model(**batch).loss.item()))


def causal(kind):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {
        "llama": {"intermediate_size": 16, "initializer_range": 0.5},
        "gpt2": {"initializer_range": 0.5},
        "bloom": {"initializer_range": 0.5},
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "init_std": 0.5},
    }
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **more[kind])
    ).eval()


ALONE = [torch.randint(3, 50, (length,), generator=torch.Generator().manual_seed(length)) for length in (8, 3, 4, 5)]


def as_if_alone(model):
    with torch.no_grad():
        losses = [cross_entropy(model(text[None]).logits[0, :-1], text[1:], reduction="none") for text in ALONE]
    return 16, pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def padded(side):
    tokens = nn.utils.rnn.pad_sequence(ALONE, True, padding_side=side)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def with_labels(batch, key, shift):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch | {key: nn.functional.pad(labels[:, shift:], (0, shift), value=-100)}


def packed():
    return {
        "input_ids": torch.cat(ALONE)[None],
        "position_ids": torch.cat([torch.arange(len(one)) for one in ALONE])[None],
    }


BATCHES = {
    "right": lambda: padded("right"),
    "left": lambda: padded("left"),
    "left, with labels": lambda: with_labels(padded("left"), "labels", 0),
    "left, with positions": lambda: (
        padded("left") | {"position_ids": (padded("left")["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    ),
    "packed": packed,
    "flattened": lambda: transformers.DataCollatorWithFlattening()([{"input_ids": text.tolist()} for text in ALONE]),
    "shift_labels": lambda: with_labels(padded("left"), "shift_labels", 1),
    "labels that are shifted already": lambda: with_labels(padded("right"), "labels", 1),
}


@pytest.mark.parametrize("form", BATCHES)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_text_is_scored_as_if_alone(kind, form):
    model = causal(kind)
    result = validate(model, [BATCHES[form]()], forward=next_token)
    assert (result.count, result.loss) == as_if_alone(model)


def test_left_padding_on_a_device(device):
    model = causal("gpt2")
    expected = as_if_alone(model)
    result = validate(model.to(device), [padded("left")], forward=next_token)
    assert (result.count, result.loss) == expected


def test_shift_labels_say_which_tokens_count():
    model, batch = causal("llama"), with_labels(with_labels(padded("right"), "labels", 0), "shift_labels", 1)
    batch["shift_labels"][0, :4] = -100
    result = validate(model, [batch], forward=next_token)
    assert (result.count, result.loss) == (12, pytest.approx(model(**batch).loss.item()))


@pytest.mark.parametrize("shift", [0, 1])
def test_a_causal_model_that_does_not_shift(shift):
    model, batch = causal("bart"), with_labels(padded("right"), "labels", shift)
    result = validate(model, [batch], forward=next_token)
    assert (result.count, result.loss) == as_if_alone(model)
    assert not shift or result.loss == pytest.approx(model(**batch).loss.item())


def test_packed_texts_that_would_see_each_other_are_a_question():
    with pytest.raises(ValueError, match="leave out the attention_mask"):
        validate(causal("llama"), [packed() | {"attention_mask": torch.ones(1, 20)}], forward=next_token)
    with pytest.raises(ValueError, match="takes no position_ids.*pad the texts"):
        validate(causal("bloom"), [packed()], forward=next_token)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tuning", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_prompt_tuning(tuning):
    import peft

    model = peft.get_peft_model(
        causal("llama"), getattr(peft, tuning)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    batch = with_labels(padded("right"), "labels", 0)
    validator = Validator(model, [padded("left")], forward=next_token)
    validator.track(model(**batch), batch)
    expected = pytest.approx(model(**batch).loss.item())
    assert (validator.run().loss, validator.best["train_loss"]) == (expected, expected)


class NanoGPT(nn.Embedding):
    def forward(self, tokens, targets=None):
        logits = super().forward(tokens)
        return (logits[:, -1:], None) if targets is None else (logits, cross_entropy(logits.transpose(1, 2), targets))


def test_the_advice_for_a_model_that_needs_its_labels_works():
    model, (tokens, targets) = NanoGPT(9, 9), torch.randint(9, (2, 3, 5))
    for forward in (None, per_position, lambda model, batch: (model(*batch)[0], batch[1])):
        with pytest.raises(ValueError, match=r"outputs.flatten\(0, -2\), labels.flatten\(\)"):
            validate(model, [(tokens, targets)], forward=forward)
    logits, loss = model(tokens, targets)
    validator = Validator(
        model, [(tokens, targets)], forward=lambda model, batch: (model(*batch)[0].flatten(0, -2), batch[1].flatten())
    )
    with pytest.raises(ValueError, match="Give track and Tally the same"):
        validator.track(logits, targets)
    validator.track(logits.flatten(0, -2), targets.flatten())
    assert [validator.run().loss, validator.best["train_loss"]] == pytest.approx([loss.item()] * 2)
