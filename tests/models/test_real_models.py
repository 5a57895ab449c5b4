"""The real networks, on the sample video. The first run downloads 320 MB of weights."""

import copy
import json

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from synthetic_scenes import DEVICES
from torchvision.ops import box_convert, box_iou

import hvx
from benchmarks.runs import make_pipeline, run_pipeline
from hvx.errors import HvxError
from hvx.models import weights
from hvx.models.detector import DetectorParts, TransformersDetector
from hvx.models.protocols import BOTTOM_RIGHT, TOP_LEFT
from hvx.models.sam import CropSam
from hvx.models.sam.memory import resize_memories
from hvx.models.sam.parts import SamParts
from hvx.ops import mask_boxes
from hvx.runtime import engine
from hvx.runtime.chunks import Chunk
from hvx.sample import sample_video
from hvx.tracking.segmenter import Segmenter

SAM = "facebook/sam2.1-hiera-tiny"
CLIP_FRAMES = slice(30, 36)


def compute_iou(first, second):
    return float((first & second).sum() / (first | second).sum())


@pytest.fixture(scope="module")
def frames():
    try:
        weights.fetch_models(make_pipeline("balanced", "cpu").settings)
        path = sample_video()
    except HvxError as error:
        pytest.skip(str(error))
    with av.open(path) as container:
        images = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def pipeline(frames):
    return make_pipeline("balanced", DEVICES[-1])


@pytest.fixture(scope="module")
def labelled_frame(frames, pipeline):
    """A frame, and the model-labelled mask of the man in it."""
    result = run_pipeline(pipeline, frames[CLIP_FRAMES])
    assert len(result.volumes.ids) == 1
    assert result.labels.flatten(1).any(1).all()
    return frames[CLIP_FRAMES][0], result.labels[0] > 0


