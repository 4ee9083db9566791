"""Folder layouts, class names and image files."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support import colour_model, save_images
from torchvision import models
from torchvision.transforms import ToTensor

from torchtopk import ImageFiles, ImageSet, validate
from torchtopk.sources.labels.class_list import imagenet_lines

IMAGENET = imagenet_lines()


def labels_of(root, **options):
    images = ImageSet(root, **options)
    return dict(zip(images.relative_paths, images.targets, strict=True))


def test_class_folders_are_matched_by_name(tmp_path):
    save_images(
        tmp_path, ["Red/a.PNG", "blue/deep/b.jpg", ".ipynb_checkpoints/c.jpg", "blue/._b.jpg", "__MACOSX/d.jpg"]
    )
    (tmp_path / "blue/notes.txt").touch()
    assert labels_of(tmp_path, classes=["blue", "green", "red"]) == {"Red/a.PNG": 2, "blue/deep/b.jpg": 0}


def test_sorted_names_serve_only_where_their_number_fits(tmp_path):
    images = ImageSet(save_images(tmp_path, ["blue/a.png", "red/a.png"]), transform=ToTensor())
    with pytest.raises(ValueError, match="3 outputs.*2 classes"):
        validate(colour_model(), images)
    with pytest.raises(ValueError, match="2 classes.*3 outputs"):
        ImageSet(tmp_path, num_classes=3)
    (tmp_path / "green").mkdir()
    assert validate(colour_model(), ImageSet(tmp_path, transform=ToTensor())).accuracy[1] == 1


@pytest.mark.parametrize("parts", [("train", "val"), ("training_set", "test_set"), ("Train", "test1")])
def test_a_parent_of_splits_is_not_two_classes(tmp_path, parts):
    save_images(tmp_path / "set", [f"{part}/cat/a.png" for part in parts])
    with pytest.raises(ValueError, match=f"not classes.*set.{parts[1]}"):
        ImageSet(tmp_path / "set")
    assert ImageSet(save_images(tmp_path / "vehicles", ["train/a.png", "test_tube/a.png"])).targets == [0, 1]


@pytest.mark.parametrize("classes", [None, IMAGENET, models.ResNet18_Weights.DEFAULT.meta["categories"]])
def test_wordnet_ids_take_their_place_among_the_thousand(tmp_path, classes):
    save_images(tmp_path, ["n01498041/a.png", "n03126707/a.png"])
    assert ImageSet(tmp_path, classes=classes).targets == [6, 517]
    assert ImageSet(tmp_path, num_classes=2).classes == ["stingray", "crane"]


def test_numbered_folders_are_indices_unless_a_list_says_otherwise(tmp_path):
    save_images(tmp_path, ["0/a.png", "10/a.png", "2/a.png"])
    assert ImageSet(tmp_path, class_order="index").targets == ImageSet(tmp_path, classes=IMAGENET).targets == [0, 10, 2]
    assert ImageSet(tmp_path, classes=["0", "10", "2"]).targets == [0, 1, 2]
    for classes in (["a", "b", "c"], [str(number) for number in range(1, 20)]):
        with pytest.raises(ValueError, match="match none"):
            ImageSet(tmp_path, classes=classes)


def test_a_sets_own_class_list_fits_it(tmp_path):
    for name, folders in {"ids": ("n01498041", "n07880968"), "from one": ("1", "2")}.items():
        root = save_images(tmp_path / name, [f"{folder}/a.png" for folder in folders])
        assert ImageSet(root, classes=ImageSet(root, num_classes=2).classes[::-1]).targets == [1, 0]


def test_labels_in_file_names(tmp_path):
    names = {"n01440764_tench.JPEG": 0, "border_collie_12.jpg": 232, "Burrito (2).jpg": 965, "alsatian.1.jpg": 235}
    assert labels_of(save_images(tmp_path / "a", names), classes=IMAGENET) == names
    assert ImageSet(save_images(tmp_path / "b", ["b_52_1.png", "f16.png"]), classes=["F16", "B-52"]).targets == [1, 0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0001.jpg"], "labels=FILE"),
        (["ILSVRC2012_val_00000001.JPEG"], "labels=FILE"),
        (["crane/a.jpg"], "ambiguous.*134.*517"),
        (["maillot/a.jpg"], "ambiguous"),
        (["Cardigan/a.jpg"], "ambiguous"),
        (["burito/a.jpg"], "'burito' is meant to be 'burrito'"),
        (["tench/a.jpg", "b.jpg"], "outside its class folders.*b.jpg"),
        ([], "no images"),
    ],
)
def test_what_cannot_be_matched_is_named(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        ImageSet(save_images(tmp_path, names), classes=IMAGENET)


def test_case_tells_classes_apart_where_it_must(tmp_path):
    (tmp_path / "labels.csv").write_text("x.png,a\ny.png,A\n")
    assert ImageSet(save_images(tmp_path, ["x.png", "y.png"]), classes=["A", "a"]).targets == [1, 0]


def test_a_reordered_list_of_imagenet_names_is_followed(tmp_path):
    names = [line[10:] for line in IMAGENET]
    names[:2] = names[1], names[0]
    assert ImageSet(save_images(tmp_path, ["tench/a.png"]), classes=names).targets == [1]


@pytest.mark.parametrize(
    ("mode", "fill", "kind", "expected"),
    [("L", 90, "JPEG", (90, 90, 90)), ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)), ("1", 1, "PNG", (255,) * 3),
     ("P", (0, 0, 255), "GIF", (0, 0, 255)), ("RGBA", (1, 2, 3, 9), "PNG", (1, 2, 3)),
     ("I;16", 25600, "PNG", (100,) * 3)],
)  # fmt: skip
def test_every_kind_of_image_opens_as_rgb(tmp_path, mode, fill, kind, expected):
    Image.new(mode, (8, 8), fill).save(tmp_path / "a.JpEg", kind)
    assert np.allclose(np.array(ImageFiles(tmp_path)[0]), expected, atol=2)


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("i4", 255), ("u2", 65535)])
def test_deep_images_whose_range_is_plain(tmp_path, dtype, white):
    Image.fromarray((np.linspace(0, 1, 256).reshape(16, 16) * white).round(4).astype(dtype)).save(tmp_path / "a.tif")
    assert np.array_equal(np.array(ImageFiles(tmp_path)[0])[..., 0].ravel(), np.arange(256))


@pytest.mark.parametrize(("dtype", "white"), [("f4", 9), ("i4", 70_000), ("u2", 4095)])
def test_other_deep_images_need_their_range(tmp_path, dtype, white):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.array([[0, white]], dtype)).save(tmp_path / "a/a.tif")
    with pytest.raises(ValueError, match=rf"value_range=\(0(.0)?, {white}"):
        ImageSet(tmp_path, skip_broken=True)
    assert np.array(ImageFiles(tmp_path, value_range=(0, white))[0])[0, :, 0].tolist() == [0, 255]


def test_folders_of_an_id_and_a_name(tmp_path):
    root = save_images(tmp_path, ["n02085620-Chihuahua/a.jpg", "n02085782-Japanese_spaniel/a.jpg"])
    assert ImageSet(root, classes=["Japanese spaniel", "chihuahua"]).targets == [1, 0]


def test_an_image_set_without_a_transform_says_so(tmp_path):
    with pytest.raises(TypeError, match="give it a transform"):
        validate(colour_model(), ImageSet(save_images(tmp_path, ["a/a.png"])))


def test_a_broken_file_is_an_error_or_is_skipped_and_counted(tmp_path):
    save_images(tmp_path, ["blue/a.png", "red/c.png"])
    Image.fromarray(torch.randint(256, (64, 64), dtype=torch.uint8).numpy()).save(stream := io.BytesIO(), "JPEG")
    (tmp_path / "blue/b.jpg").write_bytes(stream.getvalue()[:900])
    with pytest.raises(ValueError, match="cannot read the image .*b.jpg"):
        ImageSet(tmp_path)[1]
    images = ImageSet(tmp_path, skip_broken=True)
    assert (images.skipped, images.targets) == ([str(tmp_path / "blue/b.jpg")], [0, 1])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_100, 13_100), (60_000, 60_000), (1, 60_000)])
def test_a_huge_image_is_refused_from_its_header(tmp_path, size):
    data = bytearray(save_images(tmp_path, ["a.png"]).joinpath("a.png").read_bytes())
    data[16:24] = struct.pack(">2I", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(ValueError, match="a.png is too large"):
        ImageFiles(tmp_path)[0]


def test_links_are_followed_but_not_in_a_loop(tmp_path):
    root = save_images(tmp_path / "val", ["red/a.png"])
    (root / "blue").symlink_to(save_images(tmp_path / "elsewhere", ["b.png"]))
    assert labels_of(root) == {"blue/b.png": 0, "red/a.png": 1}
    for target, message in ((root, "loop"), (tmp_path, "loop"), ("link", "loop|levels"), ("gone", "does not exist")):
        (root / "red/link").symlink_to(target)
        with pytest.raises((ValueError, OSError), match=message):
            ImageSet(root)
        (root / "red/link").unlink()
