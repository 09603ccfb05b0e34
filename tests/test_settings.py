import re
from pathlib import Path
from unittest import mock

import pytest

from acccheck import settings
from acccheck.base.errors import SettingError
from acccheck.base.skips import Reason
from acccheck.settings import Fallback, Globs, Settings, unknown_variables
from acccheck.tolerance import Tolerances

REFERENCE = (Path(__file__).parent.parent / "docs" / "reference.md").read_text()


def read(**environment):
    return Settings.from_environment(environment)


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        *((text, "check") for text in ("1", "true", " ON ", "Yes", '"1"', "'1'\r")),
        *((text, "off") for text in ("", " ", "0", "False", "off", "NO")),
        (" Dump", "dump"),
    ],
)
def test_the_switch(text, mode):
    assert read(ACCCHECK=text).mode == mode


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("ON_FAIL", " Raise ", "raise"),
        ("DIR", " My Folder ", Path("My Folder")),
        ("DIR", "", Path("acccheck_debug")),
        ("STAGES", "off", False),
        ("BUDGET", " 2 %", 0.02),
        ("BUDGET", "0.5", 0.5),
        ("RANKS", "0, 4-6", {0, 4, 5, 6}),
        ("MAX_DISK", "1.5 GiB", 3 * 2**29),
        ("MAX_MEMORY", "500mb", 500 * 2**20),
        ("MAX_MEMORY", "8Gi", 8 * 2**30),
        ("MAX_MEMORY", "1,5 GB", 3 * 2**29),
        ("MAX_MEMORY", "8e9", 8 * 10**9),
        ("MAX_MEMORY", "auto", None),
        ("MAX_DISK", "0", 0),
        ("MAX_DISK", "10B", 10),
        ("MAX_DISK", '""', 4 * 2**30),
        ("ON_FAIL", "\u201cexit\u201d", "exit"),
        ("DIR", '"it\'s mine"', Path("it's mine")),
        ("DIR", "~/out", Path.home() / "out"),
        ("DIR", "$HOME/out", Path.home() / "out"),
        ("BUDGET", "2,5%", 0.025),
        ("BUDGET", "0,025", 0.025),
        ("BUDGET", "off", None),
        ("RANKS", "0 1", {0, 1}),
        ("RANKS", "[1, 2; 4 - 5,]", {1, 2, 4, 5}),
        ("RANKS", "All", None),
        ("KERNELS", "*a* *b* ! *c*", Globs(("*a*", "*b*"), ("*c*",))),
        ("KERNELS", "'*a*','*b*'", Globs(("*a*", "*b*"))),
        ("KERNELS", "all", Globs()),
        ("KERNELS", "all,!*c*", Globs(("*",), ("*c*",))),
        ("FALLBACK", "None", Fallback()),
        ("FALLBACK", "0", Fallback()),
        ("FALLBACK", "all", Fallback(Globs(("*",)))),
        ("TOLERANCE", "automatic", None),
        ("TOLERANCE", "'rtol=1e-3 atol = 1e-5'", Tolerances.parse("rtol=1e-3,atol=1e-5")),
    ],
)
def test_values(name, text, value):
    assert getattr(read(ACCCHECK="1", **{f"ACCCHECK_{name}": text}), name.lower()) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ACCCHECK", "maybe"),
        ("ACCCHECK_ON_FAIL", "abort"),
        ("ACCCHECK_TOLERANCE", "rtol=-1"),
        ("ACCCHECK_TOLERANCE", "loose"),
        ("ACCCHECK_KERNELS", "a,!"),
        ("ACCCHECK_BUDGET", "2"),
        ("ACCCHECK_BUDGET", "nan%"),
        ("ACCCHECK_LOG", "loud"),
        ("ACCCHECK_RANKS", "3-1"),
        ("ACCCHECK_RANKS", "0-99999999999"),
        ("ACCCHECK_MAX_SNAPSHOTS", "-1"),
        ("ACCCHECK_MAX_DISK", "lots"),
        ("INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL", "1e-3"),
    ],
)
def test_a_wrong_value_names_its_variable_and_what_it_takes(name, text):
    with pytest.raises(SettingError, match=rf"^{name}='{re.escape(text)}' .*: it takes \w"):
        read(**{"ACCCHECK": "1", name: text})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("MAX_MEMORY", "8", "no unit: write 8GB"),
        ("MAX_DISK", "16000", "no unit"),
        ("MAX_DISK", "1,500MB", "decimals with a point"),
        ("MAX_DISK", "1 5GB", "a size"),
        ("MAX_SNAPSHOTS", "1 0", "a whole number"),
        ("FALLBACK", "1", "say which kernels"),
        ("TOLERANCE", "rtol=0,001", "0.5 for 0,5"),
        ("RANKS", ",", "ranks such as"),
    ],
)
def test_a_value_with_two_meanings_is_refused_with_the_cause(name, text, cause):
    with pytest.raises(SettingError, match=cause):
        read(ACCCHECK="1", **{f"ACCCHECK_{name}": text})


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((name, "ACCCHECK") for name in ("ACCHECK", "ACC_CHECK", "acccheck", "ACCCHEK")),
        ("ACCHECK_ON_FAIL", "ACCCHECK_ON_FAIL"),
        ("ACCCCHECK_DIR", "ACCCHECK_DIR"),
    ],
)
def test_a_misspelt_prefix_is_noticed(name, meant):
    others = (
        "CCACHE_DIR",
        "GCC_CHECK",
        "AUTO_CHECKPOINT",
        "ACCELERATE_USE_CPU",
        "_ACCCHECK_FAMILY",
    )
    (warning,) = unknown_variables(dict.fromkeys((name, *others), "1"))
    assert warning == f"{name} is not a setting and is ignored; did you mean {meant}?"


