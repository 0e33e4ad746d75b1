"""Editing a video by editing its timeline."""

import json
import shutil
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mev_wan import Event, InputError, Keyframe, MEVWanPipeline, Timeline, generate
from mev_wan.data import read_video
from mev_wan.generation.edits import Outline, kept_frames
from mev_wan.generation.record import read_record
from mev_wan.models.folder import NANO
from mev_wan.timeline import nearest_frame_count
from mev_wan.toy import world
from tests.fixtures import edit_json, write_nano_lora

RED, BLUE, GREEN, YELLOW = (f"the {colour} ball moves left" for colour in ("red", "blue", "green", "yellow"))


def outline(events, pictures=(), starts=None):
    edges = pairwise(accumulate((duration for _, duration in events), initial=0))
    spans = [(key, *span) for (key, _), span in zip(events, starts or edges, strict=True)]
    frames = nearest_frame_count(max(end for *_, end in spans), 16)
    return Outline(prompt="", look="", frames=frames, events=spans, pictures=pictures)


ABC = [("a", 2), ("b", 2), ("c", 2)]


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        (outline(ABC), [(0, 97, 0)]),
        (outline([("a", 2), ("x", 2), ("c", 2)]), [(0, 32, 0), (65, 97, 0)]),  # a caption
        (outline([("a", 3), ("b", 1), ("c", 2)]), [(0, 32, 0), (48, 97, 0)]),  # a boundary
        (outline([("a", 2), ("b", 3), ("c", 2)]), [(0, 65, 0), (81, 113, 16)]),  # lengthened
        (outline([("a", 2), ("x", 1), *ABC[1:]]), [(0, 32, 0), (48, 113, 16)]),  # added
        (outline([("a", 2), ("c", 2)]), [(0, 27, 0), (39, 65, -32)]),  # removed, with new frames over the cut
        (outline(ABC[1:]), [(0, 65, -32)]),
        (outline(ABC[:2]), [(0, 65, 0)]),
        (outline([*ABC, ("x", 1)]), [(0, 97, 0)]),
        (outline(ABC, [("picture", 3)]), [(0, 36, 0), (61, 97, 0)]),
        (outline([*ABC[:2], ("x", 1), ABC[2]], starts=[(0, 2), (2, 4), (3, 4), (4, 6)]), [(0, 48, 0), (65, 97, 0)]),
    ],
)
def test_what_each_edit_keeps(new, kept):
    assert kept_frames(outline(ABC), new) == kept


def test_a_keyframe_that_moves_with_its_event_is_no_change_and_one_that_is_gone_is():
    old = outline(ABC, [("picture", 5)])
    assert kept_frames(old, outline([("a", 3), *ABC[1:]], [("picture", 6)])) == [(0, 32, 0), (48, 113, 16)]
    assert kept_frames(old, outline(ABC)) == [(0, 69, 0), (94, 97, 0)]


