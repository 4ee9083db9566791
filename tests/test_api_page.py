"""docs/api.md is what the docstrings say, and its examples print what they show."""

import doctest
import re
import runpy
import sys

import pytest
from support import ROOT, SAMPLE

import torchtopk

PAGE = (ROOT / "docs/api.md").read_text("utf-8")
INTRODUCTION, *_parts = re.split(r"^### (.*)\n", PAGE, flags=re.MULTILINE)
ENTRIES = dict(zip(_parts[::2], _parts[1::2], strict=True))


def examples(text):
    return re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)


def run(example, names):
    """Returns the names that there are afterwards."""
    test, report = doctest.DocTestParser().get_doctest(example, names, "example", "docs/api.md", 0), []
    outcome = doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
    assert outcome.attempted and not outcome.failed, "".join(report)
    return test.globs


def set_up(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (folder / "fashion-mnist-sample").symlink_to(SAMPLE)
    (example,) = examples(INTRODUCTION)
    return run(example, {"__name__": "__main__"})


def test_the_page_is_up_to_date():
    built = runpy.run_path(str(ROOT / "docs/build_api.py"))["build"]()
    assert built == PAGE, "run python docs/build_api.py"


def test_every_public_name_has_an_entry():
    assert {*torchtopk.__all__, "lightning.Validate"} <= ENTRIES.keys()


@pytest.mark.parametrize("name", ENTRIES)
def test_every_name_method_and_attribute_has_an_example(name):
    assert [part for part in ENTRIES[name].split("\n#### ") if not examples(part)] == []
    shown = "".join(examples(ENTRIES[name]))
    attributes = re.findall(r"^\| `(\w+)` \| `[^`]+` \|", ENTRIES[name], re.MULTILINE)
    assert [one for one in attributes if not re.search(rf"\.{one}\b", shown)] == []


@pytest.mark.parametrize("name", ENTRIES)
def test_the_examples_print_what_they_show(name, tmp_path_factory, monkeypatch):
    for example in examples(ENTRIES[name]):
        run(example, set_up(tmp_path_factory.mktemp("example"), monkeypatch))
