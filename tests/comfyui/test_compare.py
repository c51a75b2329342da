"""WinnowCompare: its figures, its picture, and the clips that it refuses."""

import copy
import math
import pickle

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow_attention.report.closeness import GRADES
from winnow_attention.report.compare import Comparison
from winnow_attention.report.side_by_side import DIFFERENCE_GAIN, LazyClip, side_by_side


def clip(frames=3, height=6, width=128, channels=3, seed=0):
    return 0.5 * torch.rand(frames, height, width, channels, generator=torch.Generator().manual_seed(seed))


def test_the_node_gives_the_psnr_of_the_clip_and_its_worst_frame_and_previews_that_frame(
    comfyui, tmp_path, monkeypatch
):
    import folder_paths
    from PIL import Image

    from winnow_attention.nodes import WinnowCompare

    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path))
    reference = clip(frames=4)
    result = reference.clone()
    result[2] += 0.1
    output = WinnowCompare.execute(reference, result)
    images, text = output.result

    assert text.startswith("Closeness: Close.")
    assert "26.0 dB for the clip, and 20.0 dB for its worst frame, 3 of 4" in text
    left, middle, right = (images[:, -6:, start : start + 128] for start in (0, 130, 260))
    assert torch.equal(left, reference) and torch.equal(middle, result)
    assert right.mean((1, 2, 3)).tolist() == pytest.approx([0, 0, DIFFERENCE_GAIN * 0.1, 0])
    with Image.open(*tmp_path.glob("*.png")) as preview:
        assert preview.getpixel((300, preview.height - 1))[0] == pytest.approx(255 * DIFFERENCE_GAIN * 0.1, abs=1)


@pytest.mark.parametrize(
    ("offset", "words"),
    [(0, "Identical"), (0.009, "Nearly identical"), (0.02, "Very close"), (0.1, "Visibly different")],
)
def test_the_words_follow_the_psnr(offset, words):
    assert Comparison.of(clip(), clip() + offset).answer.headline == words


def test_a_psnr_that_is_shown_as_a_threshold_gets_that_thresholds_words():
    for grade in GRADES[:-1]:
        answer = Comparison(grade.min_psnr - 0.04, 0, 0, 1, 0).answer
        assert answer.headline == grade.words and f"PSNR {grade.min_psnr:.1f} dB" in answer.text


def test_a_broken_frame_is_named_and_not_scored():
    result = clip()
    result[1, 0, 0, 0] = math.nan
    assert "Frame 2 has pixels that are not numbers" in Comparison.of(clip(), result).answer.text
    assert side_by_side(clip(), result).isfinite().all()


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (clip(width=64), "size: reference is 128x6, and result is 64x6"),
        (clip(frames=1), "length: reference has 3 frames, and result has 1"),
        (clip(frames=0), "result holds no frames"),
    ],
)
def test_clips_of_different_sizes_or_lengths_are_refused_with_both(result, said):
    with pytest.raises(ValueError, match=said):
        Comparison.of(clip(), result)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 9), st.integers(8, 301), st.sampled_from([1, 3, 4]))
def test_any_clip_gives_rgb_frames_that_a_video_encoder_takes(frames, height, width, channels):
    reference, result = clip(frames, height, width, channels), 3 * clip(frames, height, width, seed=1).half()
    images = side_by_side(reference, result)
    assert (len(images), images.shape[1] % 2, images.shape[2] % 2, images.shape[3]) == (frames, 0, 0, 3)
    assert images.min() >= 0 and images.max() <= 1
    assert Comparison.of(reference, result).psnr == Comparison.of(result, reference).psnr


def test_the_node_allocates_no_more_for_a_long_clip_until_its_images_are_used(comfyui, tmp_path, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    from winnow_attention.nodes import WinnowCompare

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            self.size = max(self.size, out.untyped_storage().nbytes() if isinstance(out, torch.Tensor) else 0)
            return out

    def largest(frames, use):
        reference, result = (clip(1, seed=seed).expand(frames, -1, -1, -1) for seed in (0, 1))
        with Largest() as seen:
            use(WinnowCompare.execute(reference, result)[0])
        return seen.size

    def weigh(images):  # as ComfyUI's cache does
        return images.device.type, images.numel() * images.element_size(), images.untyped_storage(), len(images)

    monkeypatch.setattr("folder_paths.temp_directory", str(tmp_path))
    assert largest(100, weigh) == largest(2, weigh) < largest(100, torch.sum) / 50


@pytest.mark.parametrize(
    "use",
    [
        lambda images: images[1:],
        lambda images: torch.stack(list(images)),
        lambda images: torch.cat([images, images]),
        lambda images: torch.add(torch.ones(1), other=images),
        lambda images: 255 * images.cpu(),
        lambda images: images.to("cpu").movedim(-1, 1),
        lambda images: torch.from_numpy(numpy.asarray(images)),
        lambda images: torch.from_numpy(images.numpy()),
        lambda images: images.clamp_(max=0.2).data,
        copy.deepcopy,
        lambda images: pickle.loads(pickle.dumps(images)),
    ],
)
def test_whatever_uses_the_images_gets_an_ordinary_tensor_of_every_frame(use):
    with torch.inference_mode():
        found, due = (use(make(clip(), clip(seed=1))) for make in (LazyClip.of, side_by_side))
    assert type(found) is torch.Tensor and torch.equal(found, due)