def test_crop_sam_matches_transformers_tracker(frames, labelled_frame, monkeypatch):
    from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

    # At 224 px, Hiera's attention windows need no padding, so the two must agree.
    size, directory = 224, weights.locate_model(SAM)
    config = Sam2VideoConfig.from_pretrained(directory)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    config.vision_config.backbone_feature_sizes = [[size // n] * 2 for n in (4, 8, 16)]
    # Both take SAM's first mask for a box, since their selection rules differ.
    config.mask_decoder_config.dynamic_multimask_via_stability = False
    monkeypatch.setattr("hvx.models.sam._SINGLE_MASK_BONUS", 10)
    reference = Sam2VideoModel.from_pretrained(directory, config=config)
    sam = CropSam(SamParts(copy.deepcopy(reference), (size, size), slots=1), (size, size))

    box = mask_boxes(labelled_frame[1]).view(2, 2)
    left = int(box[:, 0].mean().clamp(136, 640 - 136)) - 136
    crops = F.interpolate(frames[CLIP_FRAMES][:2, :, :, left : left + 272] / 255, size, mode="area")
    corners = (box - torch.tensor([left, 0])) / 272
    labels = torch.tensor([[TOP_LEFT, BOTTOM_RIGHT]])
    with torch.inference_mode():
        first = sam.segment_from_points(crops[:1], corners[None], labels)
        second = sam.segment_from_memories(crops[1:], first.memory[:, None])
        session = Sam2VideoInferenceSession(
            video_height=size, video_width=size, dtype=torch.float32
        )
        prompt = {"point_coords": corners[None, None] * size - 0.5, "point_labels": labels[None]}
        session.add_point_inputs(session.obj_id_to_idx(1), 0, prompt)
        session.obj_with_new_inputs = [1]
        normalized = (crops - sam.parts.encoder.mean) / sam.parts.encoder.std
        expected = [reference(session, frame=frame).pred_masks[0] for frame in normalized]
    for segments, logits in zip((first, second), expected, strict=True):
        assert compute_iou(segments.logits > 0, logits > 0) > 0.97


@torch.inference_mode()
def test_detr_matches_transformers_in_float_and_int8_at_any_size(frames):
    from transformers import DetrForObjectDetection

    name = "facebook/detr-resnet-50"
    reference, parts = (
        weights.load_model(DetrForObjectDetection, name),
        DetectorParts.load_pretrained(name),
    )
    default_detector = make_pipeline("balanced", "cpu").detector
    for size in [(192, 448), (256, 576)]:
        image = F.interpolate(frames[CLIP_FRAMES][:1] / 255, size, mode="area")
        expected = reference((image - parts.network.mean) / parts.network.std)
        scores, best = expected.logits[0].softmax(-1)[:, 1].max(0)
        box = box_convert(expected.pred_boxes[0, [best]], "cxcywh", "xyxy").clamp(0, 1)
        for detector, tolerance in [(TransformersDetector(parts), 1e-3), (default_detector, 0.1)]:
            proposals = detector(image)
            assert abs(proposals.scores.max() - scores) < tolerance
            assert box_iou(proposals.boxes[0, [proposals.scores.argmax()]], box) > 1 - tolerance
        # An object's score includes the held classes, and excludes the others.
        probabilities, labels = expected.logits[0].softmax(-1), reference.config.label2id
        actual = TransformersDetector(parts).detect_with_objects(image).object_scores[0]
        held = probabilities[:, [labels[name] for name in ("backpack", "handbag", "skateboard")]]
        other = probabilities[:, [labels["person"], labels["car"], labels["bench"], -1]]
        assert (held.sum(1) - 1e-3 <= actual).all() and (actual <= 1.001 - other.sum(1)).all()


def test_int8_masks_match_float_masks(frames):
    clip = frames[CLIP_FRAMES][:5]
    results = [
        run_pipeline(make_pipeline("balanced", "cpu", {"int8": int8}), clip)
        for int8 in (True, False)
    ]
    assert compute_iou(*(result.labels > 0 for result in results)) > 0.93


@torch.inference_mode()
def test_tracking_can_switch_crop_size(frames, labelled_frame, pipeline):
    clip, box = list(frames[CLIP_FRAMES].to(pipeline.device)), mask_boxes(labelled_frame[1]).numpy()
    segmenter = Segmenter(Chunk(clip, 0, 0, len(clip), 0, 25, True), pipeline.settings.keyframes)

    def track_masks(small_flags):
        corners = box.reshape(2, 2), [TOP_LEFT, BOTTOM_RIGHT]
        task = segmenter.prompt(0, segmenter.window(box), *corners, prior=None)
        keys = [pipeline.batcher.run_task(task)]
        for frame, small in enumerate(small_flags, 1):
            task = segmenter.track(frame, box, [keys[0].memory, keys[-1].memory], small)
            keys.append(pipeline.batcher.run_task(task))
        return [key.logits > 0 for key in keys[1:]]

    mixed, large = track_masks([True, True, False]), track_masks([False] * 3)
    assert all(0.75 < compute_iou(*pair) < 1 for pair in zip(mixed, large, strict=True))


@pytest.mark.parametrize(("small", "large"), [((18, 12), (24, 16)), ((28, 20), (36, 28))])
def test_memory_resize_round_trip_is_exact(small, large):
    memories = torch.randn(2, 3, small[0] * small[1] + 4, 64)
    upsampled = resize_memories(memories, small, large)
    assert upsampled.shape[2] == large[0] * large[1] + 4
    assert resize_memories(upsampled, large, small).equal(memories)


def test_weights_of_another_architecture_are_rejected(frames):
    with pytest.raises(HvxError, match=r"detr-resnet-50 lacks \d+ of the weights of a Sam2Video"):
        SamParts.load_pretrained("facebook/detr-resnet-50", (64, 64), 1)


def test_cuts_in_sample_video_are_detected(frames):
    pipeline = make_pipeline("paper", "cpu", {"detector.model": None})
    assert run_pipeline(pipeline, frames).volumes.shots == [0, 30, 76, 137, 187, 242]


@pytest.mark.parametrize("view", ["lying", "upside down", "filling the frame", "gray"])
def test_person_is_segmented_in_transformed_image(labelled_frame, pipeline, view):
    image, mask = labelled_frame
    x0, y0, x1, y1 = mask_boxes(mask).long().tolist()
    transform = {
        "lying": lambda x: x.rot90(1, (-2, -1)),
        "upside down": lambda x: x.flip(-2),
        "filling the frame": lambda x: x[..., y0:y1, x0:x1],
        "gray": lambda x: x.float().mean(0).byte().expand(3, -1, -1) if x.ndim == 3 else x,
    }[view]
    assert (
        compute_iou(run_pipeline(pipeline, transform(image)[None]).labels[0] > 0, transform(mask))
        > 0.7
    )


@pytest.mark.parametrize(("divisor", "tiles"), [(16, 1), (32, 3)])
def test_small_person_is_segmented(labelled_frame, pipeline, divisor, tiles):
    image, mask = labelled_frame
    _, y0, _, y1 = mask_boxes(mask).long().tolist()
    # Downsample the image into a 1080p frame that is filled with its mean color.
    size = [round(side * 1080 / divisor / (y1 - y0)) for side in mask.shape]
    region = (..., slice(600, 600 + size[0]), slice(500, 500 + size[1]))
    frame = image.float().mean((1, 2), keepdim=True).repeat(1, 1080, 1920)
    frame[region] = F.interpolate(image[None].float(), size, mode="area")[0]
    truth = torch.zeros(1080, 1920, dtype=torch.bool)
    truth[region] = F.interpolate(mask[None, None].float(), size, mode="area")[0, 0] > 0.5
    tiled = make_pipeline("balanced", DEVICES[-1], {"detector.tiles": tiles})
    tiled.detector, tiled.mask_model = pipeline.detector, pipeline.mask_model
    result = run_pipeline(tiled, frame.byte()[None])
    # At this size the detector may report a blurred car as a second person.
    assert max(compute_iou(result.labels[0] == id, truth) for id in result.volumes.ids) > 0.8


def test_unavailable_weights_raise_one_line_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(
        HvxError, match=r"^cannot download the weights no/such .*local directory[^\n]*$"
    ):
        weights.locate_model("no/such")
    with pytest.raises(HvxError, match=r"^cannot load the weights in [^\n]*$"):
        _ = make_pipeline("fast", "cpu", {"detector.model": tmp_path}).detector


@pytest.mark.parametrize("has_openvino", [True, False])
def test_summary_reports_the_engine_and_weights_that_ran(tmp_path, monkeypatch, has_openvino):
    if has_openvino and not engine.is_available(torch.device("cpu")):
        pytest.skip("needs OpenVINO")
    monkeypatch.setattr(engine, "is_available", lambda _: has_openvino)
    frame = torch.zeros(1, 3, 64, 64, dtype=torch.uint8)
    hvx.extract(frame, preset="paper", device="cpu", output=tmp_path)
    (path,) = tmp_path.glob("*/summary.json")
    runtime = json.loads(path.read_text())["runtime"]
    assert runtime["networks"].keys() == {"detector"}
    detector = runtime["networks"]["detector"]
    assert detector["revision"] == weights.REVISIONS[detector["model"]]
    assert detector["engine"] == ("openvino" if has_openvino else "torch")
    assert (detector["precision"] == "int8") == has_openvino
