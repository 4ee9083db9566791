"""Label files and class lists, as people save them."""

import csv
import io
import json
import re
from importlib import resources

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import COLOURS, colour_model, save_images
from torchvision.transforms import ToTensor

from torchtopk import ImageSet, Question, validate
from torchtopk.sources.labels import class_list, label_file
from torchtopk.sources.labels.class_list import imagenet_lines

IMAGES = ["001.JPEG", "002.JPEG", "my café.JPEG"]
TARGETS = [235, 965, 0]


def read_labels(path, images, column):
    return label_file.read_labels(path, path.parent, images, column).labels


def read_classes(source):
    return class_list.read_classes(source).entries


@pytest.fixture
def targets(tmp_path):
    def read(text, name="labels.txt", **options):
        (tmp_path / name).write_text(text, "utf-8")
        root = save_images(tmp_path / "val", IMAGES)
        return ImageSet(root, labels=tmp_path / name, classes=imagenet_lines(), **options).targets

    return read


@pytest.mark.parametrize(
    "text",
    [
        "001.JPEG 235\n002.JPEG 965\nmy café.JPEG 0\n",
        "001.JPEG German shepherd\n002.JPEG   burrito\nmy café.JPEG tench, Tinca tinca",
        "id,breed\nmy café,tench\n002,BURRITO\n001,german_shepherd\n",
        "id,label\n1,2.35e+02\n2,9.650000E+02\nmy café,0E+00\n",
        "id,label\n1,235.0\n2,965.0\nmy café,0.0\n",
        "label;file\nGerman shepherd;C:\\val\\001.jpeg\nburrito;./002.JPEG\ntench;val/my cafe\u0301.JPEG\n",
        "ImageId,PredictionString\n001,n02106662 1 2 3 4 n02106662 5 6 7 8\n002,n07880968 1 2\nmy café,n01440764 1\n",
        "001.JPEG\tn02106662\t0\t1\t2\t3\n002.JPEG\tn07880968\t0\t1\t2\t3\nmy café.JPEG\tn01440764\t0\t1\t2\t3\n",
        ",photo,animal\n0,001.JPEG,235\n1,002.JPEG,965\n2,my café.JPEG,0\n",
        "sep=;\nMy labels;;\n;;\nFile;Label;Note\n001;235;x\n\n002;965;\n002;965;again\nmy café;0;\n;;\n",
        '{"001.JPEG": "German shepherd", "002.JPEG": "n07880968", "my café": "tench"}',
        "filename, tench, burrito, German shepherd\n001.JPEG, 0, 0, 1\n002.JPEG, 0, 1, 0\nmy café.JPEG, 1, 0, 0",
        '{"German shepherd": ["001"], "burrito": ["002"], "tench": ["my café"]}',
        '{"file_name": "001.JPEG", "label": 235}\n{"file_name": "002.JPEG", "label": 965}\n'
        '{"file_name": "my café.JPEG", "label": 0}\n',
        '{"labels": [["001.JPEG", 235], ["002.JPEG", 965], ["my café.JPEG", 0]]}',
        "{'001': 235, '002': 965, 'my café': 0}",
        '{"images": [{"id": 7, "file_name": "001.JPEG"}, {"id": 8, "file_name": "002.JPEG"},'
        ' {"id": 9, "file_name": "my café.JPEG"}], "categories": [{"id": 1, "name": "burrito"},'
        ' {"id": 2, "name": "tench"}, {"id": 3, "name": "German shepherd"}], "annotations": ['
        '{"image_id": 7, "category_id": 3}, {"image_id": 8, "category_id": 1}, {"image_id": 9, "category_id": 2}]}',
        "path,label\n" + "train/001.JPEG,7\n" * 2000 + "val/001.JPEG,235\nval/002.JPEG,965\nval/my café.JPEG,0",
    ],
)
def test_label_files(targets, text):
    assert targets(text) == TARGETS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("001,235\n002,965\n009,1", "labels without an image: '009'; images without a label: 'my café.JPEG'"),
        ("file,label,site\n001,,1\n002,,0\nmy café,,1", "images with an empty label"),
        ("009,1\n001,235\n002,965", "labels without an image: '009'"),
        ("009.JPEG,goldfish\n001,235\n002,965", "labels without an image: '009.JPEG'"),
        ("file,a,b\n001,1,0\n002,0,1\nmy café,1,1", "not one 1 in them: 'my café: 2'"),
        ("001,235\n002,\nmy café,0", "empty label: '002.JPEG'"),
        ("001,235\n002,965\nmy café,0\n001,7", "conflicting rows: '001: 235 / 7'"),
        ('{"001": 1, "001": 2}', "conflicting values"),
        ("id,label,class\n001,1,2\n002,1,2\nmy café,1,2", "label_column='label'.*\n.*label_column='class'"),
        ("001,1,2\n002,1,2\nmy café,1,2", "label_column=2.*\n.*label_column=3"),
        ("001,235\n002,965\nmy café,1001", "match none.*'1001'"),
        ("001,235\n002,n/a\nmy café,0", r"1 of 3 labels match none .*\): 'n/a'"),
        ("id,label\n001,tench, Tinca tinca\n002,1\nmy café,0", "more cells than the header"),
        ("490\n361\n171\n", "devkit.*LOC_val_solution.csv"),
        ("a.jpg,7\nb.jpg,8", r"none names an image.*\n\n +file,label\n.*\n\n.*labels=\{path: label\}"),
        ("", "none names an image"),
        ("PK\x03\x04\x00\x00\x08", "not a text file"),
        ("[[" * 100_000, "nested"),
        ("[[" * 20 + "]]" * 20, "nested"),
    ],
    ids=lambda text: repr(text[:40]),
)
def test_faults_in_label_files_are_shown(targets, text, message):
    with pytest.raises(ValueError, match=message):
        targets(text)


