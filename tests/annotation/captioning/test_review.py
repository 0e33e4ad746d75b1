import json

import pytest

from mev_wan.annotation.marks import cut_take
from mev_wan.data import write_annotations

CORRECTION = '=She says "olá"; then, leaves'


@pytest.fixture
def corrected(desk):
    """Five labels reviewed, three of them corrected."""
    desk.caption()
    desk.edit("1.0", "camera_motion_label", value="Pan Right")
    desk.edit("0.0", "camera_motion_label", reviewed="x")
    desk.edit("0.0", "caption", value=CORRECTION, reviewed="yes")
    desk.edit("0.0", "has_animal", value="FALSE")
    desk.edit("", "theme", reviewed="X")
    return desk


def labels(desk):
    first, second = desk.entry()["events"]
    return first["caption"], first["has_animal"], second["camera_motion_label"]


def test_the_report_counts_only_reviewed_rows(corrected):
    status, printed = corrected.review("--json")
    report = json.loads(printed.out)
    assert (status, report["reviewed"], report["correction_rate"], report["unreviewed"]) == (0, 5, 0.6, 34)
    accuracies = {field: counts["accuracy"] for field, counts in report["fields"].items()}
    assert accuracies == {"camera_motion_label": 0.5, "caption": 0, "has_animal": 0, "theme": 1}
    assert labels(corrected) == (CORRECTION, False, "pan-right")
    marks = corrected.entry()["events"][0]["labelled_by"]
    makers = [marks[field] for field in ("caption", "camera_motion_label", "focus_object")]
    assert makers == ["person", "confirmed by a person", "model-labelled: parrot"]
    saved = corrected.out.read_text()
    assert "60.0% (3 of 5)" in corrected.review()[1].out and corrected.out.read_text() == saved


def test_an_untouched_sheet_changes_nothing_and_has_no_rate(desk):
    desk.model.name = "=1+1\n "
    desk.caption()
    before = desk.entry()
    assert desk.rows()[-1]["field"] and "'=1+1 theme 0" in [row["value"] for row in desk.rows()]
    assert json.loads(desk.review("--json")[1].out)["correction_rate"] is None
    assert desk.entry() == before


def test_a_spreadsheets_own_changes_are_not_corrections(corrected):
    expected = corrected.review("--json", "--dry-run")[1].out
    spelling = {"yes": "TRUE", "no": "FALSCH", "static": " Static "}
    rows = [row | {"video": "7", "start": row["start"].replace(".", ","), "mine": "note"} for row in corrected.rows()]
    rows = [row | {"value": spelling.get(row["value"], row["value"])} for row in rows]
    corrected.save([{name.upper(): row[name] for name in sorted(row)} for row in rows[::-1]], delimiter=";")
    corrected.sheet.write_text("\ufeffMy review;;\n\n" + corrected.sheet.read_text() + ";;;\n")
    assert corrected.review("--json")[1].out == expected


@pytest.mark.parametrize("review_first", [True, False])
def test_corrections_win_over_a_rerun_with_another_model(corrected, review_first):
    sheet = corrected.sheet.read_text()
    if review_first:
        corrected.review()
    corrected.model.name = "crow"
    assert "left as it is" in corrected.caption()[1].out and corrected.sheet.read_text() == sheet
    if not review_first:
        assert json.loads(corrected.review("--json")[1].out)["correction_rate"] == 0.6
    assert labels(corrected) == (CORRECTION, False, "pan-right")
    assert [corrected.entry()["global_prompt"][field] for field in ("theme", "style")] == [
        "parrot theme 0",
        "crow style 0",
    ]
    corrected.sheet.unlink()
    corrected.caption()
    assert len(corrected.rows()) == 34


def test_new_boundaries_do_not_cost_the_corrections(corrected):
    corrected.review()
    write_annotations(corrected.source, [cut_take("007", [0, 1.5, 2], "test", {})])
    status, printed = corrected.caption()
    assert status == 1 and "has reviewed labels for 007" in printed.err and labels(corrected)[0] == CORRECTION
    corrected.out = corrected.out.with_name("other.json")
    corrected.caption()
    status, printed = corrected.review()
    assert status == 1 and "line 2: the annotations have no such video or event" in printed.err


def test_a_missing_label_can_be_filled_in_and_is_not_held_against_the_model(desk):
    desk.model.blocked = {(1, 2)}
    desk.caption()
    desk.edit("1.0", "caption", value="It pans.")
    report = json.loads(desk.review("--json")[1].out)
    assert (report["added"], report["reviewed"], desk.entry()["events"][1]["caption"]) == (1, 0, "It pans.")


@pytest.mark.parametrize(
    ("field", "cells", "cause"),
    [
        ("has_animal", {"value": "perhaps"}, "value is 'perhaps'"),
        ("caption", {"value": " "}, "the value is empty"),
        ("caption", {"reviewed": "wrong"}, "reviewed is 'wrong'"),
        ("caption", {"key": ""}, "the key is ''"),
    ],
)
def test_a_slip_is_named_and_nothing_is_written(corrected, field, cells, cause):
    before = corrected.entry()
    corrected.edit("1.0", field, **cells)
    status, printed = corrected.review()
    assert status == 1 and cause in printed.err and "out.review.csv: line " in printed.err
    assert corrected.entry() == before


def test_rows_that_contradict_each_other_are_refused(corrected):
    rows = corrected.rows()
    corrected.save([*rows, rows[0]])
    assert json.loads(corrected.review("--json")[1].out)["reviewed"] == 5
    corrected.save([*rows, rows[0] | {"value": "zoom-in"}])
    assert "line 41: gives 'zoom-in', but" in corrected.review()[1].err
