import csv
import itertools
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from support import SAMPLE, Pairs, colour_model, noisy, same_samples, save_images, score
from test_validator import replay
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchtopk
from torchtopk.views.style import GREEN, GREY

NASTY = [
    "<script>alert(1)</script>",
    "$\\broken{$",
    "=cmd|' /C calc'!A0",
    "'quoted",
    "a, b",
    "very long name " * 8,
    "{{ 7*7 }}",
]


def texts(figure):
    return "\n".join(text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text")))


def pictures_of(outputs, targets):
    return Pairs(torch.rand(len(targets), 3, 8, 8), targets)


def test_the_right_image_is_drawn_after_a_shuffled_pass():
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.3], [0.1])])
    whole = torchtopk.load_dataset("fashion-mnist", SAMPLE, transform=transform)
    loader = DataLoader(Subset(whole, range(100, 300)), 32, shuffle=True)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    figure = torchtopk.plot_predictions(torchtopk.validate(model, loader), loader, select=[7, 150])
    for cell, index in enumerate([107, 250]):
        image, bars = figure.axes[2 * cell : 2 * cell + 2]
        assert np.array_equal(image.images[0].get_array()[..., 0], whole.data[index])
        chances, order = model(whole[index][0]).softmax(1)[0].sort(descending=True)
        assert [bar.get_width() for bar in bars.patches] == pytest.approx(chances.tolist(), abs=1e-5)
        assert [label.get_text() for label in bars.get_yticklabels()] == [whole.classes[one] for one in order]
        colours = [GREEN if one == whole.targets[index] else GREY for one in order]
        assert [to_hex(bar.get_facecolor()) for bar in bars.patches] == colours


def test_selections_and_titles():
    outputs = torch.tensor([[9.0, 0, 0], [0, 0.1, 0], [0, 5, -9], [0, 9, 7]])
    result, data = score(outputs, [0, 1, 2, 2], k=2), pictures_of(outputs, [0, 1, 2, 2])
    for select, title in {
        None: "✗ Wrong. Predicted: 1 (99.3%)\nTrue: 2 (not in the top 2)",
        "unsure": "✓ Right. Predicted: 1 (35.6%)\nTrue: 1",
        (3,): "✗ Wrong. Predicted: 1 (88.1%)\nTrue: 2",
    }.items():
        assert torchtopk.plot_predictions(result, data, select=select, count=1).texts[0].get_text() == title
    assert len(torchtopk.plot_predictions(result, data, select="mistakes").texts) == 2
    unlabelled = torchtopk.plot_predictions(torchtopk.predict(nn.Identity(), outputs), data.inputs * 7 - 3)
    assert unlabelled.texts[0].get_text() == "Predicted: 0 (100.0%)"
    data.classes = ["unknown"]  # the one folder of an ImageFolder of unlabelled images
    assert "unknown" not in texts(torchtopk.plot_predictions(torchtopk.predict(nn.Identity(), outputs), data))
    for options in ({"select": [9]}, {"select": "best"}, {"classes": ["a"]}):
        with pytest.raises(ValueError, match="expected|select must"):
            torchtopk.plot_predictions(result, data, **options)


@pytest.mark.parametrize("classes", [7, 1000])
def test_names_stay_text_and_inside_the_plots(classes):
    outputs, targets = noisy(300, classes)
    result, names = score(outputs, targets), list(itertools.islice(itertools.cycle(NASTY), classes))
    for figure in (
        torchtopk.plot_predictions(result, pictures_of(outputs, targets), classes=names),
        torchtopk.plot_confusion(result, classes=names),
    ):
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        box = figure.get_tightbbox(canvas.get_renderer())
        assert NASTY[1] in texts(figure) and min(box.x0, box.y0) >= 0
        assert box.x1 <= figure.get_figwidth() and box.y1 <= figure.get_figheight()


def test_history_marks_the_best_pass_and_the_onset_of_overfitting():
    *_, validator = replay([3, 1, 2, 3, 4, 5], [6, 5, 4, 3, 2, 1])
    figure = torchtopk.plot_history(validator.history)
    assert "best (step 2)" in texts(figure) and "overfitting (step 5)" in texts(figure)
    assert list(figure.axes[0].lines[1].get_ydata()) == pytest.approx([3, 1, 2, 3, 4, 5])
    with pytest.raises(ValueError, match="empty"):
        torchtopk.plot_history([])


def test_a_plot_is_a_figure_that_a_notebook_shows():
    result = score(*noisy())
    figure = torchtopk.plot_calibration(result)
    assert f"{result.calibration().error:.2%}" in texts(figure) and figure._repr_png_().startswith(b"\x89PNG")
    assert isinstance(pickle.loads(pickle.dumps(figure)), Figure)


