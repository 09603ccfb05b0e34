"""The released names, which programs, scripts and stored files rely on.

The values are written out as they were released. Add to them, but never change one.
A signature lists its parameters in order, with `=` after those that have a default.
"""

import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import acccheck
from acccheck.base.parsing import interpreting
from acccheck.base.skips import Reason
from acccheck.cli import main
from acccheck.graph_check.failure import UNKNOWN_STAGE
from acccheck.graphs.stage import Stage
from acccheck.plan.code import namespace
from acccheck.settings import Settings, unknown_variables
from acccheck.workflows.check.outputs import TRACING
from tests.harness import python

EXPORTS = {
    "acccheck": """AccuracyError Failure Report SettingError assert_matches check checking
        register_reference""",
    "acccheck.verdict": "Judge Mismatch Sample Verdict draw psnr_db",
    "acccheck.runtime": "attach",
}
SIGNATURES = {
    "acccheck:AccuracyError": "failures",
    "acccheck:Failure": (
        "level name invocation message= id= graph= ops= source= culprit= snapshot= script= "
        "mismatches= details="
    ),
    "acccheck:Report": "kernels= graphs= failures= environment= rank= folder= nodes=",
    "acccheck:Report.distinct_failures": "",
    "acccheck:Report.first_nan": "",
    "acccheck:Report.raise_on_failure": "",
    "acccheck:Report.table": "",
    "acccheck:assert_matches": """fn reference args kwargs= * vary= overwrites= fixed= inputs= only=
        seed=""",
    "acccheck:check": "model *args **kwargs",
    "acccheck:checking": "**settings",
    "acccheck:register_reference": "kernel reference=",
    "acccheck.verdict:Judge": "reference tolerances= comparator= max_bytes= literals=",
    "acccheck.verdict:Judge.__call__": "inputs actual",
    "acccheck.verdict:Judge.expected": "inputs",
    "acccheck.verdict:Mismatch": (
        "output actual_shape actual_dtype expected_shape expected_dtype mismatched total "
        "greatest_abs_diff greatest_rel_diff rtol atol samples psnr_db kernel_error eager_error"
    ),
    "acccheck.verdict:Mismatch.accuracy": "",
    "acccheck.verdict:Mismatch.describe": "",
    "acccheck.verdict:Sample": "position actual expected",
    "acccheck.verdict:Verdict": (
        "passed mismatches= ill_conditioned= expected= masks= undecided= maybe_nan="
    ),
    "acccheck.verdict:draw": "function *args",
    "acccheck.verdict:psnr_db": "actual expected",
    "acccheck.snapshot:Snapshot": (
        "name invocation arguments actual= expected= whole_storage= on_cpu="
    ),
    "acccheck.snapshot:Snapshot.arguments_on": "device",
    "acccheck.snapshot:Snapshot.load": "path",
    "acccheck.snapshot:Snapshot.save": "path",
    "acccheck.tolerance:Tolerances": "rules",
    "acccheck.tolerance:Tolerances.for_dtype": "dtype",
    "acccheck.tolerance:Tolerances.parse": "text",
    "acccheck.runtime:attach": "names literal",
}
# What the text of a plan, a unit.json or a replay.py may call.
STORED_CALLS = {
    "eager.clamp_indices": "indices shape",
    "eager.flex_attention": (
        "query key value score_mod block_mask scale kernel_options score_mod_other_buffers= "
        "mask_mod_other_buffers="
    ),
    "eager.flex_attention_backward": (
        "query key value out logsumexp grad_out grad_logsumexp fw_graph joint_graph block_mask "
        "scale kernel_options score_mod_other_buffers= mask_mod_other_buffers="
    ),
    "eager.zeros_and_scatter": "shape indices values",
    "eager.lookup_seed": "seeds index",
    "eager.inductor_random": "size seed mode * generator block= offset= align_dtype=",
    "eager.inductor_randint": "low high size seed * generator block= offset=",
    "eager.philox_rand": "size seed offset stride device= dtype= * generator block=",
    "eager.fma": "a b c",
    "eager.force_stride_order": "tensor stride",
    "eager.prepare_softmax_online": "tensor dim",
    "eager.max_pool_with_offsets": "tensor kernel_size stride padding dilation ceil_mode=",
    "eager.max_pool_offsets_to_indices": "offsets kernel_size input_size stride padding dilation",
    "eager.unsafe_index_put_": "tensor indices values accumulate=",
    "eager.masked_index": "tensor mask indices fill",
    "eager.masked_index_put_accumulate": "tensor mask indices values",
    "eager.e8m0_round_up": "tensor",
    "eager.partial_products": "a b k_split config_index m_pad k_part",
    "eager.convert_element_type": "tensor dtype",
    "eager.iota": "length * start step dtype device requires_grad=",
    "eager.rev": "tensor dims",
    "eager.prims_div": "a b",
    "eager.prims_sum": "tensor dims * output_dtype=",
    "eager.xor_sum": "tensor dims * output_dtype=",
    "eager.quantize": "tensor scale zero_point quant_min quant_max dtype",
    "eager.dequantize": "tensor scale zero_point quant_min quant_max dtype * out_dtype=",
    "eager.quantize_per_channel": "tensor scales zero_points axis *limits",
    "eager.dequantize_per_channel": "tensor scales zero_points axis *limits out_dtype=",
    "eager.associative_scan": "combine xs additional_inputs=",
    "eager.call_subgraph": "subgraph *operands **options",
    "memory.mutated": "tensor change stride=",
    "memory.poison": "output integer=",
    "memory.view": "buffer size stride offset=",
    "memory.with_strides": "tensor stride",
    "registry.user_kernel": "name written **arguments",
}
SKIP_REASONS = (
    "excluded by ACCCHECK_KERNELS",
    "library call; ACCCHECK_LIBRARY=1 checks it",
    "ACCCHECK=dump writes kernels without checking them",
    "not sampled under ACCCHECK_BUDGET",
    "checking is off",
    "user Triton kernel; give it a reference with acccheck.register_reference",
    "cannot be run twice",
    "launched during CUDA graph capture",
    "unknown random number generator",
    "cannot resolve scalar",
    "no eager reference",
    "its outputs are no value of the graph",
    "the reference needs a value that no buffer holds",
    "an index is out of range in the reference",
    "not enough memory for the check",
    "it can only be checked together with a launch that failed",
    "only Inductor's Python wrapper can be checked",
    "compiled while checking was off",
    "the graph holds a collective, a custom op or another effect",
    "the graph takes something other than plain tensors and numbers",
    "the whole-graph check would need more than ACCCHECK_MAX_MEMORY",
    "all that the graph computes depends on random numbers",
    "it differs from eager, which a failed kernel explains",
    "the compiled graph raised before it could be compared",
    "gradients cannot be compared",
    "rounding cannot be told from a bug",
    "acccheck itself failed, which says nothing about the kernel; please report this bug",
)
STAGES = "eager pre_grad aot_and_decompositions joint_graph partitioner post_grad generated_code"
FLAGS = {
    "demo": "--dir",
    "run": "-m",
    "report": "--kernels --html",
    "replay": "path",
    "minimize": "path --seconds --emit-test --import",
    "stress": "path --seed",
    "compare": "--stages --rtol --atol --topk --graph --output",
    "sweep": "--ops --dtypes --layouts --list --device --interpret --jobs --out --retry --restart "
    "--seed --batch --timeout",
}
PYTEST_OPTIONS = (
    "--acccheck --acccheck-min-coverage --acccheck-known-failures acccheck_known_failures"
)
# Each variable, with values that differ from its default.
VARIABLES = {
    "ACCCHECK_DIR": ["elsewhere"],
    "ACCCHECK_ON_FAIL": ["raise", "exit"],
    "ACCCHECK_TOLERANCE": ["rtol=1e-3,atol=1e-5", "bf16:rtol=2e-2;fp32:atol=1e-6"],
    "ACCCHECK_KERNELS": ["triton_red_*,!*softmax*"],
    "ACCCHECK_LIBRARY": ["1"],
    "ACCCHECK_STAGES": ["0"],
    "ACCCHECK_BUDGET": ["2%"],
    "ACCCHECK_FALLBACK": ["failed", "triton_*"],
    "ACCCHECK_LOG": ["info", "debug"],
    "ACCCHECK_RANKS": ["0,4-7"],
    "ACCCHECK_MAX_SNAPSHOTS": ["0"],
    "ACCCHECK_MAX_DISK": ["500MB"],
    "ACCCHECK_MAX_MEMORY": ["8GB"],
    "ACCCHECK_TRACE_CRASH": ["1"],
}
ALIASES = {
    "INDUCTOR_ASCEND_CHECK_ACCURACY": ("1", "ACCCHECK", "1"),
    "INDUCTOR_ASCEND_DUMP_FX_GRAPH": ("1", "ACCCHECK", "dump"),
    "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL": ("rtol=1e-3", "ACCCHECK_TOLERANCE", "rtol=1e-3"),
    "INDUCTOR_ASCEND_FX_GRAPH_CACHE": ("elsewhere", "ACCCHECK_DIR", "elsewhere"),
}
# An installation keeps these as they were when it was made, even an editable one.
ENTRY_POINTS = {
    "project.scripts": "acccheck.cli:main",
    'project.entry-points."torch.backends"': "acccheck.autoload:install",
    "project.entry-points.pytest11": "acccheck.pytest_plugin",
}


