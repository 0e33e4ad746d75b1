from dataclasses import replace

import av
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mev_wan import Event, InputError, MEVWanPipeline, Timeline, generate
from mev_wan.data import read_video, write_video
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.models.folder import ModelFolder
from mev_wan.models.given import Given
from mev_wan.models.pieces import Kept, plan_pieces
from mev_wan.models.request import plan_request
from mev_wan.models.sampling import Sampling

SIZE = Sampling(height=16, width=16, num_frames=49)
TIMELINE = Timeline("a", [Event("b", 0, 1), Event("c", 1, 2), Event("d", 2, 49 / 16)])


def clip(count):
    return np.zeros((count, 16, 16, 3), np.uint8) + (np.arange(count) % 200).astype(np.uint8)[:, None, None, None]


def plan(timeline=TIMELINE, **asked):
    model = replace(ModelFolder.find("nano").info, adapter=find_adapter("nano")[1])
    return plan_request(model, [timeline], {"height": 16, "width": 16, **asked})


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(2, 70), st.integers(5, 21), st.booleans(), st.data())
def test_pieces_make_what_is_asked_and_the_rest_is_copied(latents, trained, split, data):
    total = 4 * latents + 1
    first = data.draw(st.integers(0, total - 1))
    stop = data.draw(st.none() | st.integers(first + 1, total))
    assume(stop or first)
    pictures = data.draw(st.sets(st.integers(1, total - 1), max_size=4))
    source = Given(video=clip(first)) if stop is None else Given(video=clip(total), redo=(first / 16, stop / 16))
    kept = source.kept_frames(None, SIZE.replace(num_frames=total), 4)
    pieces = plan_pieces(kept, total, 4, trained, split, pictures)
    assert first - 3 <= pieces[0].new.start <= first and (stop or total) <= pieces[-1].new.stop <= (stop or total) + 3
    every = [frame for part in (*(range(*run[:2]) for run in kept), *(piece.new for piece in pieces)) for frame in part]
    assert sorted(every) == list(range(total))
    for new, excerpt in pieces:
        assert (
            new and len(excerpt) % 4 == 1 and 0 <= excerpt.start <= new.start and new.stop <= excerpt.stop <= total + 3
        )
        assert new.start == 0 or (new.start - excerpt.start) % 4 == 1  # the context is entire latent frames
        assert len(excerpt) <= (4 * trained - 3 if split else len(new) + 4 * trained + 3)
    assert pieces[-1].new.stop == total or pieces[-1].excerpt.stop > pieces[-1].new.stop  # it leads into the rest


def test_a_long_video_goes_on_from_13_frames_and_leaves_time_to_reach_a_keyframe():
    assert [tuple(piece.excerpt)[::48] for piece in plan_pieces([], 121, 4, 13, True)] == [(0, 48), (36, 84), (72, 120)]
    assert 50 - plan_pieces([], 121, 4, 13, True, [50])[0].new.stop >= 16


def test_redo_counts_events_as_they_are_listed_and_takes_several():
    backwards = Timeline("a", TIMELINE.events[::-1])
    assert [piece.new for piece in plan(backwards, video=clip(49), redo=1).pieces] == [range(29, 49)]
    assert [piece.new for piece in plan(video=clip(49), redo="1, 3").pieces] == [range(17), range(29, 49)]


@pytest.mark.parametrize(
    ("frames", "redo", "message"),
    [
        (60, None, "longer than the timeline's 3.06 s"),
        (49, None, "as long as .* which span to `redo`"),
        (0, None, "no frames"),
        (49, (2, 5), "not a span inside the video"),
        (49, (2, 1), "not a span inside the video"),
        (49, "2,4", "no event 4"),
    ],
)
def test_what_does_not_fit_the_timeline_is_refused(frames, redo, message):
    with pytest.raises(InputError, match=message):
        plan(video=clip(frames), redo=redo)


def test_a_file_is_read_at_the_models_rate(tmp_path):
    write_video(tmp_path / "a.mp4", clip(64) * 3, 32)
    request = plan(video=tmp_path / "a.mp4")
    assert (request.kept, request.pieces) == ([Kept(0, 32)], [(range(32, 49), range(3, 52))])
    frames = np.stack(list(request.given.frames(range(3, 32), SIZE)))
    assert frames[:, 8, 8, 0] == pytest.approx(3 * np.arange(7, 64, 2), abs=2)


def test_ten_retakes_cost_kept_frames_no_more_than_ten_encodings(tmp_path):
    pipe, timeline = MEVWanPipeline.from_pretrained("nano"), Timeline("", [Event("the red ball moves left", 0, 3)])
    pipe.load_event_adapter("nano")
    y, x = np.indices((32, 32))
    ball = np.stack([np.hypot(x - 6 - 0.4 * index, y - 16) < 6 for index in range(49)])
    frames = np.where(ball[..., None], np.uint8([240, 30, 30]), np.uint8(15))
    for name in ("retake", "plain"):
        write_video(tmp_path / f"{name}0.mp4", frames, 16)
    for number in range(10):
        source, target = (tmp_path / f"retake{n}.mp4" for n in (number, number + 1))
        generate(timeline, target, model=pipe, steps=1, video=source, redo=(1.1, 2))
        with av.open(tmp_path / f"plain{number}.mp4") as old, av.open(tmp_path / f"plain{number + 1}.mp4", "w") as new:
            stream = new.add_stream("libx264", 16, options={"crf": "18", "chroma_sample_location": "center"})
            stream.codec_context.width, stream.codec_context.height, stream.codec_context.colorspace = 32, 32, 1
            for frame in old.decode(video=0):
                new.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(), "yuv420p")))
            new.mux(stream.encode(None))

    def psnr(name):
        change = read_video(tmp_path / f"{name}10.mp4").astype(float) - read_video(tmp_path / f"{name}0.mp4")
        return 10 * np.log10(255**2 / np.mean(np.delete(change, range(17, 33), 0) ** 2))

    assert psnr("retake") > psnr("plain") - 2