def test_with_checking_off_no_other_variable_matters():
    assert read(ACCCHECK_LOG="loud") == Settings()


def test_a_fallback_works_with_checking_off():
    chosen = read(ACCCHECK_FALLBACK="failed, *Relu*")
    assert (chosen.active, chosen.mode, chosen.fallback.failed) == (True, "off", True)
    assert chosen.fallback.names("triton_relu_0")
    assert not chosen.fallback.names("triton_add_0")


def test_globs_include_and_exclude():
    globs = Globs.parse("triton_*, !*softmax*")
    assert [globs.matches(name) for name in ("triton_add", "triton_softmax", "cpp_add")] == [
        True,
        False,
        False,
    ]
    assert Globs.parse("!cpp_*").matches("triton_add")


NPU = {
    "INDUCTOR_ASCEND_CHECK_ACCURACY": "1",
    "INDUCTOR_ASCEND_DUMP_FX_GRAPH": "1",
    "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL": "rtol=1e-3,atol=1e-4",
    "INDUCTOR_ASCEND_FX_GRAPH_CACHE": "npu",
}


def test_the_names_of_torch_npu_are_aliases():
    ours = read(ACCCHECK="1", ACCCHECK_TOLERANCE="rtol=1e-3,atol=1e-4", ACCCHECK_DIR="npu")
    assert read(**NPU) == ours
    assert read(**{**NPU, "INDUCTOR_ASCEND_CHECK_ACCURACY": "0"}).mode == "dump"
    assert read(**NPU, ACCCHECK="0").mode == "off"


def test_with_torch_npu_installed_its_names_are_its_own():
    with mock.patch("importlib.util.find_spec", return_value=object()):
        assert read(**NPU) == Settings()


def test_an_unknown_name_gets_a_suggestion():
    assert unknown_variables({"ACCCHECK_TOLERENCE": "1", "ACCCHECK_DIR": "x", "PATH": ""}) == [
        "ACCCHECK_TOLERENCE is not a setting and is ignored; did you mean ACCCHECK_TOLERANCE?"
    ]


def test_keywords_take_python_values():
    chosen = Settings().with_keywords(stages=False, kernels=["a*", "!ab"], tolerance={"rtol": 0.1})
    assert chosen.stages is False
    assert Settings().with_keywords(max_disk=3000).max_disk == 3000
    assert chosen.kernels == Globs(("a*",), ("ab",))
    assert chosen.tolerance == read(ACCCHECK="1", ACCCHECK_TOLERANCE="rtol=0.1").tolerance
    with pytest.raises(SettingError, match="did you mean on_fail"):
        Settings().with_keywords(onfail="raise")


def test_the_reference_page_lists_every_setting_and_skip_reason():
    variables = [f"`{settings._variable(field)}`" for field in settings._VARIABLES]
    texts = [*variables, *(f"`{name}`" for name in settings._NPU_ALIASES)]
    texts += [f"| {reason.value} |" for reason in Reason]
    assert [text for text in texts if text not in REFERENCE] == []
