import json

import pytest
import yaml

from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline, read_timeline

TIMELINE = Timeline("a café 🎬", [Event("no", 0, 1e-05), Event("null", 1, 3), Event("it's 1:30, go", 2, 2.5)])


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, name="t.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_timeline(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_file_form_reads_back(read, encoding, newline):
    as_yaml = yaml.safe_dump(TIMELINE.to_dict(), allow_unicode=True)
    as_json = json.dumps(TIMELINE.to_dict(), indent="\t")
    assert read(as_yaml.replace("\n", newline), "t.yml", encoding) == TIMELINE
    assert read(as_json.replace("\n", newline), "t.JSON", encoding) == TIMELINE


def test_a_duration_follows_the_event_above(read):
    timeline = read("""
        Prompt:
        EVENTS:
          - {caption: a, duration: 0.1}
          - {Caption: &twice b, duration: 0.2}
          - {caption: c, start: 5, duration: 1, end: null}
          - {caption: d, start: 1, end: 2, duration: 1}
          - {caption: *twice, duration: 2}
    """)
    spans = [("a", 0, 0.1), ("b", 0.1, 0.3), ("d", 1, 2), ("b", 2, 4), ("c", 5, 6)]
    assert timeline == Timeline("", [Event(*span) for span in spans])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1:30", 90), ("01:00:02.5", 3602.5), ("010", 10), ("1e3", 1000), ("'2.5'", 2.5), (".5", 0.5), ("2 s", 2)],
)
def test_times_mean_what_a_person_meant(read, text, seconds):
    assert read(f"events:\n- caption: a\n  start: 0\n  end: {text}").duration == seconds


@pytest.mark.parametrize("caption", ["no", "on", "010", "1.10", "2024-01-02"])
def test_captions_stay_as_typed(read, caption):
    assert read(f"events: [{{caption: {caption}, duration: 1}}]").events[0].caption == caption


def test_comments_stay_comments(read):
    text = "#top\nprompt: 'ball #1' #quoted\nevents: #all\n- caption: C# and D#  # a remark\n  duration: 2s #short"
    assert read(text) == Timeline("ball #1", [Event("C# and D#", 0, 2)])


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ("{caption: a, start: 2, end: 1}", "must come after"),
        ("{caption: a, start: 0, end: 1, duration: 2}", "disagrees"),
        ("{caption: a, start: 0, end: 1, duration: nan}", "disagrees"),
        ("{caption: a, start: 0}", "neither an end nor a duration"),
        ("{caption: a, end: 3}", "no start"),
        ("{caption: a, duration: -1}", "more than 0"),
        ("{caption: a, duration: .nan}", "must be seconds"),
        ("{caption: a, duration: '1,5'}", "must be seconds"),
        ("{caption: a, duration: '1:75'}", "must be seconds"),
        ("{caption: a, duration: 1,5}", "decimals with a point"),
        ("{caption: runs, jumps, duration: 1}", "unknown key 'jumps'.*quote"),
        ("{caption: a, strat: 1, duration: 1}", "unknown key 'strat'"),
        ("{caption: a, duration: 1, duration: 2}", "'duration' is given twice"),
        ("{caption: a, duration: 1, Duration: 2}", "'duration' is given twice"),
        ("{caption: ~, duration: 1}", "caption is empty"),
        ("{caption: [a], duration: 1}", "must be text"),
        ("just words", "expected a mapping"),
    ],
)
def test_a_bad_event_is_named(read, event, cause):
    with pytest.raises(InputError, match=rf"t\.yaml: event 2: .*{cause}"):
        read(f"events:\n- {{caption: ok, duration: 1}}\n- {event}")


BAD_FILES = [
    ("t.yaml", "", "is empty"),
    ("t.yaml", "prompt: a", "'events' is missing"),
    ("t.yaml", "events: []", "at least one event"),
    ("t.yaml", "promt: a", "unknown key 'promt'"),
    ("t.yaml", "prompt: a\nevents: b: c", "line 2, column 10"),
    ("t.yaml", "{[a]: b}", "key must be text"),
    ("t.yaml", 'prompt: "\\U99999999"', "not valid YAML"),
    ("t.yaml", "events: &a [*a]", "recursive"),
    ("t.yaml", "events:\n- caption: the red ball #1 moves left", "line 2: YAML drops the text from '#1' on"),
    ("t.yaml", "prompt: #1 fan\nevents: []", "drops the text"),
    ("t.yaml", "local_prompts:\n- a wall in #ff0000", "drops the text from '#ff0000'"),
    ("t.yaml", "prompt: !wow a ball", "drops '!wow'"),
    ("t.yaml", "prompt: a\x07", "control character"),
    ("t.xlsx", "PK\x03\x04", "is a workbook"),
    ("t.txt", "{\\rtf1 a | b}", "is rich text"),
    ("t.csv", "0,1,a | b", "is a table"),
    ("t.yaml", "[" * 50, "16 levels"),
    ("t.yaml", "- &a x\n" + "- *a\n" * 1001, "1,000 aliases"),
    ("t.yaml", "- x\n" * 20_001, "20,000 keys and values"),
    ("t.yaml", "#" * (2**20 + 1), "1 MiB"),
    ("t.json", '{"events": [}', "line 1, column 13"),
    ("t.json", '{"events": [], "events": []}', "given twice"),
    ("t.json", '{"events": [{"caption": "a", "duration": true}]}', "must be seconds"),
    ("t.json", "[" * 200_000, "nested too deeply"),
    ("t.json", "9" * 5000, "too many digits"),
]


@pytest.mark.parametrize(("name", "text", "cause"), BAD_FILES, ids=[cause for *_, cause in BAD_FILES])
def test_a_bad_file_gets_one_line(read, name, text, cause):
    with pytest.raises(InputError, match=rf"{name}: .*{cause}") as caught:
        read(text, name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["t.yaml", "t.json"])
def test_unreadable_files_are_named(read, tmp_path, name):
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        read_timeline(tmp_path / name)
    with pytest.raises(InputError, match="save the file as UTF-8"):
        read('{"prompt": "café"}', name, "cp1252")


def test_a_weight_is_kept_and_stored_only_where_it_is_not_one(read):
    timeline = read("events:\n- {caption: up, duration: 1, weight: 2.5}\n- {caption: down, duration: 1, weight: 1}")
    assert timeline.events == (Event("up", 0, 1, weight=2.5), Event("down", 1, 2))
    assert [event.weight for event in timeline.scaled_to(5).events] == [2.5, 1]
    assert timeline.to_dict()["events"][1] == {"caption": "down", "start": 1.0, "end": 2.0}
    assert read(json.dumps(timeline.to_dict()), "t.json") == timeline


@pytest.mark.parametrize("weight", ["0", "-1", "nan", "1e9", "strong", "true", "[2]", ""])
def test_a_weight_must_be_a_positive_number(read, weight):
    with pytest.raises(InputError, match="event 1: weight must be"):
        read(f"events:\n- caption: up\n  duration: 1\n  weight: {weight}")
