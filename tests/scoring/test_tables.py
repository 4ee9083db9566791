"""Class names, and tables that people can read."""

import csv

import pandas
import pytest
import torch
from support import noisy, score
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchtopk
from torchtopk import validate

NAMES = ["<b>defect", "ok\x1b"]


def named(names=NAMES, count=90):
    data = TensorDataset(*noisy(count, len(names)))
    data.classes, data.paths = names, [f"{number}.png" for number in range(count)]
    return data


@pytest.fixture
def result():
    return validate(nn.Identity(), DataLoader(named(), 16, shuffle=True), k=1)


def test_the_tables_carry_names_and_go_into_pandas(result):
    outputs, labels = named().tensors
    true, predicted = (pandas.Series(NAMES)[column.tolist()].tolist() for column in (labels, outputs.argmax(1)))
    samples = pandas.DataFrame(result.per_sample()).set_index("index").sort_index()
    assert (samples.true_name.tolist(), samples.predicted_name.tolist()) == (true, predicted)
    assert samples.path.tolist() == named().paths and samples.top1.mean() == result.accuracy[1]
    assert samples.probability.tolist() == pytest.approx(outputs.softmax(1).amax(1).tolist())
    assert pandas.DataFrame(result.per_class()).set_index("name").support.to_dict() == {n: true.count(n) for n in NAMES}
    confusions = pandas.DataFrame(result.confusions()).set_index(["true_name", "predicted_name"])["count"]
    assert confusions.to_dict() == samples[~samples.top1].groupby(["true_name", "predicted_name"]).size().to_dict()


def test_tables_print_in_columns_and_keep_names_as_text(result):
    heading, *rows = str(result.per_class()).splitlines()
    assert heading.split() == ["class", "name", "support", "top1", "precision", "recall", "f1"]
    assert [row.split()[1] for row in rows] == ["<b>defect", "ok\\x1b"] and len({len(heading), *map(len, rows)}) == 1
    for shown in (result.per_class(), result.confusions(), result.per_sample()):
        assert "&lt;b&gt;defect" in shown._repr_html_() and "<b>" not in shown._repr_html_()
    assert (
        repr(result.per_sample()).endswith("... and 30 more rows") and len(str(result.per_sample()).splitlines()) == 91
    )
    assert str(score(torch.eye(2), [0, 1]).confusions()) == "(no rows)"


def test_a_comparison_displays_its_verdict(result):
    assert "could be noise" in repr(torchtopk.compare(result, result))


def test_the_positive_class_is_named_wherever_auroc_is():
    result = validate(nn.Identity(), named(["ok", "<i>defect"]))
    assert "AUROC (positive: &lt;i&gt;defect)" in result._repr_html_()
    assert result.to_dict()["positive_class"] == "<i>defect"
    assert result.threshold(positive="ok", recall=0.9) == result.threshold(positive=0, recall=0.9)


def test_files_and_plots_use_the_results_names(tmp_path):
    result = validate(nn.Identity(), named(["cat", "=dog"]))
    torchtopk.write_predictions(result, path := tmp_path / "predictions.csv")
    assert {row["true_class"] for row in csv.DictReader(path.open(encoding="utf-8-sig"))} == {"cat", "'=dog"}
    assert torchtopk.read_predictions(path).classes == ["cat", "=dog"]
    assert [label.get_text() for label in torchtopk.plot_confusion(result).axes[0].get_yticklabels()] == ["cat", "=dog"]


def test_names_are_taken_only_where_they_are_the_outputs():
    class Stream(IterableDataset):
        classes = NAMES

        def __iter__(self):
            return iter(named())

    def classes_of(data, forward=None):
        return validate(nn.Identity(), data, forward=forward).classes

    assert classes_of(named(), lambda _, batch: batch) == classes_of(DataLoader(Stream(), 8)) == NAMES
    assert classes_of(named(), lambda _, batch: (batch[0], 1 - batch[1])) is None
    too_many = named()
    too_many.classes = ["a", "b", "c"]
    assert classes_of(too_many) is None
