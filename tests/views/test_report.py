"""The report, as a reader uses it in a browser."""

import csv
import io
import re
import shutil
from dataclasses import replace

import datasets
import pytest
import torch
from sklearn import metrics
from support import SAMPLE, Pairs, noisy, score
from test_validator import replay
from test_views import NASTY
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms import ToTensor

from torchtopk import Tally, check, load_dataset, load_model, validate, write_report
from torchtopk.views import report


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Afterwards it must have raised no alert or error, fetched nothing, and fit a phone too."""
    context = browser.new_context(viewport={"width": 1280, "height": 800}, permissions=["clipboard-read"])
    page, events = context.new_page(), []
    page.set_default_timeout(10_000)
    page.on("dialog", lambda dialog: events.append(dialog.dismiss()))
    page.on("pageerror", lambda error: events.append(error))
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or events.append(sent.url))

    def open_report(result, **options):
        write_report(result, tmp_path / "r.html", **options)
        page.goto("about:blank")
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_report
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("dialog .body").evaluate("body => body.scrollWidth <= body.clientWidth")
    assert not events
    context.close()


def texts(page, selector):
    """As they are drawn, so with any white space that the style collapses gone."""
    return page.locator(selector).all_inner_texts()


def press(page, within, name):
    page.locator(within).get_by_role("button", name=name).last.click()


def on_every_page(page, within, selector):
    found, following = texts(page, f"{within} {selector}"), page.locator(within).get_by_text("Next", exact=True).last
    while following.get_attribute("aria-disabled") == "false":
        following.click()
        found += texts(page, f"{within} {selector}")
    return found


def saved(page, within):
    with page.expect_download() as download:
        press(page, within, "Save as CSV")
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def close(page):
    press(page, "dialog", "Close")
    page.wait_for_function("!history.state")


def click(page, selector):
    """The sources of the mistakes that a click shows."""
    page.locator(selector).first.click()
    sources = on_every_page(page, "dialog", ".source")
    close(page)
    return sources


def of_counts(*counts, **options):
    """A result in which class i has `counts[i]` samples, as (right, wrong)."""
    pairs = [
        (label, (label + (place >= right)) % len(counts))
        for label, (right, wrong) in enumerate(counts)
        for place in range(right + wrong)
    ]
    labels, guesses = torch.tensor(pairs).T
    return score(5 * torch.eye(len(counts))[guesses], labels, **options), labels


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

    weakest = metrics.recall_score(labels, guesses, average=None).argmin()
    assert click(page, "#classes tbody tr") == worst_first(labels == weakest)
    assert click(page, "#matrix tbody tr:nth-child(3) td:nth-child(6)") == worst_first((labels == 2) & (guesses == 4))
    site = int(texts(page, "#groups td.name")[0])
    assert click(page, "#groups tbody tr") == worst_first(sites == site)
    assert page.locator("#to-check img").count() == 24 and "top-10" not in page.content()
    assert on_every_page(page, "#to-check", ".source") == worst_first(labels >= 0)
    assert data.classes[weakest] in page.inner_text("#findings") and "baseline" in page.inner_text(".figures")


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_the_saved_tables_agree_with_scikit_learn(show):
    outputs, labels = noisy(900, 30)
    guesses, sites = outputs.argmax(1), torch.arange(900) % 7
    page = show(score(outputs, labels), groups=sites)
    precision, recall, f1, support = metrics.precision_recall_fscore_support(labels, guesses)
    rows = sorted(saved(page, "#classes"), key=lambda row: int(row["index"]))
    for title, expected in {"precision": precision, "top-1": recall, "F1": f1, "samples": support}.items():
        assert [float(row[title]) for row in rows] == pytest.approx(expected, abs=1e-6)
    balanced = {int(row["group"]): float(row["balanced"]) for row in saved(page, "#groups")}
    expected = {
        site: metrics.balanced_accuracy_score(labels[sites == site], guesses[sites == site]) for site in range(7)
    }
    assert balanced == pytest.approx(expected, abs=1e-6)
    matrix = torch.tensor(metrics.confusion_matrix(labels, guesses)).fill_diagonal_(0)
    counts = {
        (int(row["true_index"]), int(row["predicted_index"])): int(row["count"]) for row in saved(page, "#confusions")
    }
    assert counts == {(label, guess): matrix[label, guess] for label, guess in matrix.nonzero().tolist()}


def test_a_group_opens_with_its_commonest_confusions(show, clothes):
    data, outputs = clothes
    sites = torch.arange(1000) % 3
    page = show(score(outputs, data.targets), dataset=data, groups=[f"site {site}" for site in sites.tolist()])
    page.get_by_role("button", name="site 1").click()
    matrix = torch.tensor(metrics.confusion_matrix(data.targets[sites == 1], outputs.argmax(1)[sites == 1]))
    commonest = matrix.fill_diagonal_(0).flatten().topk(5).values.tolist()
    assert list(map(int, texts(page, "dialog td:nth-child(3)"))) == commonest
    assert texts(page, "dialog .note") == [f"{matrix.sum()} mistakes among 333 samples."]
    page.locator("dialog tbody tr").first.click()
    assert on_every_page(page, "dialog", ".group") == ["group site 1"] * commonest[0]
    page.go_back()
    assert page.inner_text("dialog h2") == "Group site 1"


@pytest.fixture(scope="module")
def defects():
    """A confident model, for which no threshold from 0.01 up finds 95% of the defects."""
    generator = torch.Generator().manual_seed(0)
    labels = (torch.arange(10_000) >= 1999).long()
    outputs = 5 * torch.randn(10_000, 2, generator=generator) + torch.tensor([[5.0, 0], [0, 14]])[labels]
    return score(outputs, labels), outputs.softmax(1), labels


def ask(page, measure, text):
    """The threshold that the page gives, and the numerators and denominators of its three figures."""
    page.select_option("[name=measure]", measure)
    page.fill("[name=typed]", text)
    counts = [tuple(map(int, one.replace(",", "").split(" of "))) for one in texts(page, ".typed small")]
    return texts(page, ".typed td")[1], counts


def test_thresholds_are_for_the_chosen_class_and_start_with_the_rarer(show, defects):
    result, chances, labels = defects
    page = show(result, classes=["defect", "ok"])
    assert page.input_value("[name=positive]") == "defect"
    for positive, name in enumerate(["defect", "ok"]):
        page.select_option("[name=positive]", name)
        area = metrics.average_precision_score(labels == positive, chances[:, positive])
        assert texts(page, ".figures [data-positive]:visible") == [f"average precision\n{area:.3f}\nfor {name}"]
        for measure, text, target in [
            ("recall", "95", 0.95), ("recall", "0,999", 0.999), ("recall", "100%", 1), ("recall", "1 %", 0.01),
            ("precision", "90", 0.9), ("precision", "99.5", 0.995),
            ("threshold", "0.3", 0.3), ("threshold", "1e-6", 1e-6),
        ]:  # fmt: skip
            threshold, counts = ask(page, measure, text)
            flagged = chances[:, positive] >= float(threshold)
            passed, false_alarms, missed, found = metrics.confusion_matrix(labels == positive, flagged).ravel()
            assert counts == [(found, found + missed), (found, found + false_alarms), (passed, passed + false_alarms)]
            if measure == "threshold":
                assert float(threshold) == target
            else:
                expected = result.threshold(positive=positive, **{measure: target})
                assert counts[1] == (expected.hits, expected.count)
                assert float(threshold) == pytest.approx(expected.threshold, rel=1e-3)


def test_a_recall_just_under_its_target_does_not_pass_for_it(show, defects):
    result, chances, _ = defects
    page = show(result)
    ask(page, "threshold", str(chances[:1999, 0].topk(1900).values[-2:].mean().item()))
    assert texts(page, ".typed td")[2] == "94.997%\n1,899 of 1,999"
    assert ask(page, "recall", "95")[1][0] == (1900, 1999)
    assert saved(page, "#thresholds")[0]["false_negatives"] == "99"
    for bad in ("101", "0", "-3", "most"):
        page.fill("[name=typed]", bad)
        assert not texts(page, ".typed") and "percentage" in page.inner_text("output")


def test_a_target_that_no_threshold_reaches_and_outputs_that_are_not_finite(show):
    page = show(score([[0, 3.0], [0, 2], [torch.nan, 0], [0, -1], [0, -2]], [0, 1, 1, 0, 0]))
    assert ask(page, "precision", "60") == ask(page, "recall", "60") == ("No threshold reaches it.", [])
    assert ask(page, "recall", "50")[1] == [(1, 2), (1, 2), (2, 3)]
    assert ask(page, "threshold", "1")[1] == [(0, 2), (3, 3)] and "No threshold" in page.inner_text("#declining")


def test_more_classes_get_the_confidence_for_an_accuracy(show, clothes):
    data, outputs = clothes
    result = score(outputs, data.targets)
    page = show(result)
    confidence, guesses = outputs.softmax(1).max(1)
    for line, target in zip(texts(page, "#declining tbody tr"), (0.95, 0.99), strict=True):
        answers = confidence >= float(line.split()[2])
        hits = int(metrics.accuracy_score(data.targets[answers], guesses[answers], normalize=False))
        assert f"{hits} of {answers.sum()}" in line and f"{answers.sum()} of 1,000" in line
        assert answers.sum() == result.threshold(accuracy=target).count


@pytest.fixture(scope="module")
def imagenet(imagenet_sample):
    loaded = load_model("timm/resnet18.a1_in1k")
    images = loaded.images(imagenet_sample)
    return images, validate(loaded.module, images, fast=True)


def test_an_imagenet_report(show, imagenet):
    images, result = imagenet
    page = show(result, dataset=images)
    wrong = images.relative_paths[int((~result.hits(1)).nonzero()[0])]
    assert click(page, "#classes tbody tr") == [wrong] and len(click(page, "#confusions tbody tr")) == 1
    assert len(saved(page, "#to-check")) == 33 and "no class to be clearly weaker" in page.inner_text("#findings")


def test_at_imagenets_size_every_mistake_is_there_and_the_first_have_pictures(show, tmp_path):
    labels, skills = torch.arange(50_000) % 1000, torch.linspace(3, 7, 1000)[torch.randperm(1000)]
    planted = torch.randperm(50_000)[:60]
    photo = nn.functional.interpolate(torch.rand(1, 3, 24, 24), 128, mode="bilinear")  # as large a JPEG as a real one
    data = Pairs(photo.expand(50_000, -1, -1, -1), labels.clone())
    data.answers[planted] = (labels[planted] + 500) % 1000
    data.paths = [f"/data/imagenet/val/n{index % 1000:08d}/ILSVRC2012_val_{index:08d}.JPEG" for index in range(50_000)]
    tally = Tally()
    for rows in torch.arange(50_000).split(1000):
        margins = skills + 20 * torch.isin(rows, planted)
        tally.update(torch.randn(1000, 1000) + margins.diag(), data.answers[rows])
    result = replace(tally.result(), paths=data.paths)
    page = show(result, dataset=data, groups=torch.arange(50_000) % 600)
    assert (tmp_path / "r.html").stat().st_size < 10e6

    paths = [row["path"] for row in saved(page, "#to-check")]
    assert sorted(paths) == sorted(data.paths[index] for index in (~result.hits(1)).nonzero()[:, 0])
    assert set(paths[:60]) == {data.paths[index] for index in planted} and len(saved(page, "#groups")) == 600
    for _ in range(3):
        assert page.locator("#to-check img").count() == 24
        press(page, "#to-check", "Next")
    for table in ("#classes", "#confusions"):
        page.locator(f"{table} tbody tr").nth(4).click()
        assert page.locator("dialog img").count() == page.locator("dialog figure").count() > 0
        close(page)
    strong = int(saved(page, "#classes")[600]["index"])
    page.get_by_placeholder("Search classes").fill(str(strong))
    page.locator("#classes").get_by_role("button", name=str(strong), exact=True).click()
    assert len(texts(page, "dialog .source")) == ((data.answers == strong) & ~result.hits(1)).sum()


def test_the_page_names_a_limit_that_it_reaches(show, monkeypatch, defects):
    monkeypatch.setattr(report, "MAX_ROWS", 100)
    result, chances, labels = defects
    page = show(result, groups=torch.arange(10_000) % 600)
    wrong = result.count - result.count_hits(1)
    assert texts(page, ".cut") == [
        "This file holds 100 of these 600 groups.",
        f"This file holds 100 of these {wrong} mistakes.",
    ]
    assert "holds 100 of the" in page.inner_text("body")
    for measure, text in (("recall", "95"), ("threshold", "0.3")):
        threshold, counts = ask(page, measure, text)
        flagged = (-result.samples.score).float().sigmoid() >= float(threshold)
        assert counts[1] == (flagged[:1999].sum(), flagged.sum())
    page.locator("#classes tbody tr").first.click()
    assert texts(page, "dialog .note")[0].startswith(
        f"{(chances[:1999, 0] < 0.5).sum()} mistakes among 1,999 samples. This"
    )


def test_one_wrong_sample_does_not_make_the_weakest_class_or_group(show):
    result, labels = of_counts((0, 1), (540, 60), (366, 234), (0, 1), (0, 1), (0, 1), (570, 30))
    page = show(result, classes=list("abcdefg"), groups=labels)
    assert texts(page, "#classes td.name")[:2] == ["c", "b"] and texts(page, "#groups td.name")[:2] == ["2", "1"]
    assert "The weakest class is c (366 of 600 right, 61%)." in texts(page, "#findings li")
    assert "The weakest group is 2 (366 of 600 right, 61%)." in texts(page, "#findings li")


def test_beating_the_baseline_is_judged_by_group(show):
    result, _ = of_counts((40, 20), (40, 20))
    patients = torch.arange(120) // 20
    assert "model beats" in show(result).inner_text("#findings")
    assert "not clearly better" in show(result, groups=patients).inner_text("#findings")


def test_groups_that_differ_by_chance_are_not_called_weak(show):
    page = show(score(*noisy(4000)), groups=torch.arange(4000) % 200)
    assert "no group to be clearly weaker" in page.inner_text("#findings")


def test_names_are_told_apart_and_shown_as_written(show):
    written = [
        "Corn_(maize)___healthy",
        "Corn_(maize)___Common_rust_",
        "柴犬",
        "می\u200cخواهم",
        "ねこ\u3000ミケ",
        "a\xa0b",
        "a  b",
    ]
    names = [*written, "crane", "crane", *(f"{'x' * 60}{middle}{'y' * 60}" for middle in "12")]
    page = show(of_counts(*[(3, 1)] * len(names))[0], classes=names)
    for selector in ("#classes td.name", "#matrix thead th", "#matrix tbody th"):
        shown = texts(page, selector)
        assert shown[:9] == [*written, "crane [7]", "crane [8]"] and len(set(shown)) == len(names)
    heading = page.locator("#matrix thead bdi").nth(2)
    first, second = heading.evaluate(PLACES_OF_LETTERS)
    assert first < second and [row["class"] for row in saved(page, "#classes")] == names
    page.get_by_placeholder("Search classes").fill("COMMON RUST")
    assert texts(page, "#classes td.name") == [written[1]] and len(saved(page, "#classes")) == 1


PLACES_OF_LETTERS = """name => [0, 1].map(place => {
    const range = new Range();
    range.setStart(name.firstChild, place);
    range.setEnd(name.firstChild, place + 1);
    return range.getBoundingClientRect().top;
})"""


def test_paths_are_shown_copied_and_saved_exactly(show):
    paths = ["a/two  spaces.png", "Screenshot at 9.41.00\u202fAM.png", 'b/"x", y;\xa0z.png', "/top.png", "=1+1.png"]
    data = Pairs(torch.tensor([[9.0 - place, 0] for place in range(5)]), [1] * 5)
    data.paths = paths
    page = show(validate(nn.Identity(), data))
    assert texts(page, "#to-check .source") == paths
    for place, path in enumerate(paths):
        page.locator("#to-check .source").nth(place).click()
        page.keyboard.press("Control+c")
        assert clipboard(page) == path
    press(page, "#to-check", "Copy")
    copied = list(csv.DictReader(io.StringIO(clipboard(page)), delimiter="\t"))
    assert copied == saved(page, "#to-check") and [row["path"] for row in copied] == [*paths[:4], "'=1+1.png"]


@pytest.mark.parametrize("k", [1, 3])
def test_a_card_gives_the_labels_probability_and_does_not_call_it_correct(show, k):
    page = show(score(torch.tensor([[0.1, 0.7, 0.2]]).log(), [0], k=k), classes=["cat", "dog", "fox"])
    assert texts(page, ".bar")[-1].split() == ["label:", "cat", "10.0%"] and "✓" not in page.inner_text("#to-check")
    red, green, _ = colour(page, ".bar.label", "color")
    assert red > green


def colour(page, selector, name):
    return list(map(int, re.findall(r"\d+", page.locator(selector).evaluate(f"one => getComputedStyle(one).{name}"))))


def test_the_dialog_closes_on_back_and_on_a_click_outside_but_not_on_a_drag(show):
    page = show(score(*noisy()))
    dialog, address = page.locator("dialog"), page.url
    page.locator("#classes tbody tr").first.click()
    page.go_back()
    assert dialog.is_hidden() and page.url == address

    page.locator("#classes tbody tr").first.click()
    for start, end in (((640, 400), (5, 5)), ((5, 5), (640, 400))):
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*end)
        page.mouse.up()
        assert dialog.is_visible()
    page.locator("dialog tbody tr").first.click()
    page.mouse.click(5, 5)
    page.wait_for_function("!history.state")
    assert dialog.is_hidden() and page.url == address

    page.locator("#classes tbody tr").first.click()
    page.reload()
    assert dialog.is_hidden()


def test_the_focus_is_never_covered(show):
    page = show(score(*noisy(3000, 60)))
    is_in_sight = """() => {
        const { x, y, width, height } = document.activeElement.getClientRects()[0];
        return document.activeElement.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }"""
    page.locator("#classes tbody button").last.focus()
    for _ in range(20):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(is_in_sight)
    page.set_viewport_size({"width": 375, "height": 400})
    page.locator("#classes tbody tr").first.click()
    page.locator("dialog").get_by_text("Save as CSV").last.focus()
    for _ in range(15):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(is_in_sight)


def test_a_phone_reaches_every_column_and_dark_mode_is_dark(show):
    page = show(score(*noisy(900, 15)), groups=[0, 1, 2] * 300, about={"a" * 99: "/long" * 99})
    page.set_viewport_size({"width": 375, "height": 800})
    for table in ("#classes", "#groups", "#confusions", "#matrix"):
        for heading in page.locator(f"{table} thead th").all():
            heading.scroll_into_view_if_needed()
            box = heading.bounding_box()
            assert box["x"] >= 0 and box["x"] + box["width"] <= 375
    page.emulate_media(color_scheme="dark")
    assert max(colour(page, "body", "backgroundColor")) < 60 < 180 < min(colour(page, "body", "color"))


def test_remarks_own_metrics_and_leaks_are_shown(show):
    images, labels = torch.rand(40, 3, 20, 20), torch.arange(40) % 4
    model = nn.Sequential(nn.Flatten(), nn.Linear(1200, 4))
    val, train = (
        TensorDataset(images[:30], labels[:30]),
        TensorDataset(images[10:], labels[10:].index_fill(0, torch.tensor(5), 0)),
    )
    result = validate(model, val, criterion=nn.NLLLoss(), metrics={"kappa": lambda outputs, targets: 0.625})
    page = show(result, dataset=val, leaks=check(model, val, train=train).leaks)
    assert result.remarks and texts(page, ".cautions li") == result.remarks
    assert {"kappa\n0.6250", f"criterion\n{result.criterion:.4f}"} <= set(texts(page, ".figures div"))
    rows = saved(page, "#leaks")
    assert rows[0] == {"validation": "item 15", "training": "item 5", "labels_differ": "true"} and len(rows) == 20
    sources = page.locator("#leaks img").evaluate_all("images => images.map(image => image.src)")
    assert len(sources) == 24 and sources[::2] == sources[1::2] and len(set(sources)) == 12


def test_users_text_stays_text_and_tables_sort(show):
    outputs, targets = noisy(70)
    rows = datasets.Dataset.from_dict({"text": NASTY[:1] * 70, "x": outputs.tolist(), "label": targets.tolist()})
    rows = rows.with_format("torch", columns=["x", "label"])
    result, (*_, validator) = validate(nn.Identity(), rows), replay([2, 1])
    groups = ['"><img src=x onerror=alert(1)>', "</script><!--"] * 35
    page = show(result, dataset=rows, classes=NASTY, groups=groups, history=validator.history, about={"data": NASTY[0]})
    assert page.inner_text("#to-check blockquote") == NASTY[0] and click(page, "#groups tbody tr")
    assert set(texts(page, "#groups td.name")) == set(groups)
    assert {row["class"] for row in saved(page, "#classes")} == {"'" * (name[0] in "='") + name for name in NASTY}
    for descending in (False, True):
        press(page, "#classes", "samples")
        counts = list(map(int, texts(page, "#classes td:nth-child(2)")))
        assert counts == sorted(targets.bincount().tolist(), reverse=descending)


@pytest.mark.parametrize(
    ("outputs", "finding"),
    [(torch.eye(3) * 9, "No class was taken for another"), (torch.full((3, 3), torch.nan), "hold NaN"),
     (torch.eye(3)[[1, 0, 2]], "what is labelled 0 comes out as 1")],
)  # fmt: skip
def test_findings_on_a_perfect_a_broken_and_a_misaligned_model(show, outputs, finding):
    labels = [0, 1, 2] * 20
    page = show(score(outputs.repeat(20, 1), labels), dataset=Pairs(torch.rand(60, 5), labels))
    assert finding in page.inner_text("body")
