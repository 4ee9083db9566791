"""Archives, shards and tables give the figures of the folder that they were made from."""

import io
import itertools
import json
import random
import shutil
import sys
import tarfile
import zipfile

import pytest
import torch
from PIL import Image
from support import COLOURS, colour_model, save_images, torchrun
from torch.utils.data import DataLoader
from torchvision.transforms import ToTensor

from torchtopk import ImageSet, Validator, validate


def as_table(images, classes):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=classes)})
    files = [{"bytes": open(path, "rb").read(), "path": path.rpartition("/")[2]} for path in images.paths]  # noqa: SIM115
    table = datasets.Dataset.from_dict({"image": files, "label": images.targets}, features)
    return table.add_column("site", ["ab"[number % 2] for number in range(len(images))])


def pack(kind, images, classes, folder):
    """The path to give for the ImageSet `images`, packed into `folder`."""
    folder.mkdir()
    if kind == "zip":
        return shutil.make_archive(folder / "val", "zip", images.root.parent, images.root.name)
    if kind in ("tar", "tar.gz"):
        with tarfile.open(folder / f"val.{kind}", "w" if kind == "tar" else "w:gz", dereference=True) as archive:
            archive.add(images.root, ".")
        return folder / f"val.{kind}"
    if kind == "shards":
        import webdataset

        with webdataset.ShardWriter(str(folder / "val-%03d.tar"), maxcount=len(images) // 2 + 1, verbose=0) as writer:
            for number, (path, label) in enumerate(zip(images.paths, images.targets, strict=True)):
                with open(path, "rb") as file:
                    writer.write({"__key__": f"{number % (len(images) // 2 + 1)}", "jpg": file.read(), "cls": label})
        return folder / "val-{000..001}.tar"
    table = as_table(images, classes)
    if kind == "save_to_disk":
        table.save_to_disk(folder, num_shards=2)
        return folder
    for shard in range(2):
        table.shard(2, shard).to_parquet(folder / f"validation-{shard}.parquet", batch_size=2)
    return folder


KINDS = ["zip", "tar", "tar.gz", "shards", "parquet", "save_to_disk"]
CLASSES = list(COLOURS)
EVAL = ["eval", "--model", "support:colour_model", "--size", 8, "--mean", 0, "--std", 1, "--classes", "classes.txt"]


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Seven images of two of the three classes; one is filed wrongly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    save_images(tmp_path / "val", [*(f"red/{n}.png" for n in range(4)), "green/4.png", "green/5.png", "red/blue.png"])
    save_images(tmp_path / "val", ["__MACOSX/red/0.png", "red/._0.png"])
    return ImageSet(tmp_path / "val", classes=CLASSES, transform=ToTensor())


@pytest.mark.parametrize("kind", KINDS)
def test_the_folders_figures_and_pictures(command, images, tmp_path, kind):
    path = pack(kind, images, CLASSES, tmp_path / "packed")
    before = sorted((tmp_path / "packed").iterdir())
    expected = json.loads(command(*EVAL, "--data", "val", "--json", "-", "--report", "a.html")[1])
    status, out, err = command(
        *EVAL, "--data", path, "--json", "-", "--report", "b.html", "--workers", 2, "--batch-size", 2
    )
    assert status == 0, err
    assert (json.loads(out)["accuracy"], json.loads(out)["loss"]) == (
        expected["accuracy"],
        pytest.approx(expected["loss"]),
    )
    pictures = [(tmp_path / name).read_text().split('"picture":"')[1].split('"')[0] for name in ("a.html", "b.html")]
    assert pictures[0] == pictures[1] and sorted((tmp_path / "packed").iterdir()) == before


def test_workers_that_shuffle_and_start_after_a_file_was_opened(images, tmp_path, start_method):
    sets = [
        ImageSet(pack(kind, images, CLASSES, tmp_path / kind), classes=CLASSES, transform=ToTensor()) for kind in KINDS
    ]
    assert [one[0][0].shape for one in sets] == [(3, 10, 12)] * len(KINDS)
    loader = DataLoader(torch.utils.data.ConcatDataset(sets), 2, shuffle=True, num_workers=2)
    assert validate(colour_model(), loader).loss == pytest.approx(validate(colour_model(), images).loss)


def test_under_torchrun(images, tmp_path):
    shutil.copy(sys.modules["support"].__file__, tmp_path)
    flags = [word for kind in KINDS for word in ("--data", pack(kind, images, CLASSES, tmp_path / kind))]
    results = json.loads(torchrun(2, "-m", "torchtopk", *EVAL, *flags, "--batch-size", 2, "--json", "-").stdout)[
        "results"
    ]
    assert [(one["count"], one["accuracy"]["1"]) for one in results] == [(7, 6 / 7)] * len(KINDS)


def test_a_class_labels_names_are_matched_and_its_columns_give_groups(images, tmp_path):
    table = ImageSet(pack("parquet", images, CLASSES, tmp_path / "packed") / "valid*.parquet", classes=CLASSES[::-1])
    assert table.targets == [2 - label for label in images.targets] and table.column("site") == list("abababa")


def zipped(path, members):
    save_images(path.parent, ["red.png"])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content or (path.parent / "red.png").read_bytes())
    return path