@pytest.mark.parametrize("column", ["Second", 3, "3"])
def test_the_label_column_can_be_chosen(targets, column):
    assert targets("id,first,second\n001,1,235\n002,1,965\nmy café,1,0", label_column=column) == TARGETS


def test_the_file_chooses_the_images(tmp_path):
    root = save_images(tmp_path / "all", ["blue/1.png", "blue/2.png", "green/3.png", "red/4.png"])
    for text in ("blue/1\nred/4\n", "id,label\n1,blue\n4,red"):
        (tmp_path / "test.txt").write_text(text)
        images = ImageSet(root, labels=tmp_path / "test.txt", classes=list(COLOURS), transform=ToTensor())
        assert (images.targets, images.unlisted) == ([0, 2], ["blue/2.png", "green/3.png"])
        assert "2 samples, 2 left out" in str(validate(colour_model(), images))


def test_one_file_for_train_and_val_keeps_its_header_and_all_its_classes(tmp_path):
    (tmp_path / "l.csv").write_text("path,noisy,is_valid\ntrain/a.png,ant,False\nval/b.png,bee,True")
    images = ImageSet(save_images(tmp_path / "val", ["b.png"]), labels=tmp_path / "l.csv", label_column="noisy")
    assert (images.targets, images.classes, images.absent) == ([1], ["ant", "bee"], 1)


def test_labels_from_python(tmp_path):
    root = save_images(tmp_path, ["a/x.png", "y.png"])
    assert ImageSet(root, labels={root / "a/x.png": "dog", "y": "cat"}).targets == [1, 0]
    assert ImageSet(root, labels={"a/x.png": torch.tensor(1), "y.png": 0}).targets == [1, 0]


def test_numbers_from_one(tmp_path):
    root = save_images(tmp_path / "val", [f"{number}.png" for number in "ab"])
    assert ImageSet(root, labels={"a": 1, "b": 12}, num_classes=12).targets == [0, 11]
    assert ImageSet(root, labels={"a": 1, "b": 3}, classes=["x", "y", "z"]).targets == [0, 2]
    assert ImageSet(root, labels={"a": 1, "b": 2}, classes={1: "x", 2: "y", 3: "z"}).targets == [0, 1]


def test_a_stray_cell_among_one_hot_columns_is_named(tmp_path):
    (tmp_path / "l.csv").write_text("file,a,b\n" + "".join(f"{n}.png,1,0\n" for n in range(9)) + "9.png,#N/A,1")
    with pytest.raises(ValueError, match="not one 1 in them: '9.png"):
        read_labels(tmp_path / "l.csv", [f"{n}.png" for n in range(10)], None)


def test_the_order_of_one_hot_columns_is_one_reading(tmp_path):
    (tmp_path / "labels.csv").write_text("image,MEL,BCC\nx,1.0,0.0\ny,0.0,1.0")
    with pytest.raises(ValueError, match="class_order='index'.*'MEL' is 0"):
        ImageSet(save_images(tmp_path, ["x.png", "y.png"]))
    assert ImageSet(tmp_path, class_order="index").targets == [0, 1]


