"""Launches a kernel outside its wrapper: from its source alone, or on copies between guard bands.

The guard bands show a write past a buffer before the real launch can corrupt the heap. Triton and
Inductor are imported on first use, since a C++ kernel needs no Triton.
"""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.copies import by_storage, bytes_to_copy, description, extent, raw_bytes, span, tensor_on
from ..base.errors import OutOfBoundsError
from ..base.patching import Patch, PatchSet

# The fields of triton.Config that are not arguments of the kernel.
_COMPILER_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_RUNTIME = "torch._inductor.runtime"


def use_interpreter() -> None:
    """Prepares to run Triton kernels on CPU tensors. Raises ImportError without Triton."""
    from .. import interpreter

    interpreter.install()


def raw_stream(device: torch.device) -> int:
    """The handle of the device's current stream, as a Triton launch takes it."""
    if device.type == "cpu":
        return 0
    from torch._dynamo.device_interface import get_interface_for_device

    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return get_interface_for_device(device.type).get_raw_stream(index)


def launch_config(kernel: Any) -> dict[str, Any]:
    """The config of the last launch of what a wrapper calls `.run` on, as JSON data.

    For a multi-kernel it is that of the member that was picked. Ahead of a kernel's first launch,
    it is the first that autotuning will try.
    """
    if hasattr(kernel, "picked_kernel"):
        kernel = kernel.kernels[kernel.picked_kernel or 0]
    return config_as_data(kernel.launchers[0].config if kernel.launchers else kernel.configs[0])


def config_as_data(config: Any) -> dict[str, Any]:
    options = {name: getattr(config, name, None) for name in _COMPILER_OPTIONS}
    return {**config.kwargs, **{name: x for name, x in options.items() if x is not None}}


def _config_from_data(data: Mapping[str, Any]) -> Any:
    import triton

    arguments = {name: x for name, x in data.items() if name not in _COMPILER_OPTIONS}
    return triton.Config(arguments, **{name: data[name] for name in data.keys() - arguments})


@dataclass(frozen=True)
class Launchable:
    """A `@triton.jit` function with what Inductor's decorator says about it."""

    function: Any
    triton_meta: Mapping[str, Any]
    inductor_meta: Mapping[str, Any]

    def bind(self, args: Sequence[Any], config: Mapping[str, Any]) -> dict[str, Any]:
        """Names a wrapper's arguments, and adds the constants that it leaves out."""
        parameters = inspect.signature(self.function.fn).parameters
        constants = {**self.triton_meta["constants"], **config}
        implicit = {
            name: constants[name]
            for name, parameter in parameters.items()
            if name in constants and ("constexpr" in str(parameter.annotation) or name in config)
        }
        names = [name for name in parameters if name not in implicit]
        names += self.inductor_meta.get("extra_launcher_args", ())
        if len(args) != len(names):
            raise TypeError(
                f"{self.function.fn.__name__} takes {len(names)} arguments"
                f" ({', '.join(names)}), but {len(args)} were given"
            )
        return {**dict(zip(names, args, strict=True)), **implicit}

    def interpret(self, args: Sequence[Any], config: Mapping[str, Any]) -> None:
        from torch._inductor.runtime.triton_heuristics import GridExpr

        from .. import interpreter

        bound = self.bind(args, config)
        grid = GridExpr.from_meta(self.inductor_meta, _config_from_data(config)).eval_slow(bound)
        # The compiled kernel ignores what is passed for an argument that it was specialized on.
        constants = {**self.triton_meta["constants"], **config}
        names = inspect.signature(self.function.fn).parameters
        interpreter.launch(
            self.function,
            grid,
            {name: constants.get(name, bound[name]) for name in names},
            {**self.triton_meta["signature"], **dict.fromkeys(constants, "constexpr")},
            cooperative=self.inductor_meta["grid_type"] == "CooperativeReductionGrid",
        )


