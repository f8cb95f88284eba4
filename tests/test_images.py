import io
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, make_job, write
from PIL import Image

from tagloom.engine.ahead import ahead
from tagloom.engine.dataset.images import loading as images
from tagloom.engine.dataset.images.buckets import fit, frame
from tagloom.engine.dataset.images.loading import load_pixels, upright_size
from tagloom.engine.dataset.images.pixel_budget import PixelBudget
from tagloom.engine.errors import TagloomError


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "png", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "png", {}, (127, 127, 127)),
        ("LA", (0, 0), "png", {}, (255, 255, 255)),
        ("P", 0, "png", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "png", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("I;16", 257 * 100, "png", {}, (100, 100, 100)),
        ("CMYK", (255, 0, 0, 0), "jpg", {}, (0, 255, 255)),
        ("1", 1, "bmp", {}, (255, 255, 255)),
        ("RGB", (9, 99, 199), "png", {"icc_profile": b"damaged"}, (9, 99, 199)),
    ],
)
def test_pixels_become_srgb_on_white(tmp_path, mode, colour, suffix, options, expected):
    Image.new(mode, (8, 8), colour).save(path := tmp_path / f"a.{suffix}", **options)
    assert load_pixels(str(path)).getpixel((4, 4)) == pytest.approx(expected, abs=1)


def test_a_colour_profile_is_applied(tmp_path):
    from PIL import ImageCms

    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    Image.new("RGB", (8, 8), (255, 0, 0)).save(tmp_path / "a.png", icc_profile=swapped)
    assert load_pixels(str(tmp_path / "a.png")).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_rotation_gives_an_upright_portrait(tmp_path, suffix):
    image, exif = Image.new("RGB", (96, 64)), Image.Exif()
    image.paste("white", (0, 0, 48, 64))
    exif[0x0112] = 6
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    size, pixels = upright_size(str(path)), load_pixels(str(path))
    assert pixels.size == size == (64, 96)
    assert pixels.getpixel((32, 10))[0] > 200 > 50 > pixels.getpixel((32, 86))[0]
    framing = frame(*size, 64)
    assert framing.height > framing.width


def test_broken_images_are_all_named_before_training(tmp_path, models):
    files = {"good.png": IMAGE, "text.jpg": "hello", "empty.webp": b""}
    for suffix, kind in (("png", "PNG"), ("jpg", "JPEG")):
        whole = io.BytesIO()
        Image.effect_noise((200, 200), 60).save(whole, kind)
        files[f"half.{suffix}"] = whole.getvalue()[: whole.tell() // 2]
    with pytest.raises(TagloomError) as refusal:
        make_job(write(tmp_path, files), models["sd15"])
    assert [name for name in files if name not in str(refusal.value)] == ["good.png"]
    assert len(make_job(tmp_path, models["sd15"], skip_bad_files=True).pictures) == 1


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(8, 256).map(lambda n: n * 8))
def test_buckets_fit_the_area_and_the_vae(width, height, resolution):
    framing = frame(width, height, resolution)
    assert 0.7 * resolution**2 < framing.width * framing.height <= resolution**2
    assert framing.width % 8 == framing.height % 8 == 0
    assert min(framing.left, framing.top) == 0
    if 1 / 3 < width / height < 3:
        assert framing.width / framing.height == pytest.approx(width / height, rel=0.25)


def test_usual_sizes_get_the_usual_buckets():
    assert frame(3000, 3000, 512) == (512, 512, 0, 0)
    assert frame(2000, 3000, 1024) == (832, 1216, 0, 16)


def test_the_crop_is_where_the_framing_says():
    ramp = Image.fromarray(np.arange(250, dtype=np.uint8)[None].repeat(32, axis=0))
    framing = frame(250, 32, 64)
    assert (framing.width, framing.height) == (128, 32)
    assert fit(ramp, framing).getpixel((0, 0)) == framing.left == 61


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (np.float32(0.25), {}, 64),
        (np.float32(64), {}, 64),
        (np.float32(0.25), {"photometric": "miniswhite"}, 191),
        (np.uint8(64), {"photometric": "miniswhite"}, 191),
        (np.uint16(2**14), {"photometric": "miniswhite"}, 191),
        (np.int16(2**13), {}, 64),
        (np.uint32(3 * 2**30), {}, 191),
        (np.int32(2**29), {"compression": "zlib"}, 64),
        (np.int32(2**14), {}, 64),
        (np.float32(700), {}, "unclear which is white"),
        (np.float32(0.25), {"byteorder": ">", "compression": "zlib"}, "byte order"),
    ],
)
def test_deep_grey_tiffs(tmp_path, value, options, expected):
    import tifffile

    tifffile.imwrite(path := str(tmp_path / "a.tif"), np.full((8, 8), value), **options)
    if isinstance(expected, str):
        with pytest.raises(TagloomError, match=rf"a\.tif.*{expected}"):
            upright_size(path)
    else:
        assert load_pixels(path).getpixel((4, 4)) == (expected,) * 3


def test_large_pictures_are_not_held_all_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_BUDGET", PixelBudget(2 * 64 * 64))
    path = str(write(tmp_path, {"a.png": IMAGE}) / "a.png")
    held = []

    def shrink(_):
        held.append(1)
        time.sleep(0.05)
        at_once = len(held)
        held.pop()
        return at_once

    assert max(ahead(lambda _: load_pixels(path, shrink), range(8), 8, 8)) <= 2