def test_tiny_imagenet_is_found_from_either_folder(tmp_path):
    save_images(tmp_path, ["images/val_0.JPEG", "images/val_1.JPEG"])
    (tmp_path / "val_annotations.txt").write_text(
        "val_0.JPEG\tn07880968\t0\t1\t2\t3\nval_1.JPEG\tn01440764\t0\t1\t2\t3"
    )
    assert ImageSet(tmp_path).targets == [965, 0] and ImageSet(tmp_path / "images", num_classes=2).targets == [1, 0]


def test_a_name_that_fits_several_images_is_an_error(tmp_path):
    (tmp_path / "l.csv").write_text("a/x.png,1\nx.png,0\n")
    with pytest.raises(ValueError, match="fit several images"):
        read_labels(tmp_path / "l.csv", ["a/x.png", "b/x.png"], None)


def test_real_labels_go_by_the_number_in_the_name(tmp_path):
    (tmp_path / "real.json").write_text("[[5], [], [7, 8], [9]]")
    names = [
        "a/ILSVRC2012_val_00000003_n01440764.JPEG",
        "b/ILSVRC2012_val_00000001.JPEG",
        "b/ILSVRC2012_val_00000002.JPEG",
    ]
    assert ImageSet(save_images(tmp_path, names), labels=tmp_path / "real.json").label_sets == [[7, 8], [5], []]
    with pytest.raises(ValueError, match="These have none: 'cat.jpg'"):
        read_labels(tmp_path / "real.json", ["cat.jpg"], None)


@pytest.mark.parametrize(
    "text",
    [
        "goldfish\ntench\n",
        "\r\n goldfish \r\n\r\ntench,,\r\n",
        "n01443537 goldfish, Carassius auratus\nn01440764 tench, Tinca tinca",
        "wnid\tname\nn01443537\tgoldfish\nn01440764\ttench",
        "index;name\n1;tench\n0;goldfish\n",
        "0.0,goldfish\n1.0,tench",
        "goldfish, tench",
        ",name,label\n0,tench,1\n1,goldfish,0",
        "n01440764 1\nn01443537 0",
        "0: goldfish\n1: tench",
        "My fish\nClass name\ngoldfish\ntench",
        '["goldfish", "tench"]',
        '{"1": "tench", "0": "goldfish"}',
        '{"0": ["n01443537", "goldfish"], "1": ["n01440764", "tench"]}',
        '{"tench": 1, "goldfish": 0}',
        "{0: 'goldfish, Carassius auratus',\n 1: 'tench, Tinca tinca'}",
        "1 goldfish\n2 tench",
        "/t/tench 1\n/g/goldfish 0",
        '{"2": "tench", "1": "goldfish"}',
        '{"model_type": "resnet", "id2label": {"0": "goldfish", "1": "tench, Tinca tinca"}}',
    ],
)
def test_class_lists(tmp_path, text):
    (tmp_path / "classes").write_text(text)
    root = save_images(tmp_path / "val", ["Tench/a.png", "goldfish/a.png"])
    assert ImageSet(root, classes=tmp_path / "classes", num_classes=2).targets == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no class names"), ('{"0": "a", "2": "b"}', "none has 1"), ('{"a": 0, "b": 0}', "none has 1"),
     ("1,a\n3,b", "none has 2"), ('["a", null]', "None"), ('{"a": "b"}', "id2label"), ('["a",', "not valid JSON")],
)  # fmt: skip
def test_faults_in_class_lists(tmp_path, text, message):
    (tmp_path / "classes").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_classes(tmp_path / "classes")


def test_names_that_begin_with_a_number(tmp_path):
    for text in ("1 euro\n2 euro\n5 euro", "0 fingers\n1 finger\n2 fingers"):
        (path := tmp_path / "classes").write_text(text)
        assert read_classes(path) == text.splitlines()


def test_a_row_number_is_not_taken_for_the_image(tmp_path):
    (tmp_path / "l.csv").write_text("id,photo,label\n1,2,cat\n2,1,dog\n")
    with pytest.raises(ValueError, match="which column names the images"):
        read_labels(tmp_path / "l.csv", ["1.png", "2.png"], None)


def test_spellings_are_one_class_only_where_the_model_says_so(tmp_path):
    (tmp_path / "labels.csv").write_text("x.png,ant\ny.png,Ant\nz.png,bee\n")
    assert ImageSet(save_images(tmp_path, ["x.png", "y.png", "z.png"]), num_classes=2).targets == [0, 0, 1]
    with pytest.raises(ValueError, match="one class or two"):
        ImageSet(tmp_path, num_classes=3)


