"""A real GPU, through the CUDA driver."""

import ctypes
import functools
from typing import Any

import torch

from dist_gemm import seats, settings
from dist_gemm.backends import claims, clearance
from dist_gemm.backends.chips import BY_CAPABILITY, Chip
from dist_gemm.backends.gpu import Geometry, Launcher, Status
from dist_gemm.backends.strays import CLOCKS, PROBE, Strays
from dist_gemm.jit import compiler
from dist_gemm.jit.arguments import TensorMap
from dist_gemm.jit.source import KernelSource
from dist_gemm.scales import QUANTISED_DTYPES
from dist_gemm.tiles import MAX_CLUSTER_SIZE, MAX_SHARED_BYTES, Capacity

_H200_BYTES_PER_SECOND = 4.8e12
_SMALL_TENSOR_BYTES = 128 << 10


def obstacle(device: torch.device) -> str | None:
    """Why our kernels are not to run on `device`, and what to do about it."""
    if reason := unfit(device):
        return reason
    if chip(device).has_run or settings.current().backend == "kernel":
        return None
    return clearance.obstacle(kind(device), chip(device).family)


@functools.cache
def unfit(device: torch.device) -> str | None:
    """Why they cannot, whatever the settings."""
    if device.type != "cuda" or torch.version.hip:
        return f"the operands are on {device}, not on an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) not in BY_CAPABILITY:
        return (
            f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and the "
            "kernels need Hopper (9.0) or a data-centre Blackwell (10.0, 10.3)"
        )
    return compiler.obstacle() or compiler.driver_obstacle(driver_version())


def chip(device: torch.device) -> Chip:
    """Of a device that is not `unfit`."""
    return BY_CAPABILITY[torch.cuda.get_device_capability(device)]


