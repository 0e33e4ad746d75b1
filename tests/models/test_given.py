import av
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mev_wan import Event, InputError, Timeline
from mev_wan.data import read_video, write_video
from mev_wan.models.given import Given, Splice
from mev_wan.models.sampling import Sampling

SIZE = Sampling(height=16, width=16, num_frames=49)
TIMELINE = Timeline("a", [Event("b", 0, 1), Event("c", 1, 2), Event("d", 2, 49 / 16)])


def clip(count):
    return np.zeros((count, 16, 16, 3), np.uint8) + (np.arange(count) % 200).astype(np.uint8)[:, None, None, None]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 30), st.integers(5, 21), st.data())
def test_a_splice_replaces_what_is_asked_and_copies_the_rest(latents, trained, data):
    total = 4 * latents + 1
    first = data.draw(st.integers(0, total - 1))
    stop = data.draw(st.none() | st.integers(first + 1, total))
    assume(stop or first)
    video, redo = (clip(first), None) if stop is None else (clip(total), (first / 16, stop / 16))
    splice = Splice.plan(Given(video=video, redo=redo), None, SIZE.replace(num_frames=total), 4, trained)
    new, excerpt = splice.new, splice.excerpt
    assert first - 3 <= new.start <= first and (stop or total) <= new.stop <= (stop or total) + 3
    assert len(excerpt) % 4 == 1 and excerpt.start <= new.start and new.stop <= excerpt.stop <= total + 3
    assert new.start == 0 or (new.start - excerpt.start) % 4 == 1  # the context is whole latent frames
    assert len(excerpt) <= max(4 * trained, len(new) + 4 * trained + 3)
    take = np.concatenate(list(splice.whole_take([np.full((len(excerpt), 16, 16, 3), 255, np.uint8)])))
    assert take[:, 0, 0, 0].tolist() == [255 if index in new else index % 200 for index in range(total)]


@pytest.mark.parametrize(
    ("frames", "redo", "message"),
    [
        (60, None, "longer than the timeline's 3.06 s"),
        (49, None, "as long as .* which span to redo"),
        (0, None, "no frames"),
        (49, (2, 5), "not a span inside the take"),
        (49, (2, 1), "not a span inside the take"),
        (49, 4, "no event 4"),
        (49, "all", "an event's number or"),
        (30, 1, "it ends at 1.88 s"),
    ],
)
def test_what_does_not_fit_the_timeline_is_refused(frames, redo, message):
    with pytest.raises(InputError, match=message):
        Splice.plan(Given(video=clip(frames), redo=redo), TIMELINE, SIZE, 4, 13)


def test_a_file_is_read_at_the_models_rate(tmp_path):
    write_video(tmp_path / "a.mp4", clip(64) * 3, 32)
    splice = Splice.plan(Given(video=tmp_path / "a.mp4"), TIMELINE, SIZE, 4, 13)
    assert (splice.length, splice.new, splice.excerpt) == (32, range(32, 49), range(3, 52))
    assert splice.context()[:, 8, 8, 0] == pytest.approx(3 * np.arange(7, 64, 2), abs=2)


def test_ten_retakes_cost_kept_frames_no_more_than_ten_encodings(tmp_path):
    size = SIZE.replace(height=32, width=32)
    y, x = np.indices((32, 32))
    ball = np.stack([np.hypot(x - 6 - 0.4 * index, y - 16) < 6 for index in range(49)])
    frames = np.where(ball[..., None], np.uint8([240, 30, 30]), np.uint8(15))
    for name in ("retake", "plain"):
        write_video(tmp_path / f"{name}0.mp4", frames, 16)
    for number in range(10):
        splice = Splice.plan(Given(video=tmp_path / f"retake{number}.mp4", redo=2), TIMELINE, size, 4, 13)
        write_video(tmp_path / f"retake{number + 1}.mp4", splice.whole_take([frames[splice.excerpt]]), 16)
        with av.open(tmp_path / f"plain{number}.mp4") as old, av.open(tmp_path / f"plain{number + 1}.mp4", "w") as new:
            stream = new.add_stream("libx264", 16, options={"crf": "18", "chroma_sample_location": "center"})
            stream.codec_context.width, stream.codec_context.height, stream.codec_context.colorspace = 32, 32, 1
            for frame in old.decode(video=0):
                new.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(), "yuv420p")))
            new.mux(stream.encode(None))

    def psnr(name):
        change = read_video(tmp_path / f"{name}10.mp4").astype(float) - read_video(tmp_path / f"{name}0.mp4")
        return 10 * np.log10(255**2 / np.mean(np.delete(change, splice.new, 0) ** 2))

    assert psnr("retake") > psnr("plain") - 2