def test_a_heading_is_no_class_unless_the_data_has_it(tmp_path):
    root = save_images(tmp_path, ["tench/a.png"])
    assert ImageSet(root, classes=["Label", "tench"]).targets == [0]
    assert ImageSet(save_images(root, ["label/a.png"]), classes=["Label", "tench"]).targets == [0, 1]


def test_files_past_the_limit_are_refused_unread(tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(1 << 36)
    for read in (read_classes, lambda path: read_labels(path, ["a.jpg"], None)):
        with pytest.raises(ValueError, match="limit of (64|256) MiB"):
            read(tmp_path / "big")


ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])
WORD = st.text("abcdéüßXYZ", min_size=1, max_size=6)


@given(
    labels=st.lists(
        st.tuples(WORD, st.sampled_from(["", " x", ", y", '"z', "; w"])).map("".join), min_size=2, max_size=6
    ),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    top=st.sampled_from([[], [["file", "label"]], [["Photos of 2020"], [], [" FILE ", "Label"]]]),
    extension=st.sampled_from(["", ".jpg", ".JPG"]),
    backwards=st.booleans(),
    encoding=ENCODINGS,
    newline=NEWLINES,
    order=st.randoms(),
)
def test_any_saved_table_gives_the_clean_result(
    tmp_path, labels, separator, quoting, top, extension, backwards, encoding, newline, order
):
    rows = [[f"img_{index}{extension}", label] for index, label in enumerate(labels)] + [[], ["", ""]]
    order.shuffle(rows)
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator, quoting=quoting, lineterminator=newline)
    writer.writerows(row[::-1] if backwards else row for row in top + rows)
    (tmp_path / "l.csv").write_bytes(stream.getvalue().encode(encoding))
    assert read_labels(tmp_path / "l.csv", [f"img_{index}.jpg" for index in range(len(labels))], None) == labels


@given(
    names=st.lists(WORD, min_size=2, max_size=8, unique=True),
    form=st.integers(0, 4),
    encoding=ENCODINGS,
    newline=NEWLINES,
)
def test_any_saved_class_list_gives_the_clean_result(tmp_path, names, form, encoding, newline):
    values = [names, dict(enumerate(names)), {name: index for index, name in enumerate(names)}]
    texts = [json.dumps(value, indent=1, ensure_ascii=False) for value in values]
    texts += ["\n".join(names), "\n".join(f"{index};{name}" for index, name in enumerate(names))]
    (tmp_path / "classes").write_bytes(texts[form].replace("\n", newline).encode(encoding))
    assert read_classes(tmp_path / "classes") == names


PIECES = [
    "a.jpg",
    "b",
    "0",
    "1",
    "²",
    ",",
    ";",
    "\t",
    " ",
    '"',
    "\n",
    "\n",
    "[",
    "]",
    "{",
    "}",
    ":",
    "label",
    "#",
    "n01440764",
]


@given(
    st.one_of(st.binary(max_size=40), st.lists(st.sampled_from(PIECES), max_size=25).map(lambda p: "".join(p).encode()))
)
@pytest.mark.parametrize("role", ["labels", "classes"])
def test_any_file_gives_a_result_or_a_clear_error(tmp_path, role, data):
    (tmp_path / "given").write_bytes(data)
    try:
        images = ImageSet(save_images(tmp_path / "val", ["a.jpg", "b.jpg"]), **{role: tmp_path / "given"})
    except ValueError as error:
        assert type(error) in (ValueError, Question)  # and no decoder's or parser's own
        names_the_labels = isinstance(error, Question) and re.search(r"labels match none of .*: '[ab]'", str(error))
        assert str(tmp_path / "given") in str(error) or names_the_labels, error
    else:
        assert len(images.targets + images.unlisted) == 2 and max(images.targets) < len(images.classes)


def listed(tmp_path, text, folder="val", count=4, **options):
    """Images 0.png, 1.png, ... under the label file `text`."""
    (tmp_path / "l.txt").write_text(text)
    root = save_images(tmp_path / folder, [f"{number}.png" for number in range(count)])
    return ImageSet(root, labels=tmp_path / "l.txt", classes=["ant", "bee", "cat"], **options)


def rows_in(lead, count=4, shift=0):
    return "".join(f"{lead}{number}.png {(number + shift) % 3}\n" for number in range(count))