def test_folders_and_label_files_inside_an_archive(tmp_path):
    path = zipped(tmp_path / "a.zip", {"set/train/red/a.png": None, "set/val/red/b.png": None})
    with pytest.raises(ValueError, match="not classes.*a.zip.set.val"):
        ImageSet(path)
    assert ImageSet(path / "set/val", classes=CLASSES).relative_paths == ["red/b.png"]
    path = zipped(tmp_path / "b.zip", {"val/images/a.png": None, "val/labels.csv": "file,label\na.png,green"})
    assert ImageSet(path, classes=CLASSES).targets == [1]


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz", "parquet"])
@pytest.mark.parametrize("kept", [1024, 100])
def test_a_truncated_file_is_named(images, tmp_path, kind, kept):
    pack(kind, images, CLASSES, tmp_path / "packed")
    path = min((tmp_path / "packed").iterdir())
    path.write_bytes(path.read_bytes()[: min(kept, path.stat().st_size // 2)])
    with pytest.raises(ValueError, match="truncated"):
        ImageSet(path, classes=CLASSES)


def test_limits_hold_inside_an_archive(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtopk.sources.images.stores.MAX_MEMBER_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="larger than the limit of 1 MiB"):
        ImageSet(zipped(tmp_path / "a.zip", {"red/a.png": bytes(2 << 20)}), classes=CLASSES)[0]


def test_several_splits_and_a_missing_shard_are_named(images, tmp_path):
    pack("shards", images, CLASSES, tmp_path / "packed")
    with pytest.raises(FileNotFoundError, match="val-002.tar does not exist"):
        ImageSet("packed/val-{000..002}.tar")
    shutil.copy("packed/val-000.tar", "packed/train-000.tar")
    with pytest.raises(ValueError, match=r"several sets.*'packed.val-\*'"):
        ImageSet("packed")
    assert len(ImageSet("packed/val-*", classes=CLASSES)) == 7


def test_missing_pyarrow_says_how_to_get_it(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow.ipc", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        ImageSet(tmp_path / "a.parquet")


@pytest.mark.parametrize("around", ["", "set/"])
def test_a_label_file_beside_the_only_folder_of_an_archive(tmp_path, around):
    members = {f"{around}images/red_1.png": None, f"{around}labels.csv": "file,label\nred_1.png,green"}
    assert ImageSet(zipped(tmp_path / "a.zip", members), classes=CLASSES).targets == [1]


def test_tiny_imagenet_is_found_from_either_folder_of_an_archive(tmp_path):
    path = zipped(tmp_path / "a.zip", {"val/images/0.png": None, "val/val_annotations.txt": "0.png\tgreen"})
    assert [ImageSet(path / inside, classes=CLASSES).targets for inside in ("val", "val/images")] == [[1], [1]]


def test_an_archives_name_chooses_among_the_splits_of_a_label_file(tmp_path):
    labels = {"train/0.png": "blue", "val/0.png": "red"}
    assert ImageSet(zipped(tmp_path / "val.zip", {"0.png": None}), labels=labels, classes=CLASSES).targets == [2]


@pytest.mark.parametrize(("name", "encoding"), [("čmelák", "utf-8"), ("café", "cp437")])
def test_names_in_a_zip_that_does_not_say_its_encoding(tmp_path, name, encoding):
    stand_in = "x" * len(name.encode(encoding))
    path = zipped(tmp_path / "a.zip", {f"{stand_in}/a.png": None, "ant/a.png": None})
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), name.encode(encoding)))
    images = ImageSet(path, classes=["ant", name])
    assert images.targets == [1, 0] and images.image(0).size == (12, 10)


def parquet(path, columns, names):
    """`names` has the class list of each column that is a ClassLabel."""
    import pyarrow.parquet

    path.parent.mkdir(exist_ok=True)
    files = [{"bytes": b"", "path": f"{row}.png"} for row in range(len(columns["label"]))]
    features = {column: {"names": listed, "_type": "ClassLabel"} for column, listed in names.items()}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table({"image": files, **columns}, metadata=about), path)
    return path