def kind(device: torch.device) -> str:
    major, minor = divmod(driver_version() // 10, 100)
    return f"{torch.cuda.get_device_name(device)} with a driver for CUDA {major}.{minor}"


def driver_version() -> int:
    """13000 for CUDA 13.0."""
    return int(checked(driver().cuDriverGetVersion()))


def driver() -> Any:
    from cuda.bindings import driver

    return driver


class DriverError(RuntimeError):
    """A call of the CUDA driver has failed."""


def checked(result: tuple[Any, ...], doing: str = "") -> Any:
    """The value of a driver call that succeeded."""
    if result[0]:
        raise DriverError(f"the CUDA driver reported {result[0].name} {doing}".rstrip())
    return result[-1]


_gpus: dict[int, "CudaGpu"] = {}


def gpu(index: int) -> "CudaGpu":
    return _gpus.get(index) or _gpus.setdefault(index, CudaGpu(index))


def gpus_in_use() -> list["CudaGpu"]:
    return list(_gpus.values())


class CudaGpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._cu = driver()
        self._handle = checked(self._cu.cuDeviceGet(index))
        self._context = checked(self._cu.cuDevicePrimaryCtxRetain(self._handle))
        self._architecture = "sm_{}{}a".format(*torch.cuda.get_device_capability(index))
        self._is_blackwell = self._architecture.startswith("sm_10")
        self._functions: dict[KernelSource, Any] = {}
        self._map_types = {
            **dict.fromkeys(
                QUANTISED_DTYPES, self._cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8
            ),
            torch.bfloat16: self._cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            torch.float16: self._cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            torch.float32: self._cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        }
        self._map_arguments = functools.lru_cache(maxsize=4096)(self._wrap_map_arguments)
        self._claims = claims.Claims(self._new_claims)
        mps = self._cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
        self.under_mps = bool(checked(self._cu.cuDeviceGetAttribute(mps, self._handle)))
        self.status = self.new_status()  # of calls without a group
        self._clocks = self._zeros_on_host(ctypes.c_uint64 * CLOCKS)
        self.strays = Strays(self._clocks, self._read_clocks)
        self.shared_capacity: Capacity | None = None  # from a group's census

    def __enter__(self) -> Any:
        """Makes this GPU current on the calling thread, and gives the driver."""
        checked(self._cu.cuCtxPushCurrent(self._context))
        return self._cu

    def __exit__(self, *_: object) -> None:
        checked(self._cu.cuCtxPopCurrent())

    def new_status(self) -> Status:
        """Never freed: a captured graph may write to it for as long as the process lives."""
        status: Status = self._zeros_on_host(Status)
        return status

    @functools.cached_property
    def capacity(self) -> Capacity:
        """What this process can run at once: under MPS, that is less than the chip."""
        sms = torch.cuda.get_device_properties(self.index).multi_processor_count
        clusters = sms, *map(self.clusters_at_once, range(2, MAX_CLUSTER_SIZE + 1))
        # Under MPS, each process has its own numbers for the SMs.
        is_unknown = self.under_mps or self._is_blackwell
        gpcs = () if is_unknown else seats.gpcs_of(sms, self.clusters_at_once)
        return Capacity(clusters, self.under_mps, self._slow_memory(), gpcs).within(sms)

    def clusters_at_once(self, size: int) -> int:
        """Of blocks that each take an SM."""
        probe = self._function(PROBE)
        if size > MAX_CLUSTER_SIZE and self._allow_large_clusters(probe)[0]:
            return 0
        with self as cu:
            config = self._config(Geometry(size, 32, size, MAX_SHARED_BYTES), 0)
            failed, count = cu.cuOccupancyMaxActiveClusters(probe, config)
        return 0 if failed else int(count)

    @property
    def local_capacity(self) -> Capacity:
        """For calls without a group. Ranks that share the GPU make those in step too."""
        return self.shared_capacity or self.capacity

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        dtype, *rest = self._map_arguments(tensor_map)
        address += tensor_map.offset
        encode, arguments = self._cu.cuTensorMapEncodeTiled, (dtype, 3, address, *rest)
        if (result := encode(*arguments))[0]:
            doing = f"while encoding {tensor_map} at {address:#x}"
            result = self._retry_in_context(result, encode, arguments, doing)
        encoded = ctypes.string_at(result[1].getPtr(), 128)
        return _mended_for_blackwell(encoded, tensor_map) if self._is_blackwell else encoded

    def launcher(self, source: KernelSource, geometry: Geometry) -> Launcher:
        function, launch = self._function(source), self._cu.cuLaunchKernelEx
        if geometry.cluster_size > MAX_CLUSTER_SIZE:
            checked(self._allow_large_clusters(function), f"while loading {source.name}")
        config_on = functools.lru_cache(maxsize=16)(functools.partial(self._config, geometry))

        def launcher(arguments: int, stream: int) -> None:
            if (result := launch(config_on(stream), function, arguments, 0))[0]:
                doing = f"while launching {source.name} with {geometry}"
                again = config_on(stream), function, arguments, 0
                self._retry_in_context(result, launch, again, doing)

        return launcher

    def claims(self, stream: int) -> int:
        if not stream:  # the default stream is always the same one, and cannot be captured
            return self._claims.of_stream(-1)
        is_captured = torch._C._cuda_isCurrentStreamCapturing()
        # A handle may stand for one stream in each thread, or be used again. An id never does.
        ask = self._cu.cuStreamGetCaptureInfo if is_captured else self._cu.cuStreamGetId
        if (found := ask(stream))[0]:
            found = self._retry_in_context(found, ask, (stream,), "while asking about a stream")
        if is_captured:
            return self._claims.of_capture(stream, int(found[2]))
        return self._claims.of_stream(int(found[1]))

    def _zeros_on_host(self, kind: Any) -> Any:
        with self as cu:
            flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            address = int(checked(cu.cuMemHostAlloc(ctypes.sizeof(kind), flags)))
        ctypes.memset(address, 0, ctypes.sizeof(kind))
        return kind.from_address(address)

    def _read_clocks(self) -> bool:
        with torch.cuda.device(self.index):
            if torch.cuda.is_current_stream_capturing():
                return False
            launch = self.launcher(PROBE, Geometry(self.capacity.sms, 1, 1, MAX_SHARED_BYTES))
            argument = ctypes.pointer(ctypes.pointer(self._clocks))
            launch(ctypes.addressof(argument), torch.cuda.current_stream().cuda_stream)
        return True

    def _new_claims(self) -> int:
        doing = "while loading the memory for claims"
        with self as cu:
            module = self._module(claims.BLOCK, doing)
            found = _with_room(cu.cuModuleGetGlobal, module, claims.BLOCK.name.encode())
            checked(found, doing)
        return int(found[1])

    def _retry_in_context(
        self, result: tuple[Any, ...], call: Any, arguments: tuple[Any, ...], doing: str
    ) -> tuple[Any, ...]:
        """A thread that has not used CUDA yet has no context. On any other the failure stands: in
        a capture, a second try would only report that the first has spoiled it."""
        if int(checked(self._cu.cuCtxGetCurrent(), doing)) != int(self._context):
            with self:
                result = call(*arguments)
        checked(result, doing)
        return result

    def _allow_large_clusters(self, function: Any) -> Any:
        with self as cu:
            larger = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            return cu.cuFuncSetAttribute(function, larger, 1)

    def _slow_memory(self) -> float:
        cu, attributes = self._cu, self._cu.CUdevice_attribute
        kilohertz, bits = (
            checked(cu.cuDeviceGetAttribute(attribute, self._handle))
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
                attributes.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            )
        )
        bytes_per_second: float = 2e3 * kilohertz * bits / 8
        return round(_H200_BYTES_PER_SECOND / bytes_per_second, 1) if bytes_per_second else 1.0

    def _function(self, source: KernelSource) -> Any:
        if source not in self._functions:
            doing = f"while loading {source.name}"
            with compiler.timed(), self as cu:
                module = self._module(source, doing)
                # By default the driver puts a kernel on the GPU only when it is asked for.
                found = _with_room(cu.cuModuleGetFunction, module, source.name.encode())
                function = checked(found, doing)
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                claimed = cu.cuFuncSetAttribute(function, limit, MAX_SHARED_BYTES)
                checked(claimed, f"while claiming all shared memory for {source.name}")
            self._functions[source] = function
        return self._functions[source]

    def _module(self, source: KernelSource, doing: str) -> Any:
        cubin = compiler.cubin_of(source, self._architecture)
        return checked(_with_room(self._cu.cuModuleLoadData, cubin), doing)

    def _config(self, geometry: Geometry, stream: int) -> Any:
        cu, attributes = self._cu, []
        if geometry.cluster_size > 1:
            attributes.append(cluster := cu.CUlaunchAttribute())
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = geometry.cluster_size, 1, 1
        if geometry.overlaps_prior_grid:
            attributes.append(early := cu.CUlaunchAttribute())
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = geometry.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
        config.sharedMemBytes = geometry.shared_bytes
        config.hStream = cu.CUstream(stream)
        if attributes:
            config.attrs = attributes
        config.numAttrs = len(attributes)
        return config

    def _wrap_map_arguments(self, tensor_map: TensorMap) -> tuple[Any, ...]:
        cu, swizzles = self._cu, self._cu.CUtensorMapSwizzle
        return (
            self._map_types[tensor_map.dtype],
            [cu.cuuint64_t(extent) for extent in tensor_map.extents],
            [cu.cuuint64_t(stride) for stride in tensor_map.strides],
            [cu.cuuint32_t(extent) for extent in tensor_map.box],
            [cu.cuuint32_t(1)] * 3,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B
            if tensor_map.swizzled
            else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )


def _with_room(call: Any, *arguments: Any) -> Any:
    """The driver cannot take memory from torch's cache, which may hold all that is unused."""
    result = call(*arguments)
    if result[0] == driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        torch.cuda.empty_cache()
        result = call(*arguments)
    return result


def _mended_for_blackwell(encoded: bytes, tensor_map: TensorMap) -> bytes:
    """Drivers can set bit 85 for a small tensor, and TMA then faults now and then on memory past
    it. NVIDIA lists this among the known issues of driver 595.71.05, and says to clear the bit."""
    strides = tensor_map.dtype.itemsize, *tensor_map.strides
    last_element = sum((n - 1) * step for n, step in zip(tensor_map.extents, strides, strict=True))
    if last_element >= _SMALL_TENSOR_BYTES:
        return encoded
    return (int.from_bytes(encoded, "little") & ~(1 << 85)).to_bytes(len(encoded), "little")
