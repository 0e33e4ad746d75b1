from mev_wan.data.subtitles import timed_text, webvtt
from mev_wan.timeline import Event


def test_a_caption_stays_text_in_its_cue():
    events = [Event("<b>R&D</b>\n\n00:01.000 --> 00:02.000", 0, 1.2346), Event("brief", 3661.5, 3661.5001)]
    assert webvtt(events).split("\n\n")[1:] == [
        "1\n00:00:00.000 --> 00:00:01.235\n&lt;b&gt;R&amp;D&lt;/b&gt; 00:01.000 --&gt; 00:02.000",
        "2\n01:01:01.500 --> 01:01:01.501\nbrief\n",
    ]


def test_a_sample_too_long_for_its_length_field_is_cut_between_characters():
    ((start, end, sample),) = timed_text([Event("é" * 40_000, 1, 2)])
    assert (start, end, sample[:2], sample[2:].decode()) == (1000, 2000, b"\xff\xfe", "é" * 32_767)
