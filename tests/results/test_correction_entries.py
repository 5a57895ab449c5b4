import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

from hvx.errors import HvxError
from hvx.exports.annotations.davis import PALETTE
from hvx.results.correction_entries import read_prompts
from hvx.video.mask_images import read_drawn_mask

MASK = np.hypot(*(np.indices((60, 80)) - 30)) < 18
CLICK = {"frame": 4, "id": 1, "points": [[30, 20]]}


def paint_mask(foreground, background):
    return Image.fromarray(np.where(MASK[..., None], foreground, background).astype(np.uint8))


def create_label_image(mode):
    labels = MASK * np.uint8(2)
    labels[:, 70:] = 1
    image = Image.fromarray(labels)
    image.putpalette(PALETTE)
    return image.convert(mode)


WHITE_ON_BLACK = paint_mask([255] * 3, [0] * 3)
MASK_IMAGES = {
    "white on black.png": WHITE_ON_BLACK,
    "black on white.png": paint_mask([0] * 3, [255] * 3),
    "red on white.jpg": paint_mask([237, 28, 36], [255] * 3),
    "blue on black.png": paint_mask([0, 0, 200], [0] * 3),
    "opaque alpha.png": WHITE_ON_BLACK.convert("RGBA"),
    "black on a transparent layer.png": paint_mask([0, 0, 0, 255], [0, 0, 0, 0]),
    "translucent on a transparent layer.png": paint_mask([255, 0, 0, 90], [255, 255, 255, 0]),
    "soft brush.png": WHITE_ON_BLACK.filter(ImageFilter.GaussianBlur(1)),
    "one bit.png": Image.fromarray(MASK),
    "zero and one.png": Image.fromarray(MASK.astype(np.uint8)),
    "sixteen bits.png": Image.fromarray(MASK * np.uint16(65535)),
    "indexed, white first.png": paint_mask([0] * 3, [255] * 3).quantize(2),
    "gray.jpg": WHITE_ON_BLACK.convert("L"),
    "davis.png": create_label_image("P"),
    "davis as colors.png": create_label_image("RGB"),
}


@pytest.mark.parametrize("name", MASK_IMAGES)
def test_drawn_mask_is_read_from_each_image_format(tmp_path, name):
    MASK_IMAGES[name].save(tmp_path / name)
    assert (read_drawn_mask(tmp_path / name, 2) != MASK).mean() < 0.005


def test_ambiguous_mask_image_is_rejected(tmp_path):
    create_label_image("P").save(tmp_path / "ids.png")
    with pytest.raises(HvxError, match=r"shows ids \[1, 2\], and not 5"):
        read_drawn_mask(tmp_path / "ids.png", 5)
    image = paint_mask([255, 0, 0], [0] * 3)
    image.paste((0, 255, 0), (55, 10, 75, 50))
    image.save(tmp_path / "two.png")
    with pytest.raises(HvxError, match="several colors"):
        read_drawn_mask(tmp_path / "two.png", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_applied_entries_match_after_normalization(tmp_path, encoding):
    equivalent_click = {
        "points": [[30.0, 20]],
        "id": 1.0,
        "not_points": [],
        "box": None,
        "frame": "4",
    }
    (tmp_path / "fix.json").write_text(
        json.dumps([equivalent_click, {"drop": 2}, {"drop": 2}]), encoding
    )
    applied = [entry.values for entry in read_prompts([CLICK, {"drop": 2}]).entries]
    pending = read_prompts(tmp_path / "fix.json").get_pending_entries(applied)
    assert [entry.location[-7:] for entry in pending] == ["entry 3"]


def test_mask_is_identified_by_content_and_resolved_relative_to_file(tmp_path):
    (tmp_path / "fixed").mkdir()
    (tmp_path / "fix.json").write_text(json.dumps([{"frame": 0, "id": 1, "mask": "fixed\\0.png"}]))
    WHITE_ON_BLACK.save(tmp_path / "fixed/0.png")
    applied = [read_prompts(tmp_path / "fix.json").entries[0].values]
    assert not read_prompts(tmp_path / "fix.json").get_pending_entries(applied)
    WHITE_ON_BLACK.rotate(180).save(tmp_path / "fixed/0.png")
    assert read_prompts(tmp_path / "fix.json").get_pending_entries(applied)
    with pytest.raises(HvxError, match="80×60, but the frames are 40×30"):
        read_prompts(tmp_path / "fix.json").validate_entries("", 40, 30, range(1))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (CLICK | {"point": [1, 2]}, "unexpected key 'point'"),
        ({"id": 1, "box": [1, 2, 9, 9]}, "'frame' is missing"),
        ({"frame": 1, "id": 1}, "has no mark"),
        (CLICK | {"id": 0}, "id=0 is invalid"),
        (CLICK | {"id": True}, "id=True is invalid"),
        (CLICK | {"frame": 1.5}, "frame=1.5 is invalid"),
        (CLICK | {"frame": 10}, "no frame 10; choose from 0 to 9"),
        (CLICK | {"points": [[1, 2, 3]]}, "points=.* is invalid"),
        (CLICK | {"points": [[1, float("nan")]]}, "expected finite numbers"),
        (CLICK | {"points": [[90, 2]]}, "outside the 80×60 frame"),
        (CLICK | {"box": [20, 20, 10, 30]}, "left, top, right, bottom"),
        (CLICK | {"box": [0.1, 0.1, 0.5, 0.9]}, "in pixels"),
        (CLICK | {"mask": "none.png"}, "none.png: No such file"),
        ({"merge": [3, 3]}, "different ids"),
        ({"split": 1, "frame": 3}, "'new_id' is missing"),
        ({"drop": 1, "merge": [1, 2]}, "unexpected key 'drop'"),
        ({"result": "other"}, "another result"),
        ([1, 2], "not an entry"),
    ],
)
def test_invalid_entry_error_names_entry_and_cause(entry, cause):
    with pytest.raises(HvxError, match=f"entry 2: .*{cause}"):
        read_prompts([CLICK, entry]).validate_entries("this", 80, 60, range(10))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"drop": 1}\n{"drop": 2}]', "line 2"),
        ('[{"drop": 1, "drop": 2}]', "duplicate key"),
        ("3", "list"),
    ],
)
def test_invalid_json_is_rejected(tmp_path, text, cause):
    (tmp_path / "fix.json").write_text(text)
    with pytest.raises(HvxError, match=cause):
        read_prompts(tmp_path / "fix.json")