EVENTS = st.lists(
    st.tuples(st.sampled_from("abcdef"), st.sampled_from([0.3, 0.7, 1, 1.1, 2.45])), min_size=1, max_size=6
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(EVENTS, EVENTS)
def test_a_kept_frame_shows_the_event_that_is_due_within_rounding(before, after):
    old, new = outline(before), outline(after)

    def near(video, frame):
        times = (frame + 0.5 + np.arange(-3, 4)) * video.duration / video.frames
        return {key for key, start, end in video.events if ((start <= times) & (times < end)).any()}

    kept = kept_frames(old, new)
    assert all(first.stop < second.start for first, second in pairwise(kept))  # new frames bridge every cut
    for start, stop, shift in kept:
        assert 0 <= start < stop <= new.frames and shift <= start and stop - shift <= old.frames
        assert all(near(old, frame - shift) & near(new, frame) for frame in range(start, stop))


def story(*events, **more):
    edges = pairwise(accumulate((duration for _, duration in events), initial=0))
    return Timeline(
        world.PROMPT, [Event(caption, *span) for (caption, _), span in zip(events, edges, strict=True)], **more
    )


FIRST = story((RED, 1), (BLUE, 1), (GREEN, 1))


@pytest.fixture(scope="module")
def pipe():
    pipe = MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter("nano")
    return pipe


@pytest.fixture(scope="module")
def first_video(pipe, tmp_path_factory):
    return generate(FIRST, tmp_path_factory.mktemp("first") / "a.mp4", model=pipe, steps=2, seed=5, height=48)


@pytest.fixture(autouse=True)
def _beside_the_first_video(first_video, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(first_video.parent, tmp_path, dirs_exist_ok=True))


def copied(new, old="a.mp4", shift=0):
    """The frames of `new` that are those of `old`, but for the encoding."""
    ours, theirs = (read_video(name).astype(int) for name in (new, old))
    pairs = ((n, theirs[n - shift]) for n in range(max(0, shift), min(len(ours), len(theirs) + shift)))
    return {n for n, frame in pairs if abs(ours[n] - frame).mean() < 3}


def test_only_what_differs_is_made_again_with_the_records_settings(cli):
    Path("b.yaml").write_text(json.dumps(story((RED, 1), (YELLOW, 2), (GREEN, 1)).to_dict()))
    status, printed = cli("generate", "b.yaml", "--from", "a.mp4", "--out", "b.mp4", "--device", "cpu")
    assert (status, printed.err.splitlines()[0]) == (
        0,
        f"b.mp4: making 0.81–3.06 s ({YELLOW}) anew, and copying the rest from a.mp4",
    )
    record = read_record(Path("b.json"))
    assert (record.settings.size, record.settings.num_inference_steps, record.seed) == ((48, 32), 2, 5)
    assert copied("b.mp4") >= {*range(13)} and copied("b.mp4", shift=16) >= {*range(49, 65)}
    assert not copied("b.mp4") & {*range(20, 45)}
    Path("a.json").unlink()  # the new record holds all that it needs
    assert generate("b.json", "again.mp4", device="cpu").read_bytes() == Path("b.mp4").read_bytes()


def test_a_new_prompt_or_lora_makes_everything_again_and_no_change_nothing(pipe, caplog):
    generate(replace(FIRST, prompt="a ball"), "b.mp4", from_video="a.mp4", model=pipe)
    generate(FIRST, "c.mp4", from_video="a.json", lora=write_nano_lora("s.safetensors"))
    generate(FIRST, "d.mp4", from_video="a.mp4", model=pipe)
    assert [read_record(Path(f"{name}.json")).given["kept"] for name in "bcd"] == [(), (), ((0, 49, 0),)]
    assert caplog.text.count("making all of it anew") == 2 and len(copied("d.mp4")) == 49


def test_other_settings_alone_make_everything_again(pipe):
    for name, options in {"b": {"steps": 1}, "c": {"preset": "fast"}, "d": {"steps": 2, "preset": "exact"}}.items():
        generate(FIRST, f"{name}.mp4", from_video="a.mp4", model=pipe, **options)
    assert [read_record(Path(f"{name}.json")).given["kept"] for name in "bcd"] == [(), (), ((0, 49, 0),)]


def test_a_try_never_replaces_the_video_that_it_is_made_from(pipe):
    before = Path("a.mp4").rename("a-seed2.mp4").read_bytes()
    shutil.copy("a.json", "a-seed2.json")
    with pytest.raises(InputError, match=r"a-seed2\.mp4: the new video is made from it"):
        generate("a-seed2.json", "a.mp4", model=pipe, redo=2, seeds="1-2", overwrite=True)
    assert Path("a-seed2.mp4").read_bytes() == before


def test_an_edited_records_references_count_as_an_edit():
    record = read_record(Path("a.json"))
    assert record.is_edited(replace(FIRST, references=["hero.png"])) and not record.is_edited(FIRST)


def test_going_on_from_a_video_inherits_its_size_and_its_lora():
    generate("a.json", "b.mp4", lora=write_nano_lora("s.safetensors"))
    generate(story((RED, 1), (BLUE, 1), (GREEN, 2)), "c.mp4", video="b.mp4")
    record = read_record(Path("c.json"))
    assert (read_video("c.mp4").shape, Path(record.loras[0].path).name) == ((65, 48, 32, 3), "s.safetensors")


def test_a_retake_of_the_first_event_keeps_the_picture(pipe):
    Image.fromarray(picture := world.render(FIRST, np.random.default_rng(0))[0]).save("first.png")
    generate(FIRST, "b.mp4", model=pipe, steps=2, image="first.png")
    for name in ("b.mp4", generate("b.json", "c.mp4", model=pipe, redo=1)):
        assert abs(read_video(name)[0].astype(int) - picture).mean() < 3


@pytest.mark.parametrize(("time", "is_copied"), [(0.5, True), (2.5, False)])
def test_a_retake_of_a_clip_says_when_a_picture_falls_on_a_copied_frame(pipe, caplog, time, is_copied):
    Image.fromarray(world.render(FIRST, np.random.default_rng(0))[0]).save("ball.png")
    Path("a.json").unlink()
    pictured = replace(FIRST, keyframes=[Keyframe(time, "ball.png")])
    generate(pictured, "b.mp4", model=pipe, steps=1, height=48, video="a.mp4", redo=3)
    assert (round(time * 16) in copied("b.mp4")) == is_copied
    assert ("is copied, so its picture does not change it" in caplog.text) == is_copied


def test_an_edit_may_drop_the_first_picture_or_list_it_as_a_keyframe(pipe):
    Image.fromarray(world.render(FIRST, np.random.default_rng(0))[0]).save("first.png")
    generate(FIRST, "b.mp4", model=pipe, steps=1, image="first.png")
    for name, keyframes, first_kept in (("c", [], 13), ("d", [Keyframe(0, "first.png")], 0)):
        generate(
            replace(FIRST, keyframes=keyframes), f"{name}.mp4", model=pipe, from_video="b.mp4", keep_pictures=False
        )
        assert read_record(Path(f"{name}.json")).given.keys() == {"video", "kept"}
        assert read_record(Path(f"{name}.json")).given["kept"] == ((first_kept, 49, 0),)


def test_a_loaded_pipeline_names_the_event_whose_word_it_does_not_know(pipe):
    with pytest.raises(InputError, match="event 2: this model does not know 'purple'"):
        generate(story((RED, 1), ("the purple ball", 1)), "b.mp4", model=pipe)


@pytest.mark.parametrize("name", ["a", "b"])
def test_times_that_are_changed_in_a_record_are_made_again(pipe, name):
    generate("a.json", "b.mp4", model=pipe, redo=1)
    edit_json(Path(f"{name}.json"), timeline=story((RED, 1), (BLUE, 0.25), (GREEN, 1.75)).to_dict())
    generate(f"{name}.json", "c.mp4", model=pipe, **{"from_video": "a.mp4"} if name == "a" else {})
    assert read_record(Path("c.json")).given == {
        "video": str(Path(f"{name}.mp4").absolute()),
        "kept": ((0, 20, 0), (33, 49, 0)),
    }


def test_a_sources_sound_moves_with_its_frames_and_a_loss_of_size_is_said(pipe, caplog):
    with av.open("a.mp4") as old, av.open("loud.mp4", "w") as new:
        video, sound = new.add_stream_from_template(old.streams.video[0]), new.add_stream("aac", 48_000, layout="mono")
        times = np.arange(3 * 48_000) / 48_000
        beep = av.AudioFrame.from_ndarray(
            np.float32([np.sin(3000 * times) * (abs(times - 2.5) < 0.1) / 2]), "fltp", "mono"
        )
        beep.sample_rate, beep.pts = 48_000, 0
        new.mux(sound.encode(beep) + sound.encode(None))
        for packet in (packet for packet in old.demux(video=0) if packet.size):
            packet.stream = video
            new.mux(packet)
    generate(FIRST, "small.mp4", model=pipe, steps=1, video="loud.mp4", redo=3)
    assert "loud.mp4 is 48×32 at 16 frames a second, and becomes 32×32 at 16" in caplog.text
    shutil.copy("a.json", "loud.json")
    generate(story((RED, 2), (BLUE, 1), (GREEN, 1)), "b.mp4", model=pipe, from_video="loud.mp4")
    for name, expected in (("small.mp4", 2.5), ("b.mp4", 3.5)):
        with av.open(name) as file:
            power = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]) ** 2
        assert np.average(np.arange(len(power)), weights=power) / 48_000 == pytest.approx(expected, abs=0.01)


