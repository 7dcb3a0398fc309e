import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from transformer import limits
from transformer.config import DataConfig
from transformer.data import image_sets
from transformer.data.images import read_pixels
from transformer.data.sources import open_split
from transformer.errors import UserError

GREY = np.random.default_rng(0).integers(256, size=(6, 6), dtype=np.uint8)
UPRIGHT = np.repeat(GREY[..., None], 3, axis=2)


def read(picture, channels=3):
    return read_pixels(picture, "It", 6, channels, 2)


def saved(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read_folder(folder):
    source = open_split(DataConfig(train=str(folder)), "train", ("image", "label"))
    return image_sets.read_images(source, 6, 3, 2)


def fill(folder, shades):
    for name, shade in shades.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 9), shade).save(folder / name, "png")


def test_one_picture_in_any_form_gives_its_upright_rgb():
    grey, turned = Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    forms = [saved(grey.convert(mode)) for mode in ("L", "P", "LA", "RGB", "RGBA")]
    forms += [saved(deep), saved(deep, "ppm"), saved(grey.convert("CMYK"), "tiff")]
    forms += [saved(grey.rotate(90), kind, exif=turned) for kind in ("png", "tiff")]
    for form in [*forms, *(Image.open(io.BytesIO(form)) for form in forms), GREY, UPRIGHT]:
        np.testing.assert_array_equal(read(form), UPRIGHT, strict=True)
    np.testing.assert_array_equal(read(UPRIGHT, 1), GREY[..., None], strict=True)


def test_what_is_transparent_becomes_white():
    assert (read(Image.new("RGBA", (4, 4), (9, 9, 9, 0))) == 255).all()
    assert (read(saved(Image.new("P", (4, 4), 0), transparency=0)) == 255).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"not a picture", "is damaged, or is none of"),
        (saved(Image.fromarray(UPRIGHT))[:60], "is damaged"),
        (saved(Image.fromarray(UPRIGHT), "eps"), "is damaged, or is none of"),
        (saved(Image.new("F", (2, 2)), "tiff"), "has 32-bit pixels"),
    ],
    ids=["text", "cut", "postscript", "float"],
)
def test_a_picture_that_cannot_be_read_is_named(tmp_path, content, message):
    fill(tmp_path, {"a/1.png": 1, "b/1.png": 2})
    (tmp_path / "b" / "2.png").write_bytes(content)
    with pytest.raises(UserError, match=f"b/2.png {message}"):
        read_folder(tmp_path)


def test_the_pixel_limit_is_checked_before_decoding(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 35)
    with pytest.raises(UserError, match="over the limit of 35 pixels"):
        read(saved(Image.fromarray(UPRIGHT))[:60])


def test_subfolders_are_labels_as_typed_and_what_is_left_out_is_counted(tmp_path, capsys):
    shades = {"007/a.PNG": 1, "NA/deep/b.png": 2, "cafe\u0301/c.png": 3}
    fill(tmp_path, shades | {"NA/.d.png": 4, ".cache/e.png": 5, "f.png": 6, "NA/g.txt": 7})
    images = read_folder(tmp_path)
    assert images.labels.tolist() == ["007", "NA", "café"]
    assert images.stored[:, 0, 0, 0].tolist() == [1, 2, 3]
    notices = capsys.readouterr().err
    assert "no picture: 1, such as" in notices and "in no class: 1, such as" in notices


def test_stray_spaces_thumbnails_and_linked_folders_change_no_class_silently(tmp_path, capsys):
    fill(tmp_path, {"cat/1.png": 1, "cat /2.png": 2, "dog/3.png": 3, "dog/@eaDir/3.png": 4})
    (tmp_path / "dog/more").symlink_to(tmp_path / "cat")
    assert read_folder(tmp_path).labels.tolist() == ["cat", "cat", "dog"]
    assert "more is a link to a folder, and is left out" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "Training", "seg_train"])
def test_a_folder_of_splits_is_not_taken_for_classes(tmp_path, name):
    fill(tmp_path, {f"{name}/cat/1.png": 1, "test/cat/1.png": 2})
    with pytest.raises(UserError, match="holds splits, not classes"):
        read_folder(tmp_path)


def test_pictures_are_decoded_again_only_when_they_change(tmp_path, monkeypatch):
    fill(tmp_path, {"a/1.png": 11, "b/1.png": 12})
    read_folder(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(image_sets, "read_pixels", None)
        assert read_folder(tmp_path).stored[1].max() == 12
    fill(tmp_path, {"b/1.png": 13})
    assert read_folder(tmp_path).stored[1].max() == 13


def test_the_hold_out_is_even_over_classes_and_keeps_duplicates_together(tmp_path):
    fill(tmp_path, {f"a/{n}.png": n // 2 for n in range(40)} | {"c/1.png": 255})
    fill(tmp_path, {f"b/{n}.png": 100 + n for n in range(10)})
    train, valid = image_sets.hold_out(read_folder(tmp_path), 0.2)
    assert Counter(valid.labels) == {"a": 8, "b": 2}
    assert Counter(train.labels) == {"a": 32, "b": 8, "c": 1}
    assert not set(train.identities) & set(valid.identities)
