import json

import pytest

from mev_wan import Event, InputError, Keyframe, Timeline, read_timeline

SEGMENTS = [
    {"start": 96, "length": 48, "prompt": "it lands", "type": "image", "imageFile": "in/last.png", "isEndFrame": True},
    {"start": 24, "length": 24, "prompt": "it jumps", "type": "image", "imageFile": "in/first.png"},
    {"start": 60, "length": 12, "prompt": "", "type": "text"},
    {"start": 500, "length": 12, "prompt": "out of range", "type": "video"},
]


def write(folder, segments=SEGMENTS, **settings):
    settings = {"frame_rate": 24, "start_frame": 24, "duration_frames": 120} | settings
    document = {"version": 1, "settings": settings, "global_prompt": "a cat", "timeline": {"segments": segments}}
    (folder / "saved.json").write_text(json.dumps(document))
    return folder / "saved.json"


def test_gaps_extend_the_segment_before_and_pictures_become_keyframes(tmp_path):
    (tmp_path / "last.png").touch()
    events = [Event("it jumps", 0, 1.5), Event("a cat", 1.5, 3), Event("it lands", 3, 5)]
    keyframes = [Keyframe(0, tmp_path / "in/first.png"), Keyframe(119 / 24, tmp_path / "last.png")]
    assert read_timeline(write(tmp_path)) == Timeline("a cat", events, keyframes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"duration_frames": 600}, "segment 4: only text and image"),
        ({"frame_rate": 0}, "must be above 0"),
        ({"segments": [{"start": 24, "length": 9, "type": "image"}]}, "segment 1: it has no imageFile"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_timeline(write(tmp_path, **changes))


def test_our_own_files_name_pictures_and_loras_relative_to_themselves(tmp_path):
    text = "events:\n- {caption: b, duration: 2, lora: 'styles\\large.safetensors:0.8'}\n"
    text += "keyframes:\n- {time: 1s, image: p.png}"
    (tmp_path / "a.yaml").write_text(text)
    timeline = read_timeline(tmp_path / "a.yaml")
    assert timeline.events[0].lora == f"{tmp_path}/styles/large.safetensors:0.8"
    assert timeline.scaled_to(4).keyframes == (Keyframe(2, tmp_path / "p.png"),)