def test_seeds_make_several_tries_and_a_contact_sheet(pipe, caplog):
    tries = generate("a.json", "try.mp4", model=pipe, redo=2, seeds="1-2,7")
    assert caplog.text.count("try-seed*.mp4: making") == 1
    assert tries == [Path(f"try-seed{seed}.mp4") for seed in (1, 2, 7)]
    assert all(copied(path) >= {*range(13)} for path in tries)
    assert len({read_video(path)[24].tobytes() for path in tries}) == 3
    assert len(copied(generate("try-seed7.json", "again.mp4", model=pipe), tries[2])) == 49
    with Image.open("try-seeds-1-7.png") as sheet:
        cell = np.asarray(sheet)[-268:-4, 96:272]
    assert abs(np.asarray(Image.fromarray(cell).resize((32, 48))).astype(int) - read_video(tries[2])[3]).mean() < 2

    for _ in range(2):  # other seeds between the same two get another sheet, and only one
        generate("a.json", "try.mp4", model=pipe, redo=2, seeds="1,7", resume=True)
    assert [Image.open(path).height for path in sorted(Path().glob("try-seeds-*"))] == [84 + 3 * 268, 84 + 2 * 268]


def test_another_model_brings_its_own_steps_only_if_it_is_distilled_differently():
    def steps(source, name, **options):
        settings = read_record(generate(source, f"{name}.mp4", **options).with_suffix(".json")).settings
        return settings.num_inference_steps, settings.guidance_scale

    renamed = shutil.copytree(NANO, "renamed", ignore=shutil.ignore_patterns("sampling.json", "adapter"))
    edit_json(Path(renamed, "model_index.json"), _class_name="WanDMDPipeline")
    small = {"height": 32, "width": 32, "num_frames": 5}
    assert steps(FIRST, "draft", model="nano-turbo", **small) == (4, 1)
    assert steps("draft.json", "final", model="nano") == (24, 4.5)
    assert steps("final.json", "fast", model=renamed, adapter="none") == (3, 1)
    assert steps("fast.json", "slow", model="nano") == (24, 4.5)
    assert steps("fast.json", "chosen", sampler="unipc", steps=2, guidance=3) == (2, 3)
    assert steps("chosen.json", "moved", model=Path(renamed).rename("moved")) == (2, 3)


