import io
import logging

import pytest

from acccheck.base.log import logger, printable, rank


def test_a_record_is_one_prefixed_line_on_stderr(capsys, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    logger.warning("%s of %s", "100%", "it")
    assert capsys.readouterr() == ("", "[ACC-DEBUG] 100% of it\n")


def test_a_record_carries_the_rank(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "12")
    logger.warning("hello")
    assert capsys.readouterr().err == "[ACC-DEBUG] [rank 12] hello\n"


@pytest.mark.parametrize("text", ["", "first", "-1", "\u00b2"])
def test_another_programs_rank_variable_is_ignored(monkeypatch, text):
    monkeypatch.setenv("RANK", text)
    assert rank() is None


def test_control_characters_are_spelled_out():
    assert printable("a\n\x1b[2J\u2028\udcff \u00e9") == "a\\n\\x1b[2J\\u2028\\udcff \u00e9"


@pytest.fixture
def public(monkeypatch):
    """The logger that users see. What a test does to `logging` is undone."""
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(logging.getLogger("acccheck"), "disabled", False)
    monkeypatch.setattr(logging.getLogger("acccheck"), "handlers", [])
    yield logging.getLogger("acccheck")
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    "silence",
    [
        lambda public: setattr(public, "disabled", True),
        lambda public: logging.disable(logging.CRITICAL),
        lambda public: public.handlers.clear(),
    ],
    ids=["as dictConfig does", "disable", "no handlers"],
)
def test_no_logging_setup_hides_a_record_and_handlers_still_get_it(public, capsys, silence):
    silence(public)
    public.addHandler(logging.StreamHandler(heard := io.StringIO()))
    logger.error("wrong")
    logger.debug("a detail")
    assert capsys.readouterr().err == heard.getvalue() == "[ACC-DEBUG] wrong\n"
