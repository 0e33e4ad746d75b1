import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from mev_wan import Event, InputError, Timeline
from mev_wan.data import write_video
from mev_wan.models.given import Given, Splice, read_picture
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


def test_a_picture_is_upright_cropped_and_opaque(tmp_path):
    pixels = np.zeros((64, 16, 3), np.uint8)
    pixels[16:48, :8] = 255  # on its side: upright, the top half of the middle is white
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "phone.png", exif=exif)
    fitted = read_picture(tmp_path / "phone.png", SIZE)
    assert (fitted[:8].min(), fitted[8:].max()) == (255, 0)
    assert read_picture(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), SIZE).min() == 255
    assert read_picture(Image.new("I;16", (4, 4), 128 << 8), SIZE).max() == 128
    assert read_picture(np.full((4, 4, 3), 0.2), SIZE).max() == 51
    (tmp_path / "notes.png").write_text("a ball")
    for bad in (tmp_path / "notes.png", tmp_path / "missing.png", np.zeros((3, 16, 16), np.uint8), {}):
        with pytest.raises(InputError, match="picture"):
            read_picture(bad, SIZE)