def test_a_plain_label_column_rivals_a_class_label(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"label": [0, 1], "noisy": [0, 2]}, {"noisy": CLASSES})
    with pytest.raises(ValueError, match="(?s)label_column='label'.*label_column='noisy'"):
        ImageSet(path, classes=CLASSES)
    assert ImageSet(path, classes=CLASSES, label_column="label").targets == [0, 1]
    for same in ([0, 2], ["blue", "red"]):
        path = parquet(tmp_path / "b.parquet", {"label": same, "kind": [0, 2]}, {"kind": CLASSES})
        assert ImageSet(path, classes=CLASSES).targets == [0, 2]


def test_shards_with_different_class_names_are_refused(tmp_path):
    parquet(tmp_path / "val-0.parquet", {"label": [0, 1]}, {"label": CLASSES})
    second = parquet(tmp_path / "val-1.parquet", {"label": [0, 1]}, {"label": CLASSES[1:]})
    with pytest.raises(ValueError, match="val-0.parquet and .*val-1.parquet number their classes differently"):
        ImageSet(tmp_path, classes=CLASSES)
    assert ImageSet(second, classes=CLASSES).targets == [1, 2]


def test_a_folder_that_lacks_some_of_its_shards_is_refused(tmp_path):
    first = parquet(tmp_path / "val-00000-of-00002-ab12.parquet", {"label": [0, 1]}, {"label": CLASSES})
    for path in (tmp_path, tmp_path / "val-*"):
        with pytest.raises(ValueError, match="only 1 of the 2 shards"):
            ImageSet(path)
    assert len(ImageSet(first)) == 2
    shutil.copy(first, tmp_path / "val-00001-of-00002-cd34.parquet")
    assert (len(ImageSet(tmp_path)), len(ImageSet(tmp_path / "val-00000*"))) == (4, 2)


def test_the_order_of_class_names_that_are_numbers_is_one_reading(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"label": [0, 1, 2]}, {"label": ["2", "0", "1"]})
    with pytest.raises(ValueError, match="(?s)class_order='index'.*classes=FILE.*own order.*'2', '0', '1'"):
        ImageSet(path)
    (tmp_path / "FILE").write_text("2\n0\n1")
    assert ImageSet(path, classes=tmp_path / "FILE").targets == [0, 1, 2]
    assert ImageSet(path, class_order="index").targets == [2, 0, 1]
    assert ImageSet(parquet(path, {"label": [0, 1, 2]}, {"label": ["1", "2", "3"]}), num_classes=3).targets == [0, 1, 2]