def test_the_csv_is_safe_in_a_spreadsheet_and_reads_back_whole(tmp_path):
    save_images(tmp_path / "val", ["=red_1.png", "'blue_1.png", "-red_2.png"])
    (tmp_path / "l.json").write_text('{"=red_1.png": "@red", "\'blue_1.png": "+blue", "-red_2.png": "+blue"}')
    images = torchtopk.ImageSet(tmp_path / "val", labels=tmp_path / "l.json", transform=transforms.ToTensor())
    result = torchtopk.validate(colour_model(("blue", "red")), images)
    torchtopk.write_predictions(result, tmp_path / "p.csv", classes=images.classes)
    with open(tmp_path / "p.csv", encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    assert rows[3][:4] == ["2", "'=red_1.png", "1", "'@red"] and not any(
        cell[0] in "=+-@" for row in rows for cell in row
    )
    back = torchtopk.read_predictions(tmp_path / "p.csv")
    assert same_samples(back, result) and list(back.paths.values()) == images.relative_paths


def test_results_from_different_folders_are_not_compared(tmp_path):
    folders = [save_images(tmp_path / name, [f"blue/{name}.png", "red/x.png"]) for name in "ab"]
    sets = [torchtopk.ImageSet(folder, transform=transforms.ToTensor()) for folder in folders]
    with pytest.raises(ValueError, match="different data.*blue/a.png"):
        torchtopk.compare(*(torchtopk.validate(colour_model(("blue", "red")), images) for images in sets))


def test_paths_are_written_for_an_image_folder_and_for_new_images(tmp_path):
    folder = ImageFolder(save_images(tmp_path / "val", ["blue/a.png", "red/b.png"]), transforms.ToTensor())
    model, loader = colour_model(("blue", "red")), DataLoader(Subset(folder, [1, 0]), shuffle=True)
    for run, has_labels in ((torchtopk.validate, True), (torchtopk.predict, False)):
        torchtopk.write_predictions(
            pickle.loads(pickle.dumps(run(model, loader))), tmp_path / "p.csv", classes=folder.classes
        )
        with open(tmp_path / "p.csv", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        assert [(row["path"], row["class_1"]) for row in rows] == [("red/b.png", "red"), ("blue/a.png", "blue")]
        assert ("true_class" in rows[0]) == has_labels


def test_crops_of_one_file_are_compared_by_index():
    data = Pairs(*noisy(4))
    data.paths = ["a.jpg"] * 4
    assert torchtopk.compare(*[torchtopk.validate(nn.Identity(), data)] * 2).count == 4


def test_calibration_draws_no_line_through_a_handful_of_samples():
    result = score([[9.0, 0]] * 50 + [[0.1, 0]] * 3, [0] * 53)
    drawn = {line.get_label(): line for line in torchtopk.plot_calibration(result).axes[0].lines}
    assert len(drawn["model"].get_xdata()) == 1 and drawn["under 20 samples: too few to say"].get_linestyle() == "None"


def draw(result, dataset, tmp_path):
    """Both of the functions that show a dataset's pictures, as callables."""
    plot = partial(torchtopk.plot_predictions, result, dataset, count=1)
    return [plot, partial(torchtopk.write_report, result, tmp_path / "r.html", dataset=dataset)]


def test_a_dataset_other_than_the_scored_one_is_refused(tmp_path):
    whole = TensorDataset(torch.rand(200, 1, 3, 3), torch.arange(200) % 4)
    model = nn.Sequential(nn.Flatten(), nn.Linear(9, 4))
    part, other_part = random_split(whole, [100, 100])
    (shuffled,) = random_split(whole, [200])
    of_part, of_batches = (torchtopk.validate(model, data) for data in (part, list(DataLoader(part, 32))))
    folders = [
        ImageFolder(save_images(tmp_path / name, [f"blue/{name}.png", "red/x.png"]), transforms.ToTensor())
        for name in "ab"
    ]
    for result, dataset, cause in [
        (of_part, whole, "had 100 items and this has 200"),
        (of_part, DataLoader(other_part), "other indices"),
        (of_batches, whole, "had the label"),
        (torchtopk.validate(model, shuffled), whole, "had the label"),
        (torchtopk.validate(model, whole), TensorDataset(*(column.flip(0) for column in whole.tensors)), "the label"),
        (torchtopk.validate(colour_model(("blue", "red")), folders[0]), folders[1], "was 'blue/a.png'"),
    ]:
        for function in draw(result, dataset, tmp_path):
            with pytest.raises(ValueError, match=f"expected the dataset that was scored, but .*{cause}"):
                function()
    with pytest.raises(ValueError, match="had 100 items"):
        torchtopk.plot_predictions(torchtopk.predict(model, part), whole)

    renumbered = torchtopk.validate(model, part, forward=lambda model, batch: (model(batch[0]), 3 - batch[1]))
    for result, same in ((renumbered, part), (of_batches, part), (of_part, whole.tensors[0][part.indices])):
        for function in draw(result, same, tmp_path):
            function()


def test_plots_tell_apart_names_that_would_read_alike():
    names = ["crane", "crane", *(f"{'x' * 40}{middle}{'y' * 40}" for middle in "12"), "a\xa0b"]
    figure = torchtopk.plot_confusion(score(*noisy(classes=5)), classes=names)
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert len(set(labels)) == 5 and labels[0] == "crane [0]" and labels[4] == names[4]
