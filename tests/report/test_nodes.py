import math

from acccheck.report import store
from acccheck.report.records import NodeRecord
from acccheck.report.results import Report


def row(name, wide=None, **fields):
    return NodeRecord(name=name, **{"status": "PASS", "graph": "f", "wide_psnr_db": wide, **fields})


def test_users_text_stays_text():
    text = "<script>\n\x1b[2J"
    report = Report(nodes=[row(text, graph=text, source=text, reason=text, op=text)])
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    assert "\x1b" not in str(report) and len(report.table().splitlines()) == 5


def test_a_long_table_prints_its_failures_and_its_loss():
    nodes = [row(f"n{i}", 50 if i < 300 else 20) for i in range(500)] + [row("last", status="FAIL")]
    report = Report(nodes=nodes)
    assert len(str(report).splitlines()) < 60 and len(report.table().splitlines()) > 500
    assert " last " in str(report) and "before n300: from 50.0 to 20.0 dB" in str(report)


def test_infinite_figures_survive_the_file(tmp_path):
    report = Report(nodes=[row("a", -math.inf, psnr_db=math.inf, max_error=0.0), row("b")])
    store.save(report, tmp_path)
    assert store.load(tmp_path / "report.json").nodes == report.nodes
    assert "nodes" not in store.to_data(Report())
