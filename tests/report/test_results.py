import codecs
import json
import math
import os

import pytest

from acccheck.base.errors import InputError
from acccheck.report.records import GraphRecord
from acccheck.report.results import MAX_BYTES, Report, find_reports
from tests.report.reports import MINIMAL, failure, first_nan, kernel, output, saved


def load(tmp_path, content):
    path = tmp_path / "report.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return Report.load(path)


def test_a_report_comes_back_as_it_was_saved(tmp_path):
    report = Report(
        [kernel("k\u00e9\udcff", passed=2, outputs=[output()], first_nan=first_nan(5))],
        [GraphRecord(name="forward", skipped=1, skip_reasons={"why": 1}, notes=["note"])],
        [failure(details={"repeatable": True})],
        {"torch": "2.13"},
        rank=3,
        folder=tmp_path,
    )
    assert vars(Report.load(saved(report, tmp_path))) == vars(report)


def test_the_file_is_strict_json(tmp_path):
    report = Report(failures=[failure(mismatches=[{"samples": (math.nan, -math.inf, 1j)}])])
    data = json.loads(saved(report, tmp_path).read_text(), parse_constant=pytest.fail)
    assert data["failures"][0]["mismatches"] == [{"samples": ["nan", "-inf", "1j"]}]


def test_only_the_documented_fields_are_needed(tmp_path):
    report = load(tmp_path, MINIMAL)
    assert report.kernels[0].launches == 3
    assert report.failures[0].stable_id == "triton_poi_fused_relu_0"


def test_unknown_fields_are_ignored(tmp_path):
    kernels = [{**MINIMAL["kernels"][0], "colour": "red"}]
    assert load(tmp_path, {**MINIMAL, "kernels": kernels, "new": 1}).kernels[0].passed == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_passed_through_windows(tmp_path, encoding):
    content = json.dumps(MINIMAL, indent=1).replace("\n", "\r\n").encode(encoding)
    assert content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    assert load(tmp_path, content).failures[0].source == "model.py:41"


def with_kernel(**fields):
    return {**MINIMAL, "kernels": [{**MINIMAL["kernels"][0], **fields}]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (json.dumps(MINIMAL).encode()[:90], "not valid JSON"),
        (b"\x80\x02\xff", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        ([1], "not a report of acccheck"),
        ({"tests": []}, "not a report of acccheck"),
        ({"format": 2}, "has format 2; upgrade acccheck"),
        ({"format": 1}, "damaged.*kernels"),
        ({**MINIMAL, "rank": math.inf}, "damaged"),
        (with_kernel(passed="2"), "passed is a str"),
        (with_kernel(ops=[1]), "an item of ops is a int"),
        (with_kernel(skip_reasons={"why": None}), "an item of skip_reasons"),
        (with_kernel(outputs=[output(nan="many")]), "nan is a str"),
        (with_kernel(first_nan={"origin": "op"}), "damaged.*time_ns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(InputError, match=f"report.json.*{message}"):
        load(tmp_path, content)


def test_an_oversized_file_is_refused(tmp_path):
    path = saved(Report(), tmp_path)
    os.truncate(path, MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than a report may be"):
        Report.load(path)


def test_finding_reports(tmp_path):
    with pytest.raises(InputError, match="there is no report"):
        find_reports(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        find_reports(tmp_path / "gone")
    paths = [saved(Report(), tmp_path / name) for name in ("a/deep", "b")]
    assert find_reports(tmp_path) == paths
    assert find_reports(paths[1]) == paths[1:]
