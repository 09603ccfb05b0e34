"""What a CUDA build of torch has in `torch._C`.

Each binding has the name and the behaviour of the one in torch/csrc/cuda/, so torch's own
`torch.cuda` and CUDA graph trees run unchanged.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import os
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch

from .library import call

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Pool = tuple[int, int]
_CUDA = 1  # c10::DeviceType::CUDA
_pool_ids = itertools.count(1)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides ops from the program's modes, which cannot see what real bindings and kernels do."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def untraced(function: _Function) -> _Function:
    """Keeps Dynamo out of a function and all that it calls, as it keeps out of C++."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@untraced
def device_assert(message: str) -> NoReturn:
    """On a GPU every later call fails too, so the job ends whoever catches the error."""
    traceback.print_stack(sys._getframe(1))
    print(f"CUDA error: device-side assert triggered (simulated) in {message}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


_on_device_assert = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda x: device_assert(x.decode()))


class _Memory(NamedTuple):
    capacity: int
    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int

    @classmethod
    def now(cls) -> _Memory:
        return cls(*call("read_memory", results=len(cls._fields)))


class _Properties:
    """Those of an H100 SXM, so that Inductor generates the kernels that it would for one."""

    name = gcnArchName = "NVIDIA H100 (simulated)"
    major, minor = 9, 0
    multi_processor_count = 132
    regs_per_multiprocessor = 65536
    max_threads_per_multi_processor = 2048
    max_threads_per_block = 1024
    warp_size = 32
    L2_cache_size = 50 << 20
    shared_memory_per_block = 48 << 10
    shared_memory_per_block_optin = 227 << 10
    shared_memory_per_multiprocessor = 228 << 10
    is_integrated = is_multi_gpu_board = 0

    @property
    def total_memory(self) -> int:
        return _Memory.now().capacity


class _Stream(torch._C.Stream):
    priority = 0

    def __new__(cls, priority: int = 0, **ids: int) -> _Stream:
        return super().__new__(cls, **ids) if ids else super().__new__(cls, "cuda")

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class _Event(torch._C.Event):
    def __new__(cls, enable_timing: bool = False, **_: bool) -> _Event:
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    @property
    def cuda_event(self) -> int:
        return self.event_id


class Graph:
    """The base class of `torch.cuda.CUDAGraph`.

    The C++ part records ATen ops. Triton kernels run in Python, so they are kept here, each with
    the number of ops that come before it.
    """

    capturing: ClassVar[Graph | None] = None
    _handle = 0
    _pool: _Pool | None = None
    _is_complete = False
    _launches: Sequence[tuple[int, Callable[[], None]]] = ()

    def __new__(cls, keep_graph: bool = False) -> Graph:
        return super().__new__(cls)

    def _native(self) -> int:
        if not self._handle:
            (self._handle,) = call("new_graph", results=1)
            # `torch.cuda.CUDAGraph` replaces `__del__`.
            self._delete = weakref.finalize(self, call, "delete_graph", self._handle)
            self._delete.atexit = False
        return self._handle

    def register_generator_state(self, generator: torch.Generator) -> None:
        call("register_generator", self._native(), generator._cdata)

    def capture_begin(self, pool: _Pool | None = None, capture_error_mode: str = "global") -> None:
        if self._pool:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        mode = ("global", "thread_local", "relaxed").index(capture_error_mode)
        pool = pool or (next(_pool_ids), 0)
        call("capture_begin", self._native(), *pool, mode)
        self._pool, Graph.capturing = pool, self

    def add_launch(self, launch: Callable[[], None]) -> None:
        self._launches = [*self._launches, (call("capture_launch", results=1)[0], launch)]

    def capture_end(self) -> None:
        Graph.capturing = None
        call("capture_end", self._native())
        self._is_complete = True

    def instantiate(self) -> None:
        self._require_capture("instantiate")

    def replay(self) -> None:
        self._require_capture("replay")
        call("begin_replay", self._handle)
        done = 0
        for position, launch in self._launches:
            call("run_nodes", self._handle, done, position)
            launch()
            done = position
        call("run_nodes", self._handle, done, sys.maxsize)

    def pool(self) -> _Pool | None:
        self._require_capture("pool")
        return self._pool

    def reset(self) -> None:
        if self._handle:
            self._delete()
        self._handle, self._pool, self._is_complete, self._launches = 0, None, False, ()

    def _require_capture(self, method: str) -> None:
        if not self._is_complete:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )


