"""`hvx.extract`, `hvx.Extractor` and `hvx.load`."""

import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_models import FakePipeline, command_fixture, draw_frame, write_clip  # noqa: F401
from hydra.core.global_hydra import GlobalHydra
from PIL import Image

import hvx
from hvx.data import Clips

pytestmark = pytest.mark.usefixtures("hvx_command")

FRAMES = torch.from_numpy(np.stack([draw_frame(n) for n in range(20)])).permute(0, 3, 1, 2)


def yield_reused_buffer():
    buffer = torch.empty_like(FRAMES[0])
    for frame in FRAMES:
        yield buffer.copy_(frame)


def test_paths_tensors_and_iterators_give_equal_labels_with_one_pipeline(capfd):
    Path("frames").mkdir()
    for n in range(20):
        Image.fromarray(draw_frame(n)).save(f"frames/{n}.png")
    Image.fromarray(draw_frame(0)).save("frames/cover.png")
    handlers = list(logging.getLogger().handlers)
    extractor = hvx.Extractor("fast", ["seed=2"], smooth={"iterations": 0})
    labels = extractor(FRAMES).labels()
    assert labels.unique().tolist() == [0, 1, 2]
    assert extractor("frames").labels().equal(labels)
    assert extractor(yield_reused_buffer(), fps=50).labels().equal(labels)
    [pipeline] = FakePipeline.instances
    assert (pipeline.settings.seed, pipeline.settings.smooth.iterations) == (2, 0)
    assert list(Path().iterdir()) == [Path("frames")]
    assert capfd.readouterr() == ("", "")
    assert logging.getLogger().handlers == handlers
    assert not GlobalHydra.instance().is_initialized()

    extractor("frames", output="out", export="mot")
    assert hvx.load("out/frames").labels().equal(labels)
    assert Path("out/frames/mot.txt").exists()


ARRAY = np.stack([draw_frame(n) for n in range(20)])
BGR = ARRAY[..., ::-1].copy()
SOURCE_FACTORIES = {
    "array": lambda: ARRAY,
    "arrays": lambda: list(ARRAY),
    "read-only": lambda: np.frombuffer(ARRAY.tobytes(), np.uint8).reshape(ARRAY.shape),
    "opencv": lambda: (frame[..., ::-1] for frame in BGR),
    "opencv array": lambda: BGR[..., ::-1],
    "array of planes": lambda: ARRAY.transpose(0, 3, 1, 2).copy(),
    "float array": lambda: ARRAY / 255,
    "pil": lambda: [Image.fromarray(frame) for frame in ARRAY],
    "rgba": lambda: (Image.fromarray(frame).convert("RGBA") for frame in ARRAY),
    "channels last": lambda: torch.from_numpy(ARRAY),
    "training": lambda: (FRAMES / 255).requires_grad_(),
}


@pytest.mark.parametrize("source_type", SOURCE_FACTORIES)
def test_each_frame_type_gives_same_labels_as_image_files(source_type):
    Path("frames").mkdir()
    for n, frame in enumerate(ARRAY):
        Image.fromarray(frame).save(f"frames/{n}.png")
    extractor = hvx.Extractor()
    labels = extractor("frames").labels()
    result = extractor(SOURCE_FACTORIES[source_type](), fps=50)
    assert result.labels().equal(labels)
    assert result.times()[10] == 0.2
    assert torch.cat(
        [chunk.labels() for chunk in extractor.stream(SOURCE_FACTORIES[source_type]())]
    ).equal(labels)


@pytest.mark.parametrize("frame", [ARRAY[0], FRAMES[0], Image.fromarray(ARRAY[0])])
def test_single_frame_is_a_one_frame_video(frame):
    assert hvx.extract(frame).labels().equal(hvx.extract(FRAMES[:1]).labels())


def test_dataset_accepts_extractor_results():
    extractor = hvx.Extractor()
    results = [extractor(write_clip(Path(f"{n}.mp4"), 8, seed=n), output="out") for n in range(2)]
    assert len(Clips(results, length=4)) == len(Clips("out", length=4)) == 4
    assert Clips(results[1], 4, min_confidence=0)[0][1]["masks"].equal(
        results[1].labels(0, 4).byte()
    )
    with pytest.raises(hvx.HvxError, match="extract it with output="):
        Clips(extractor(FRAMES))


def test_in_memory_result_has_absolute_source_path():
    path = write_clip(Path("clip.mp4"), 2)
    assert hvx.extract(path).source == str(path.absolute())


def test_paths_expand_home_directory(monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    write_clip(Path("clip.mp4"), 3)
    hvx.extract("~/clip.mp4", output="~/out")
    hvx.extract("~/out/clip", export="mot")
    assert Path("out/clip/mot.txt").read_text()


def test_stream_is_lazy_and_equals_the_full_result():
    extractor, frames = hvx.Extractor(), yield_reused_buffer()
    chunks = extractor.stream(frames)
    first = next(chunks)
    assert frames.gi_suspended
    all_chunks = [first, *chunks]
    assert [(chunk.start, chunk.stop, chunk.shots) for chunk in all_chunks] == [
        (0, 8, [0]),
        (8, 16, []),
        (16, 20, []),
    ]
    assert torch.cat([chunk.labels() for chunk in all_chunks]).equal(extractor(FRAMES).labels())


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (FRAMES.float(), {}, "uint8"),
        (FRAMES.long(), {}, "uint8"),
        (torch.full((3, 8, 8), torch.nan), {}, "nan"),
        (FRAMES[0, 0], {}, r"\(T, 3, H, W\)"),
        ([np.zeros((8, 8, 4), np.uint8)], {}, r"RGB.*not \(8, 8, 4\)"),
        ([np.zeros((0, 8, 3), np.uint8)], {}, r"not \(0, 8, 3\)"),
        ([Image.new("I;16", (8, 8))], {}, "8 bits"),
        ([draw_frame(0), None], {}, "frame 1 is of type NoneType"),
        ([(True, draw_frame(0))], {}, "frame 0 is of type tuple"),
        (["a.mp4", "b.mp4"], {}, "one video at a time"),
        (0, {}, "type int is not iterable"),
        (FRAMES[:0], {}, "no frames"),
        ([FRAMES[0], FRAMES[1, :, 1:]], {}, "frame 1 is"),
        (FRAMES, {"start": 1}, "need a file"),
        (FRAMES, {"export": "davis"}, "pass output="),
        (FRAMES, {"devise": "cpu"}, "did you mean device"),
        ("missing.mp4", {}, "missing.mp4"),
    ],
)
def test_invalid_input_error_names_the_cause(source, keys, message):
    with pytest.raises(hvx.HvxError, match=message):
        hvx.extract(source, **keys)


def test_import_loads_no_slow_module():
    slow_modules = "{'av', 'hydra', 'torch', 'transformers'}"
    code = f"import sys, hvx; hvx.load; print({slow_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