def png(shade):
    Image.new("RGB", (4, 4), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_parquet(path, shades, **options):
    import pyarrow
    import pyarrow.parquet

    images = [{"bytes": png(shade), "path": None} for shade in shades]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": [n % 2 for n in shades]}), path, **options)
    return path


def write(kind, path, shades):
    """Images with these shades of red, each labelled by whether its shade is odd."""
    if kind == "parquet":
        return write_parquet(path, shades, write_page_checksum=True)
    members = [(f"{shade % 2}/{shade}.png", png(shade)) for shade in shades]
    if kind != "zip":
        return write_tar(path, members, f"w:{kind[4:]}")
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            archive.writestr(*member)
    return path


def shades_and_labels(images, order=None):
    return [(image.getpixel((0, 0))[0], label) for image, label in map(images.__getitem__, order or range(len(images)))]


def test_samples_that_share_a_name_are_all_read(tmp_path):
    def sample(key, shade):
        return [(f"{key}.png", png(shade)), (f"{key}.cls", b"%d" % (shade % 2))]

    expected = [(shade, shade % 2) for shade in range(6)]
    write_tar(tmp_path / "val.tar", [member for shade in range(6) for member in sample(shade % 3, shade)])
    assert shades_and_labels(ImageSet(tmp_path / "val.tar")) == expected
    for folder, shades in (("a", range(3)), ("b", range(3, 6))):
        (tmp_path / folder).mkdir()
        write_tar(tmp_path / folder / "0.tar", [member for shade in shades for member in sample(shade % 3, shade)])
        write_parquet(tmp_path / folder / "0.parquet", shades)
    for pattern in ("*/0.tar", "*/0.parquet"):
        assert shades_and_labels(ImageSet(tmp_path / pattern)) == expected


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "tar.xz", "tar.bz2", "parquet"])
def test_a_flipped_bit_changes_nothing_or_is_an_error_that_names_the_file(tmp_path, kind):
    whole = write(kind, tmp_path / f"good.{kind}", range(12)).read_bytes()
    expected, path, refused = shades_and_labels(ImageSet(tmp_path / f"good.{kind}")), tmp_path / f"bad.{kind}", 0
    footer = int.from_bytes(whole[-8:-4], "little") + 8 if kind == "parquet" else 0  # which has no checksum
    draw = random.Random(0)
    for _ in range(150):
        data = bytearray(whole)
        data[draw.randrange(len(whole) - footer)] ^= 1 << draw.randrange(8)
        path.write_bytes(data)
        try:
            assert shades_and_labels(ImageSet(path, classes=["0", "1"])) == expected
        except ValueError as error:
            refused += 1
            assert path.name in str(error) or (kind == "zip" and "match none" in str(error))
    assert refused > 40


def test_a_tar_with_a_gap_is_refused_and_one_with_large_records_is_not(tmp_path):
    whole = write("tar", tmp_path / "val.tar", range(100)).read_bytes()
    cut = 50 * 1024
    for data in (whole[:cut] + bytes(len(whole) - cut), whole[:cut] + bytes(4096) + whole[cut + 4096 :], whole + whole):
        (tmp_path / "bad.tar").write_bytes(data)
        with pytest.raises(ValueError, match="bad.tar is truncated, damaged"):
            ImageSet(tmp_path / "bad.tar")
    (tmp_path / "padded.tar").write_bytes(whole.ljust(1 << 18, b"\0"))  # as `tar -b 512` writes it
    assert len(ImageSet(tmp_path / "padded.tar")) == 100


@pytest.mark.parametrize("kind", ["zip", "tar", "parquet"])
def test_an_archive_that_is_replaced_is_an_error(tmp_path, kind):
    path = write(kind, tmp_path / f"val.{kind}", range(6))
    validator = Validator(torch.nn.Flatten(), ImageSet(path, transform=ToTensor(), classes=list(map(str, range(48)))))
    validator.run()
    write(kind, tmp_path / "new", range(1, 7)).replace(path)
    with pytest.raises(ValueError, match="has changed since"):
        validator.run()


@pytest.mark.parametrize("kind", ["tar.gz", "parquet"])
def test_shuffled_reading_goes_back_only_a_few_times(tmp_path, kind, monkeypatch):
    images, places = ImageSet(write(kind, tmp_path / f"val.{kind}", range(200))), []
    store, read = images._store, images._store.read_from
    monkeypatch.setattr(
        store, "read_from", lambda opened, name: places.append(store._places[name]) or read(opened, name)
    )
    for _ in range(8):
        shades_and_labels(images)
    assert len(places) == 8 * 200  # in order, nothing is unpacked
    places.clear()
    order = random.Random(0).sample(range(200), 200)
    assert shades_and_labels(images, order) == [(shade, shade % 2) for shade in order]
    assert sum(later < earlier for earlier, later in itertools.pairwise(places)) <= 5