def is_capturing() -> bool:
    return bool(call("is_capturing", results=1)[0])


def _current_stream(device: int = 0) -> int:
    return call("get_stream", results=1)[0]


def _exchange_device(index: int) -> int:
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return min(index, 0)


def _blocks() -> dict[_Pool, dict[int, int]]:
    """The size of each live block, by its pool and its address."""
    pools: dict[_Pool, dict[int, int]] = collections.defaultdict(dict)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
    def visit(first: int, second: int, address: int, size: int) -> None:
        pools[first, second][address] = size

    call("each_block", visit)
    return pools


def _snapshot(_: object) -> dict[str, Any]:
    segments = [
        {
            "segment_pool_id": pool,
            "address": address,
            "total_size": size,
            "blocks": [{"state": "active_allocated", "size": size}],
        }
        for pool, blocks in _blocks().items()
        for address, size in blocks.items()
    ]
    return {"segments": segments}


def _statistics(device: int) -> dict[str, Any]:
    now = _Memory.now()
    return {
        "allocated_bytes": {"all": {"current": now.allocated, "peak": now.peak_allocated}},
        "reserved_bytes": {"all": {"current": now.reserved, "peak": now.peak_reserved}},
    }


class _Checkpoint(NamedTuple):
    pool: _Pool
    blocks: dict[int, int]


def _restore(device: int, state: _Checkpoint, stale: Sequence[int], live: Sequence[int]) -> None:
    if stale:
        raise NotImplementedError("simcuda cannot free stale storages at a checkpoint")
    blocks = (ctypes.c_int64 * (2 * len(state.blocks)))(*itertools.chain(*state.blocks.items()))
    storages = (ctypes.c_int64 * (len(live) + 1))(*live)
    call("restore_pool", *state.pool, len(state.blocks), blocks, storages)


