import csv

from mev_wan.data import read_annotations
from mev_wan.files.spreadsheet import write_table


def test_formulas_become_text_and_numbers_stay_numbers(tmp_path):
    write_table(tmp_path / "t.csv", ["=name"], [["=1+1", "+a", "-a", "@a", "\t=a", "a=b", -0.5, None, 'é,"\n']])
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=name"],
            ["'=1+1", "'+a", "'-a", "'@a", "'\t=a", "a=b", "-0.5", "", 'é,"\n'],
        ]


def test_our_own_reader_gets_the_text_back(tmp_path):
    captions = ["=SUM(A1)", "'=quoted", "- a dash"]
    rows = [("v", start, start + 1, caption) for start, caption in enumerate(captions)]
    write_table(tmp_path / "t.csv", ["uuid", "start_time", "end_time", "event_caption"], rows)
    assert [event.caption for event in read_annotations(tmp_path / "t.csv")[0].timeline.events] == captions