def assert_takes(function, released):
    """Every call that fitted the released signature still binds, and to the same parameters."""
    signature = inspect.signature(function)
    now = [p for p in signature.parameters.values() if p.name != "self"]
    words = released.split()
    for stars, kind in (("*", "VAR_POSITIONAL"), ("**", "VAR_KEYWORD")):
        if any(re.fullmatch(rf"{re.escape(stars)}\w+", word) for word in words):
            assert kind in [p.kind.name for p in now]
    positional = released.partition("*")[0].replace("=", "").split()
    assert [p.name for p in now if p.kind < p.VAR_POSITIONAL][: len(positional)] == positional
    named = [word for word in words if not word.startswith("*")]
    assert {word.rstrip("=") for word in named} <= {p.name for p in now}
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = {p.name for p in now if p.default is p.empty and p.kind not in variadic}
    assert required <= set(named)


@pytest.mark.parametrize("module", EXPORTS)
def test_a_module_exports_its_names(module):
    assert set(EXPORTS[module].split()) <= set(importlib.import_module(module).__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_name_takes_its_parameters(name):
    assert_takes(pkgutil.resolve_name(name), SIGNATURES[name])


def test_no_submodule_shadows_a_function():
    submodules = {module.name for module in pkgutil.iter_modules(acccheck.__path__)}
    assert submodules.isdisjoint(acccheck.__all__)


def test_errors_and_properties():
    assert issubclass(acccheck.AccuracyError, AssertionError)
    assert issubclass(acccheck.SettingError, ValueError)
    assert acccheck.AccuracyError([]).failures == ()
    for name in (
        "acccheck:Report.ok",
        "acccheck:Failure.stable_id",
        "acccheck.snapshot:Snapshot.size",
    ):
        assert isinstance(pkgutil.resolve_name(name), (property, functools.cached_property))


@pytest.mark.parametrize("name", STORED_CALLS)
def test_stored_text_finds_what_it_calls(name):
    assert_takes(eval(name, namespace("cpu")), STORED_CALLS[name])


def test_stored_text_finds_its_other_names():
    assert {"torch", "aten", "prims", "math", "inf", "nan", "DEVICE"} <= namespace("cpu").keys()


def test_skip_reasons():
    assert set(SKIP_REASONS) <= {reason.value for reason in Reason}


def test_stage_names():
    assert [stage.value for stage in Stage] == STAGES.split()
    assert (TRACING, UNKNOWN_STAGE) == ("dynamo", "unknown_stage")


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    listed = re.findall(r"(?m)^  ([\w-]+)", capsys.readouterr().out)
    assert set(FLAGS[command].split()) <= set(listed)


def test_the_package_runs_as_a_module():
    assert python("-m", "acccheck", "--version").stdout == f"acccheck {acccheck.__version__}\n"


def test_pytest_has_its_options(tmp_path):
    listed = re.findall(r"(?m)^  ([\w-]+)", python("-m", "pytest", "--help", cwd=tmp_path).stdout)
    assert set(PYTEST_OPTIONS.split()) <= set(listed)


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_variable_and_its_keyword_are_read(variable):
    default = Settings.from_environment({"ACCCHECK": "1"})
    keyword = variable.removeprefix("ACCCHECK_").lower()
    for value in VARIABLES[variable]:
        environment = {"ACCCHECK": "1", variable: value}
        assert not unknown_variables(environment)
        by_keyword = default.with_keywords(**{keyword: value})
        assert Settings.from_environment(environment) == by_keyword != default


def test_the_switches():
    modes = {"check": "1 true on yes", "dump": "dump", "off": "0 false off no"}
    for mode, values in modes.items():
        assert {Settings.from_environment({"ACCCHECK": v}).mode for v in values.split()} == {mode}
    assert interpreting({"ACCCHECK_INTERPRET": "1"})


@pytest.mark.parametrize("alias", ALIASES)
def test_a_variable_of_torch_npu_is_an_alias(alias):
    value, ours, meaning = ALIASES[alias]
    on = {} if ours == "ACCCHECK" else {"ACCCHECK": "1"}
    expected = Settings.from_environment({**on, ours: meaning})
    assert Settings.from_environment({**on, alias: value}) == expected


@pytest.mark.parametrize(("table", "target"), ENTRY_POINTS.items())
def test_an_entry_point_stays(table, target):
    project = Path(__file__).parent.with_name("pyproject.toml").read_text()
    assert f'[{table}]\nacccheck = "{target}"\n' in project
    assert pkgutil.resolve_name(target)
