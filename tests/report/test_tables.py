import math

from acccheck.report.records import NodeRecord
from acccheck.report.results import Report


def row(name, wide=None, **fields):
    return NodeRecord(name=name, **{"status": "PASS", "graph": "f", "wide_error": wide, **fields})


def test_users_text_stays_text():
    text = "<script>\n\x1b[2J"
    report = Report(nodes=[row(text, graph=text, source=text, reason=text, op=text)])
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    assert "\x1b" not in str(report) and len(report.table().splitlines()) == 6


def test_a_long_table_prints_its_failures_and_its_loss():
    nodes = [row(f"n{i}", 0.003 if i < 300 else 0.1) for i in range(500)] + [
        row("last", status="FAIL")
    ]
    report = Report(nodes=nodes)
    assert len(str(report).splitlines()) < 60 and len(report.table().splitlines()) > 500
    assert " last " in str(
        report
    ) and "before n300: the relative error rises from 3.0e-03 to 1.0e-01" in str(report)


def test_infinite_figures_survive_the_file(tmp_path):
    report = Report(nodes=[row("a", math.inf, psnr_db=math.inf, max_error=0.0), row("b")])
    report.save(tmp_path)
    assert Report.load(tmp_path / "report.json").nodes == report.nodes
    assert "nodes" not in Report().to_data()


def test_a_fall_in_psnr_alone_is_no_loss_of_accuracy():
    nodes = [row("x", 0.0028, wide_psnr_db=77.8), row("variance", 0.0025, wide_psnr_db=54.8)]
    assert "Most accuracy" not in str(Report(nodes=nodes))


def test_the_table_fits_the_terminal_and_names_modules(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    fields = {"op": "scaled_dot_product_attention", "psnr_db": 50.0, "max_error": 0.1}
    fields |= {"source": "modeling_llama.py:100", "module": "model.layers.11.self_attn"}
    nodes = [row("attn_output_22", 0.01, reason="because " * 20, status="FAIL", **fields)]
    table = str(Report(nodes=nodes)).partition("Summary")[0]
    assert max(map(len, table.splitlines())) <= 80
    assert "self_attn" in table and table.count("because") == 20
