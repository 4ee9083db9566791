"""The report, as a reader uses it in a browser."""

import re
import shutil

import datasets
import pytest
import torch
from sklearn import metrics
from support import SAMPLE, Pairs, noisy, score
from test_validator import replay
from test_views import NASTY
from torch import nn
from torchvision.transforms import ToTensor

from torchtopk import load_dataset, load_model, validate, write_report


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(params=[1280, 375])
def show(request, browser, tmp_path):
    """Opens a report. Afterwards it must have raised no alert or error, fetched nothing, and fitted the width."""
    page, events = browser.new_page(viewport={"width": request.param, "height": 800}), []
    page.on("dialog", lambda dialog: events.append(dialog.dismiss()))
    page.on("pageerror", lambda error: events.append(error))
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or events.append(sent.url))

    def open_report(result, **options):
        write_report(result, tmp_path / "r.html", **options)
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_report
    assert not events and page.evaluate("document.documentElement.scrollWidth") <= request.param
    page.close()


def click(page, selector):
    """The sources of the mistakes that a click shows, and the line above them."""
    page.locator(selector).first.click()
    sources, note = page.locator("dialog figcaption small:first-child").all_inner_texts(), page.inner_text("dialog p")
    assert page.evaluate("(d => d.scrollWidth <= d.clientWidth)(document.querySelector('dialog'))")
    page.get_by_role("button", name="Close").click()
    return sources, note


@pytest.fixture(scope="module")
def clothes():
    """Fashion-MNIST, and each image's scores by its distance from the classes' means."""
    data = load_dataset("fashion-mnist", SAMPLE, transform=ToTensor())
    pixels = data.data.flatten(1) / 255
    means = torch.stack([pixels[data.targets == label].mean(0) for label in range(10)])
    return data, -torch.cdist(pixels, means).square() / 4


def test_clicking_a_class_a_confusion_and_a_group(show, clothes):
    data, outputs = clothes
    labels, guesses, sites = data.targets, outputs.argmax(1), torch.arange(1000) % 3
    page = show(score(outputs, labels), dataset=data, groups=sites)
    losses = nn.functional.cross_entropy(outputs.double(), labels, reduction="none")

    def worst_first(chosen):
        rows = (chosen & (guesses != labels)).nonzero()[:, 0]
        return [f"sample {row}" for row in rows[losses[rows].argsort(descending=True)].tolist()]

    recalls = metrics.recall_score(labels, guesses, average=None)
    assert page.locator("#classes td.name").all_inner_texts() == [data.classes[one] for one in recalls.argsort()]
    assert click(page, "#classes tbody tr")[0] == worst_first(labels == recalls.argmin())
    assert click(page, '#matrix [data-true="2"][data-guess="4"]')[0] == worst_first((labels == 2) & (guesses == 4))
    site = int(page.locator("#groups td.name").first.inner_text())
    assert click(page, "#groups tbody tr")[0] == worst_first(sites == site)
    assert page.locator("#to-check small:first-child").all_inner_texts() == worst_first(labels >= 0)[:24]
    assert page.locator("#to-check img").count() == 24 and "top-10" not in page.content()
    assert data.classes[recalls.argmin()] in page.inner_text("#findings") and "baseline" in page.inner_text(".figures")


def test_a_binary_report(show, clothes):
    data, outputs = clothes
    logits, is_shirt = outputs[:, 6] - outputs[:, [0, 2, 4]].amax(1), data.targets == 6
    page = show(score(logits, is_shirt, outputs="logits"), dataset=data, classes=["other", "shirt"])
    flagged = logits.sigmoid() > 0.3
    expected = [metrics.recall_score(is_shirt, flagged), metrics.recall_score(~is_shirt, ~flagged)]
    expected = [f"{value:.1%}" for value in (*expected, metrics.precision_score(is_shirt, flagged))]
    assert page.locator("#thresholds tbody tr").nth(4).inner_text().split() == [
        "0.3",
        str(int(flagged.sum())),
        *expected,
    ]
    assert len(click(page, '#confusions [data-true="1"]')[0]) == (is_shirt & (logits <= 0)).sum()
    assert "no better than always answering other" in page.inner_text("#findings") and "top-5" not in page.content()


@pytest.fixture(scope="module")
def imagenet(imagenet_sample):
    loaded = load_model("timm/resnet18.a1_in1k")
    images = loaded.images(imagenet_sample)
    return images, validate(loaded.module, images, fast=True)


def test_an_imagenet_report(show, imagenet):
    images, result = imagenet
    page = show(result, dataset=images)
    wrong = images.relative_paths[int((~result.hits(1)).nonzero()[0])]
    assert click(page, "#classes tbody tr") == ([wrong], "1 mistake, highest loss first.")
    assert page.locator("#classes [data-mistakes]").count() == 33 and len(click(page, "#confusions tbody tr")[0]) == 1


def test_a_large_report_is_under_5_mb_and_says_what_did_not_fit(show, tmp_path):
    outputs, targets = noisy(20_000, 3000)
    data = Pairs(torch.rand(1, 3, 200, 200).expand(20_000, -1, -1, -1), targets)
    names = [f"{number} {'<&' * 99}" for number in range(3000)]
    page = show(score(outputs, targets), dataset=data, classes=names, groups=torch.arange(20_000) % 2)
    shown, note = click(page, "#groups tbody tr")
    total, missing = (int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", note))
    assert 0 < len(shown) == total - missing and "did not fit" in note and click(page, "#confusions tbody tr")[0]
    assert (tmp_path / "r.html").stat().st_size < 5e6


def test_users_text_stays_text_and_tables_sort(show):
    outputs, targets = noisy(70)
    rows = datasets.Dataset.from_dict({"text": NASTY[:1] * 70, "x": outputs.tolist(), "label": targets.tolist()})
    rows = rows.with_format("torch", columns=["x", "label"])
    result, (*_, validator) = validate(nn.Identity(), rows), replay([2, 1])
    groups = ['"><img src=x onerror=alert(1)>', "</template>"] * 35
    page = show(result, dataset=rows, classes=NASTY, groups=groups, history=validator.history, about={"data": NASTY[0]})
    assert page.inner_text("#to-check blockquote") == NASTY[0] and click(page, "#groups tbody tr")[0]
    assert set(page.locator("#groups td.name").all_inner_texts()) == set(groups)
    for descending in (False, True):
        page.locator("#classes").get_by_role("button", name="samples").click()
        counts = list(map(int, page.locator("#classes td:nth-child(2)").all_inner_texts()))
        assert counts == sorted(targets.bincount().tolist(), reverse=descending)


@pytest.mark.parametrize(
    ("outputs", "finding"),
    [(torch.eye(3) * 9, "No class was taken for another"), (torch.full((3, 3), torch.nan), "hold NaN"),
     (torch.eye(3)[[1, 0, 2]], "what is labelled 0 comes out as 1")],
)  # fmt: skip
def test_findings_on_a_perfect_a_broken_and_a_misaligned_model(tmp_path, outputs, finding):
    labels = [0, 1, 2] * 20
    write_report(score(outputs.repeat(20, 1), labels), tmp_path / "r.html", dataset=Pairs(torch.rand(60, 5), labels))
    assert finding in (tmp_path / "r.html").read_text("utf-8")