class TritonKernel:
    """A Triton kernel pinned to one config. The device of its arguments decides how it runs."""

    def __init__(self, name: str, source: str, config: Mapping[str, Any]) -> None:
        self.name = name
        self.source = source
        self.config = dict(config)
        self._interpreted: Launchable | None = None
        self._compiled: dict[torch.device, Any] = {}
        # Triton reads a function's source from its file.
        self._folder = tempfile.TemporaryDirectory(prefix="acccheck_kernel_")

    def run(self, *args: Any, stream: int | None = None) -> None:
        devices = [arg.device for arg in args if isinstance(arg, torch.Tensor)]
        device = next((each for each in devices if each.type != "cpu"), None)
        if device is None or os.environ.get("TRITON_INTERPRET") == "1":
            self._interpreted = self._interpreted or self._load_for_interpreter()
            self._interpreted.interpret(args, self.config)
            return
        with torch.accelerator.device_index(device.index):
            if device not in self._compiled:
                self._compiled[device] = self._compile(device)
            stream = raw_stream(device) if stream is None else stream
            self._compiled[device].run(*args, stream=stream)

    def _load(self, *patches: Patch) -> Any:
        """Imports the source afresh: Inductor's loader would share the kernel with its graph."""
        path = Path(self._folder.name, "kernel.py")
        path.write_text(self.source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("kernel", path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        drivers = [
            Patch(f"{_RUNTIME}.triton_helpers:set_driver_to_{kind}", lambda _: lambda: None)
            for kind in ("cpu", "gpu")
        ]
        with PatchSet([*drivers, *patches]):
            exec(compile(self.source, path, "exec", dont_inherit=True), vars(module))
        if not hasattr(module, self.name):
            raise ValueError(f"the source defines no kernel named {self.name}")
        return getattr(module, self.name)

    def _load_for_interpreter(self) -> Launchable:
        """Inductor's heuristics are left out: they ask about a GPU that may not be there."""

        def keep_meta(*, triton_meta: Any, inductor_meta: Any, **_: Any) -> Callable[[Any], Any]:
            return lambda function: Launchable(function, triton_meta, inductor_meta)

        use_interpreter()
        decorators = set(re.findall(r"^@triton_heuristics\.(\w+)", self.source, re.MULTILINE))
        if not decorators:
            raise ValueError(f"the source of {self.name} lacks its triton_heuristics decorator")
        target = f"{_RUNTIME}.triton_heuristics"
        return self._load(*(Patch(f"{target}:{x}", lambda _: keep_meta) for x in decorators))

    def _compile(self, device: torch.device) -> Any:
        from torch._inductor import async_compile
        from torch._inductor.runtime.hints import DeviceProperties

        # Inductor may compile with another ptxas and libdevice than Triton would choose.
        for choose in ("_set_triton_ptxas_path", "_set_triton_libdevice_path"):
            getattr(async_compile, choose, lambda: None)()
        autotuner = self._load()
        autotuner.configs = [_config_from_data(self.config)]
        autotuner.save_cache_hook = None
        autotuner.inductor_meta.update(
            coordinate_descent_tuning=False, dynamic_scale_rblock=False, combo_tuning_groups=None
        )
        # The source names the GPU that it was generated for, which need not be this one.
        properties = autotuner.device_props = DeviceProperties.create(device)
        autotuner.triton_meta.update(device=properties.index, device_type=properties.type)
        autotuner.precompile()
        return autotuner


def triton_kernel(name: str, source: str, config: Mapping[str, Any]) -> TritonKernel:
    """From a wrapper's arguments to `async_compile.triton`, and the kernel's `launch_config`."""
    return TritonKernel(name, source, config)


def cpp_kernel(argtypes: Sequence[str], source: str) -> Callable[..., Any]:
    """From a wrapper's arguments to `async_compile.cpp_pybinding`. Needs a C++ compiler."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return CppPythonBindingsCodeCache.load_pybinding(list(argtypes), source)


# A band is as long as its buffer, since a doubled offset goes that far, but within these bytes.
_SHORTEST, _LONGEST = 1 << 16, 1 << 26
# As a float it is tiny, so that adding any ordinary number to it shows.
_FILLER = 0xA5


@dataclass(frozen=True)
class Overrun:
    buffer: str
    size: int  # of the buffer, in bytes
    element_size: int
    distance: int  # in bytes, to the farthest write; negative if that is before the start

    def __str__(self) -> str:
        where = "past the end" if self.distance > 0 else "before the start"
        elements = -(-abs(self.distance) // self.element_size)
        return (
            f"wrote up to {abs(self.distance):,} bytes ({elements:,} elements) {where} of "
            f"{self.buffer}, which has {self.size:,} bytes"
        )


def find_overruns(
    launch: Callable[[dict[str, Any]], object],
    arguments: dict[str, Any],
    written: Collection[str],
    max_bytes: int,
) -> Sequence[Overrun | OutOfBoundsError]:
    """`written` names the arguments that the launch may write. None of them changes.

    The launch gets a copy of the part of each storage that holds them, between two bands.
    """
    groups = [group for group in by_storage(arguments) if group.keys() & written]
    groups = [group for group in groups if all(map(Tensor.numel, group.values()))]
    sizes = [bytes_to_copy([*group.values()]) for group in groups]
    widths = [min(size - size % _SHORTEST + _SHORTEST, _LONGEST) for size in sizes]
    if not groups or sum(sizes) + 2 * sum(widths) > max_bytes:
        return []
    copies, bands = dict(arguments), []
    for group, size, width in zip(groups, sizes, widths, strict=True):
        first, *_ = tensors = list(group.values())
        start, end = extent(tensors, 0)
        memory = first.new_full((2 * width + size,), _FILLER, dtype=torch.uint8)
        memory[width:-width] = raw_bytes(first, start, end)
        bands.append(memory.as_strided((2, width), (width + size, 1)))
        for name, tensor in group.items():
            offset = (width + span(tensor)[0] - start) // tensor.element_size()
            copies[name] = tensor_on(memory, offset=offset, **description(tensor))
    try:
        launch(copies)
    except OutOfBoundsError as error:
        error.reported.add(error.file)
        return [error.with_traceback(None)]
    ends = [end for both in bands for end in both.aminmax()]
    if set(torch.stack([end.to(ends[0].device) for end in ends]).tolist()) == {_FILLER}:
        return []
    return [
        Overrun(name, size, arguments[name].element_size(), distance)
        for (name, *_), size, both in zip(groups, sizes, bands, strict=True)
        for distance in _farthest_writes(*both)
    ]


def _farthest_writes(before: Tensor, after: Tensor) -> list[int]:
    """The `Overrun.distance` for each of a buffer's two bands that has changed."""
    distances = (
        (after != _FILLER).nonzero()[-1:] + 1,
        (before != _FILLER).nonzero()[:1] - len(before),
    )
    return torch.cat(distances).flatten().tolist()