def test_none_removes_a_records_lora_and_binding(cli):
    write_nano_lora(Path("style.safetensors"))
    generate(FIRST, "b.mp4", model="nano", steps=1, lora="style.safetensors", binding="prompt-relay")
    assert not cli("generate", "b.json", "--lora", "none", "--binding", "none", "--out", "c.mp4")[0]
    assert (record := read_record(Path("c.json"))).loras == () and record.binding is None
    assert "give its record" in cli("generate", "c.mp4", "--redo", 2, "--out", "d.mp4")[1].err


def test_a_picture_in_memory_is_saved_so_that_the_record_makes_its_video_again(pipe):
    timeline = replace(FIRST, keyframes=[Keyframe(1.5, world.render(FIRST, np.random.default_rng(0))[24])])
    with pytest.raises(InputError, match="it exists"):
        generate(timeline, "a.mp4", model=pipe)
    assert not list(Path().glob("*.png"))
    video = generate(timeline, "b.mp4", model=pipe, steps=2)
    assert generate("b.json", "c.mp4", model=pipe).read_bytes() == video.read_bytes()
    Image.new("RGB", (8, 8)).save(next(Path().glob("picture-*.png")))
    with pytest.raises(InputError, match=r"\.png has changed"):
        generate("b.json", "d.mp4", model=pipe)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"keyframes": [{"time": 1, "image": "a.json"}]}, {}, "a.json: not a readable picture"),
        ({"keyframes": [{"time": 1, "image": "text.png"}]}, {}, "text.png: not a readable picture"),
        ({"keyframes": [{"time": 4, "image": "p.png"}]}, {}, "outside the video"),
        ({"keyframes": [{"time": 1, "image": "p.png"}] * 2}, {}, "two keyframes are at 1 s"),
        ({"keyframes": [{"time": 0, "image": "p.png"}]}, {"image": "p.png"}, "two pictures fall on frame 0"),
        ({"keyframes": [{"time": 1, "image": "p.png"}]}, {"adapter": "none"}, "takes no keyframes"),
        ({"events": [{"caption": RED, "duration": 1, "lora": "a.json"}]}, {}, "must be a .safetensors file"),
        ({"events": [{"caption": RED, "duration": 1, "lora": "Wan21_CausVid_lora.safetensors"}]}, {}, "is distilled"),
        ({}, {"from_video": "p.png"}, "no record lies beside it"),
        ({}, {"from_video": "a.mp4", "adapter": "none", "redo": 1}, "takes no video"),
        ({}, {"seeds": "8-1"}, "must hold 1 to 256 seeds"),
        ({}, {"seeds": "1-2", "seed": 1}, "not both"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_weights_load(monkeypatch, changes, options, message):
    monkeypatch.setattr("mev_wan.generation.run.load_setup", None)
    Image.new("RGB", (8, 8)).save("p.png")
    Path("text.png").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    write_nano_lora("Wan21_CausVid_lora.safetensors")
    Path("b.json").write_text(json.dumps(FIRST.to_dict() | changes))
    with pytest.raises(InputError, match=message):
        generate("b.json", "c.mp4", model="nano", **options)