@pytest.mark.parametrize(
    ("folder", "lead", "count"),
    [("val", "train/", 9), ("val", "train/", 4), ("val", "test2017/", 4), ("val/images", "train/images/", 4),
     ("photos", "train/", 4), ("val", "batch1/", 9)],
)  # fmt: skip
def test_the_label_file_of_another_folder_is_refused(tmp_path, folder, lead, count):
    with pytest.raises(ValueError, match=f"another folder.*{lead}0.png.*remove"):
        listed(tmp_path, rows_in(lead, count), folder)
    assert listed(tmp_path, rows_in("", count), folder).targets == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("folder", "text"),
    [("val", rows_in("/old/place/")), ("photos", rows_in("val/")), ("imagenet_val", rows_in("valid/", 9)),
     ("val", rows_in("val/test_tube/", 9)), ("photos", rows_in("/training/photos/", 9)),
     ("val/images", rows_in("train/images/", shift=1) + rows_in("val/images/"))],
)  # fmt: skip
def test_leading_folders_that_fit_are_passed_over(tmp_path, folder, text):
    assert listed(tmp_path, text, folder).targets == [0, 1, 2, 0]


@pytest.mark.parametrize("marks", ["01", ("False", "True")])
@pytest.mark.parametrize("flags", [None, [1, 1, 1, 1], [0, 1, 0, 0], [1, 1, 1, 0]])
def test_one_hot_columns_beside_a_flag(tmp_path, marks, flags):
    rows = [[f"{number}.png", *(marks[number % 3 == one] for one in range(3))] for number in range(4)]
    lines = [",".join([*row, marks[flags[number]] if flags else ""]) for number, row in enumerate(rows)]
    assert listed(tmp_path, "\n".join(["file,ant,bee,cat,is_valid", *lines])).targets == [0, 1, 2, 0]


@pytest.mark.parametrize(
    "text",
    [
        "file,ant,bee,cat,day,night\n0.png,1,0,0,1,0\n1.png,0,1,0,1,0\n2.png,0,0,1,1,0\n3.png,1,0,0,0,1",
        "file,ant,bee,sick\n0.png,1,0,1\n1.png,0,1,1\n2.png,0,1,0\n3.png,1,0,0",
    ],
)
def test_one_of_several_one_hot_columns_is_not_offered_as_the_label(tmp_path, text):
    with pytest.raises(ValueError, match="'ant', 'bee'.*remove") as raised:
        listed(tmp_path, text)
    assert "label_column='bee'" not in str(raised.value)


@pytest.mark.parametrize("heading", ["file", "photo", "0"])
def test_row_numbers_beside_a_list_of_images_are_no_labels(tmp_path, heading):
    root = save_images(tmp_path / "val", ["blue/0.png", "green/b.png", "red/c.png"])
    (tmp_path / "l.csv").write_text(f",{heading}\n0,red/c.png\n1,blue/0.png")
    assert ImageSet(root, labels=tmp_path / "l.csv", classes=list(COLOURS)).targets == [0, 2]


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [("0,1\n1.png,2\n2.png,0", None, [2, 0]), (",0,1\n0,1.png,2\n1,2.png,0", None, [2, 0]),
     ("0,1,2\n1.png,2,1\n2.png,0,1", 2, [2, 0]), ("0,1,2\n1.png,2,1\n2.png,0,1", 3, [1, 1]),
     ("0,1\n0,cat\n3,ant", None, [2, 0]), ("0,1\n3,0.0", None, [1, 0])],
)  # fmt: skip
def test_pandas_numbers_for_columns_are_no_image(tmp_path, text, column, expected):
    assert listed(tmp_path, text, label_column=column).targets == expected


@pytest.mark.parametrize("text", ["[[1, 0, 0], [0, 1, 0]]", "[[1, 0], [0, 1]]"])
def test_one_hot_rows_are_no_label_sets(tmp_path, text):
    (tmp_path / "l.json").write_text(text)
    with pytest.raises(ValueError, match="one-hot.*\n\n +file,label"):
        read_labels(tmp_path / "l.json", ["1.png", "2.png"], None)