def tensor_on(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    """`layout` is the storage offset, the sizes and the strides."""
    with unseen():
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _tensor_from(metadata: dict[str, Any], storage: torch.UntypedStorage) -> torch.Tensor:
    layout = metadata["storage_offset"], metadata["size"], metadata["stride"]
    return tensor_on(storage, metadata["dtype"], *layout)


def _empty_strided(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    with unseen():
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


@untraced
def _new_storage(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    with unseen():
        make = torch.tensor if args and isinstance(args[0], Sequence) else torch.empty
        return make(*args or (0,), dtype=torch.uint8, device=device).untyped_storage()


@untraced
def _resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, size)
    call("resize_storage", storage._cdata, size)
    return storage


def _have_addresses(tensors: list[Any], addresses: list[int], indices: list[int]) -> bool:
    return all(tensors[i].data_ptr() == addresses[i] for i in indices)


def _allocate_stream_to_pool(device: int, pool: _Pool) -> None:
    raise NotImplementedError("simcuda gives a pool only to a capture or to a thread")


def _giving(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def _free_and_total(device: int) -> tuple[int, int]:
    now = _Memory.now()
    return max(0, now.capacity - now.reserved), now.capacity


_BINDINGS = {
    "_cudart": types.SimpleNamespace(cudaMemGetInfo=_free_and_total),
    "_CudaDeviceProperties": _Properties,
    "_cuda_init": _giving(None),
    "_cuda_getDeviceCount": _giving(1),
    "_cuda_getDevice": _giving(0),
    "_cuda_setDevice": lambda index: _exchange_device(index),
    "_cuda_exchangeDevice": _exchange_device,
    # Dynamo tells these apart by their identity.
    "_cuda_maybeExchangeDevice": lambda index: _exchange_device(index),
    "_cuda_hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
    "_cuda_getArchFlags": _giving("sm_90"),
    # Streams and graphs.
    "_CudaStreamBase": _Stream,
    "_CudaEventBase": _Event,
    "_cuda_getCurrentRawStream": _current_stream,
    "_cuda_getCurrentStream": lambda device: (_current_stream(), 0, _CUDA),
    "_cuda_getDefaultStream": _giving((0, 0, _CUDA)),
    "_cuda_setStream": lambda stream_id, **_: call("set_stream", stream_id),
    "_cuda_synchronize": lambda: torch._C._accelerator_synchronizeDevice(0),
    "_cuda_isCurrentStreamCapturing": is_capturing,
    "_CUDAGraph": Graph,
    "_graph_pool_handle": lambda: (0, next(_pool_ids)),
    # Memory.
    "_cuda_getAllocatorBackend": _giving("native"),
    "_cuda_getMemoryFraction": _giving(1.0),
    "_cuda_cudaCachingAllocator_is_enabled": _giving(True),
    "_cuda_cudaCachingAllocator_raw_delete": lambda address: call("raw_delete", address),
    "_cuda_emptyCache": _giving(None),
    "_host_emptyCache": _giving(None),
    "_cuda_memoryStats": _statistics,
    "_cuda_memorySnapshot": _snapshot,
    "_cuda_resetPeakMemoryStats": lambda device: call("reset_peaks"),
    "_cuda_isHistoryEnabled": _giving(False),
    "_MemPool": type("_MemPool", (), {}),
    "_cuda_beginAllocateToPool": _allocate_stream_to_pool,
    "_cuda_beginAllocateCurrentThreadToPool": lambda _, id: call("begin_allocating_to_pool", *id),
    "_cuda_endAllocateToPool": lambda _, pool: call("end_allocating_to_pool", *pool),
    "_cuda_releasePool": lambda _, pool: call("release_pool", *pool),
    # What only CUDA graph trees use.
    "_cuda_checkPoolLiveAllocations": lambda _, pool, live: set(_blocks()[pool]) == set(live),
    "_cuda_CUDAAllocator_AllocatorState": _Checkpoint,
    "_cuda_getCheckpointState": lambda _, pool: _Checkpoint(pool, _blocks()[pool]),
    "_cuda_setCheckpointPoolState": _restore,
    "_construct_CUDA_Tensor_From_Storage_And_Metadata": _tensor_from,
    "_tensors_data_ptrs_at_indices_equal": _have_addresses,
    "_has_Standard_Deleter": lambda storage: bool(call("owns_memory", storage, results=1)[0]),
    "_free_And_Remove_DeleterFn": lambda storage: call("free_and_disown", storage),
    "_set_storage_access_error_msg": lambda x, text: call("forbid_tensor", x._cdata, text.encode()),
    "_set_storage_data_ptr_access_error_msg": lambda storage, text: call(
        "forbid_storage", storage, text.encode()
    ),
    # There is no cuBLAS and no cuDNN.
    "_cuda_clearCublasWorkspaces": _giving(None),
    "_cuda_get_conv_benchmark_empty_cache": _giving(True),
    "_cudnn_set_conv_benchmark_empty_cache": _giving(None),
}


def install() -> None:
    """Call just before `torch.cuda` is imported."""
    vars(torch._C).update(_BINDINGS)
    methods = [x for own in (_Stream, _Event, Graph) for x in vars(own).values()]
    for member in (*_BINDINGS.values(), *methods, _empty_strided, _free_and_total, call):
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        if isinstance(function, types.FunctionType):
            untraced(function)
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided


def start() -> None:
    """Call once torch has been imported."""
    from . import kernels

    kernels.define()
    # Any earlier, and torch would replace some eager CUDA ops with Triton kernels of its own.
    torch._C._has_cuda = True
    generator = torch.Generator("cuda")
    generator.seed()
    torch.cuda.default_generators = (generator,)
    torch.cuda._get_device_properties = _giving(_Properties())
    torch.cuda._device_count_nvml = _giving(1)
    # A build without CUDA refuses these two for a CUDA storage.
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
    call("start", generator._cdata, _on_device_assert)
