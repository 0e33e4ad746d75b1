import re

import pytest

from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline, read_timeline
from mev_wan.timeline.subtitles import timed_text, webvtt

SRT = "1\n00:00:00,000 --> 00:00:01,500\n{\\an8}<i>a | b</i>\n& é\n\n2\n00:00:01,000 --> 01:00:03,000\n42\n"
VTT = """WEBVTT title
Kind: captions

STYLE
::cue { color: red }

late
00:01.000 --> 01:00:03.000 align:start
42

NOTE a remark

00:00.000 --> 00:01.500
<v Ann>a | b
<00:00.500>&amp; é</v>
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(("name", "text"), [("t.srt", SRT), ("t.VTT", VTT), ("t.txt", SRT)], ids=["srt", "vtt", "txt"])
def test_each_cue_is_an_event(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_timeline(tmp_path / name) == Timeline("", [Event("a | b & é", 0, 1.5), Event("42", 1, 3603)])


def test_our_own_subtitles_read_back(tmp_path):
    timeline = Timeline("", [Event("<b> --> &amp; #1", 0, 2), Event("NOTE 1", 0, 2), Event("WEBVTT", 3.125, 4)])
    (tmp_path / "t.vtt").write_text(webvtt(timeline.events))
    assert read_timeline(tmp_path / "t.vtt") == timeline


@pytest.mark.parametrize("header", ["", "WEBVTT\n\n"])
@pytest.mark.parametrize(
    "cue",
    [
        "00:00:01.000 -> 00:00:02.000\nb",
        "00:00:01 --> 00:00:02\nb",
        "00:00:02.000 --> 00:00:01.000\nb",
        "00:00:01.000 --> 00:00:02.5\nb",
        "00:00:01.000 --> 00:00:02.000\n",
    ],
)
def test_a_broken_cue_is_named(tmp_path, header, cue):
    text = f"{header}00:00:00.000 --> 00:00:01.000\na\n\n{cue}\n\n00:00:03.000 --> 00:00:04.000\nc\n"
    (tmp_path / "t.srt").write_text(text)
    with pytest.raises(InputError, match=f"t.srt: line {6 if header else 4}: "):
        read_timeline(tmp_path / "t.srt")


def test_a_caption_stays_text_in_its_cue():
    events = [Event("<b>R&D</b>\n\n00:01.000 --> 00:02.000", 0, 1.2346), Event("brief", 3661.5, 3661.5001)]
    assert webvtt(events).split("\n\n")[1:] == [
        "1\n00:00:00.000 --> 00:00:01.235\n&lt;b&gt;R&amp;D&lt;/b&gt; 00:01.000 --&gt; 00:02.000",
        "2\n01:01:01.500 --> 01:01:01.501\nbrief\n",
    ]


def test_a_sample_too_long_for_its_length_field_is_cut_between_characters():
    ((start, end, sample),) = timed_text([Event("é" * 40_000, 1, 2)])
    assert (start, end, sample[:2], sample[2:].decode()) == (1000, 2000, b"\xff\xfe", "é" * 32_767)


ROLLING = [  # as YouTube writes automatic captions, with a pause before the last line
    ("00.160", "02.310", " \nthe<00:00:00.480><c> dog</c><00:00:00.800><c> sits</c>"),
    ("02.310", "02.320", "the dog sits\n "),
    ("02.320", "04.950", "the dog sits\ngo<00:00:02.640><c> on</c>"),
    ("04.950", "04.960", "go on\n "),
    ("04.960", "06.000", "go on\ngo<00:00:05.100><c> on</c>"),
    ("06.000", "06.010", " \n "),
    ("08.000", "09.000", " \n42"),
]


@pytest.mark.parametrize("space", [" ", ""])
@pytest.mark.parametrize("suffix", ["vtt", "srt"])
def test_rolling_captions_give_each_line_once(tmp_path, suffix, space):
    if suffix == "vtt":
        cues = [f"00:00:{start} --> 00:00:{end} align:start position:0%\n{text}" for start, end, text in ROLLING]
        cues.insert(0, "WEBVTT\nKind: captions\nLanguage: en")
    else:
        cues = [f"{n}\n00:00:{a} --> 00:00:{b}\n{text}".replace(".", ",") for n, (a, b, text) in enumerate(ROLLING, 1)]
        cues = [re.sub(r"<[^ >]*>", "", cue) for cue in cues]
    (tmp_path / f"t.{suffix}").write_text("\n\n".join(cues).replace("\n \n", f"\n{space}\n"))
    spans = [("the dog sits", 0.16, 2.32), ("go on", 2.32, 4.96), ("go on", 4.96, 6.01), ("42", 8, 9)]
    assert read_timeline(tmp_path / f"t.{suffix}").events == tuple(Event(*span) for span in spans)


def test_other_subtitles_may_repeat_a_line(tmp_path):
    (tmp_path / "t.srt").write_text("00:00:00,000 --> 00:00:01,000\na\n\n00:00:01,000 --> 00:00:02,000\na\nb")
    assert [event.caption for event in read_timeline(tmp_path / "t.srt").events] == ["a", "a b"]