def test_the_published_real_labels_are_read():
    path = resources.files("timm.data") / "_info" / "imagenet_real_labels.json"
    if not path.is_file():
        pytest.skip("this timm does not ship them")
    assert label_file.read_labels(path, path.parent, ["ILSVRC2012_val_00000002.JPEG"], None).label_sets == [[970, 795]]


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("l.csv", "file,category,ground_truth\n1.png,0,0\n2.png,0,1\n3.png,1,2\n", "several columns"),
        ("l.json", "[[3, 2], [2, 1], [1, 0]]", "number and its label"),
    ],
)
def test_a_file_with_two_readings_is_not_guessed_at(tmp_path, name, text, error):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=error):
        ImageSet(save_images(tmp_path / "val", ["1.png", "2.png", "3.png"]), labels=tmp_path / name)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("gbk", ["苹果", "香蕉", "橘子"]), ("shift_jis", ["飛行機", "自動車", "船"]),
     ("cp1251", ["кошка", "собака", "птица"]), ("cp1252", ["Käfer", "Löwe", "Bär"]),
     ("cp1252", ["café", "St John’s wort", "tea"]), ("utf-16-le", ["a", "b", "c"])],
)  # fmt: skip
@pytest.mark.parametrize("count", [3, 300])
def test_legacy_encodings(tmp_path, encoding, names, count):
    rows = "".join(f"p{number}.png,{names[number % 3]}\r\n" for number in range(count))
    (tmp_path / "l.csv").write_bytes(f"file,label\r\n{rows}".encode(encoding))
    assert read_labels(tmp_path / "l.csv", [f"p{number}.png" for number in range(count)], None) == names * (count // 3)


def test_one_accent_at_the_end_of_a_long_utf8_file(tmp_path):
    (tmp_path / "classes.txt").write_text(
        "".join(f"class number {number}x\n" for number in range(20_000)) + "é", "utf-8"
    )
    assert read_classes(tmp_path / "classes.txt")[-1] == "é"


def workbook(path, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    for name, table in sheets.items():
        sheet = book.create_sheet(name)
        for row in table:
            sheet.append(row)
    book.save(path)
    return path


def test_a_spreadsheet_is_read_as_its_table(tmp_path):
    table = [["Survey, 2020"], [], ["Image", "Target", "Note"], [1, 235, "a, b"], [2, 965.0], ["my café", 0, "x\ty\nz"]]
    path = workbook(tmp_path / "l.XLSX", about=[["Labels are on the next sheet"]], labels=table)
    assert read_labels(path, IMAGES, None) == ["235", "965", "0"]
    assert read_classes(workbook(tmp_path / "c.xlsx", one=[["index", "name"], [1, "猫"], [0, "a, b"]])) == [
        "a, b",
        "猫",
    ]
    with pytest.raises(ValueError, match="several sheets name the images .'first', 'second'"):
        read_labels(workbook(path, first=table, second=table), IMAGES, None)
    with pytest.raises(ValueError, match="has several sheets"):
        read_classes(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(ValueError, match="l.XLSX cannot be read as a spreadsheet"):
        read_labels(path, IMAGES, None)


@pytest.mark.parametrize(
    ("rests", "column", "expected"),
    [
        (["0.0  north", "1.0  north", "0.0  south"], 2, ["0.0", "1.0", "0.0"]),
        (["dog 0", "cat 1", "dog 0"], 3, ["0", "1", "0"]),
        (["dog north", "cat north", "dog south"], 2, ["dog", "cat", "dog"]),
        (["dog 0", "cat 1", "dog 0"], None, "several columns could be the label"),
        (["grade 1", "grade 2", "grade 3"], None, ["grade 1", "grade 2", "grade 3"]),
        (["red fox", "grey wolf", "red fox"], None, ["red fox", "grey wolf", "red fox"]),
    ],
)  # fmt: skip
def test_three_columns_between_spaces(tmp_path, rests, column, expected):
    (tmp_path / "l.txt").write_text(
        "".join(f"{image} {rest}\n" for image, rest in zip(IMAGES, rests, strict=True)), "utf-8"
    )
    if isinstance(expected, str):
        with pytest.raises(Question, match=expected):
            read_labels(tmp_path / "l.txt", IMAGES, column)
    else:
        assert read_labels(tmp_path / "l.txt", IMAGES, column) == expected


def test_last_rows_of_a_class_table_that_have_no_class(tmp_path):
    (tmp_path / "c.csv").write_text("class_index,class,height\n1.0,ant,224\n0.0,bee,224\n,,224\n,,224\n")
    root = save_images(tmp_path / "val", ["ant/0.png", "bee/0.png"])
    assert ImageSet(root, classes=tmp_path / "c.csv", num_classes=2).targets == [1, 0]
