"""Transformers on text, against a plain loop and transformers' own Trainer. The weights are random."""

import tempfile
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import torchtopk

from .timing import race

LONGEST = 128


def texts(count, labels_for):
    """Of uneven length, as sentences are: 36 tokens on average."""
    lengths = np.random.default_rng(0).lognormal(3.4, 0.62, count).clip(4, LONGEST).astype(int)
    tokens = [torch.randint(1000, 20_000, (length,)) for length in lengths]
    return [{"input_ids": one, "attention_mask": torch.ones_like(one), "labels": labels_for(one)} for one in tokens]


def collate(samples, width=None):
    def padded(key, filler):
        values = [sample[key] for sample in samples]
        if not values[0].ndim:
            return torch.stack(values)
        longest = [torch.zeros(width or 1, dtype=torch.int64)]
        return pad_sequence(values + longest, batch_first=True, padding_value=filler)[:-1]

    return {key: padded(key, -100 if key == "labels" else 0) for key in samples[0]}


@torch.no_grad()
def plain_loop(model, loader, shifts=False):
    model.eval()
    hits = loss = count = 0
    for batch in loader:
        logits, labels = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits, batch["labels"]
        if shifts:
            logits, labels = logits[:, :-1], labels[:, 1:]
        logits, labels = logits.flatten(0, -2), labels.flatten()
        hits += (logits.argmax(1) == labels).sum().item()
        loss += cross_entropy(logits, labels, reduction="sum").item()
        count += (labels != -100).sum().item()
    return hits / count, loss / count


def with_trainer(model, loader):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    def accuracy(found):
        return {"top1": (found.predictions.argmax(-1) == found.label_ids)[found.label_ids != -100].mean()}

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(folder, per_device_eval_batch_size=loader.batch_size, **quiet)
        trainer = Trainer(model, arguments, loader.collate_fn, compute_metrics=accuracy)
        trainer.remove_callback(PrinterCallback)
        return [trainer.evaluate(loader.dataset)["eval_top1"]]


def ours(model, loader, **options):
    result = torchtopk.validate(model, loader, k=1, progress=False, **options)
    return result.accuracy[1], result.loss


def compare(title, model, loader, forward=None):
    is_causal = forward is torchtopk.next_token
    contenders = {
        "fast=True": partial(ours, model, loader, forward=forward, fast=True),
        "torchtopk": partial(ours, model, loader, forward=forward),
        "plain loop": partial(plain_loop, model, loader, is_causal),
    }
    if not is_causal:  # for which it would keep every token's scores
        contenders["Trainer.evaluate"] = partial(with_trainer, model, loader)
    race(title, contenders, 3 if is_causal else 1)


def run(args):
    import transformers

    classifier = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    sentences = texts(256, lambda tokens: tokens[0] % 2)
    compare("DistilBERT, 256 sentences padded by batch", classifier, DataLoader(sentences, 32, collate_fn=collate))
    to_longest = partial(collate, width=LONGEST)
    compare(f"The same, padded to {LONGEST}", classifier, DataLoader(sentences, 32, collate_fn=to_longest))

    tagger = transformers.DistilBertForTokenClassification(transformers.DistilBertConfig(num_labels=9))
    tagged = DataLoader(texts(128, lambda tokens: tokens % 9), 16, collate_fn=collate)
    compare("A tagger, 128 sentences padded by batch", tagger, tagged, torchtopk.per_position)

    distilgpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    full = [{"input_ids": one, "attention_mask": one > 0, "labels": one} for one in torch.randint(1, 999, (16, 128))]
    compare("distilgpt2, two batches of 8 x 128", distilgpt2, DataLoader(full, 8), torchtopk.next_token)
    uneven = DataLoader(texts(48, lambda tokens: tokens), 16, collate_fn=collate)
    compare("distilgpt2, 48 sentences padded by batch", distilgpt2, uneven, torchtopk.next_token)
