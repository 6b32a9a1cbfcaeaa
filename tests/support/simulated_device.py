"""A non-CPU torch device, simulated on the CPU.

Its tensors report the `meta` device, and each wraps a CPU tensor that holds its values. As on a GPU, an operation that
mixes devices raises, and so do operations that MPS does not support. Kernel launches and waits (host synchronisations)
are counted in `operation_counts`.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from splatent_core import progress
from splatent_core.fit import loop
from splatent_core.fit.fitting import fit
from splatent_core.raster.cpu.composite import composite_splats
from splatent_core.raster.reference.backend import Backend
from splatent_core.raster.reference.projection import Splats

SIMULATED_DEVICE = torch.device("meta")
operation_counts = Counter()
_NON_LAUNCHING_OPERATIONS = {
    "empty",
    "empty_like",
    "new_empty",
    "empty_strided",
    "new_empty_strided",
    "_unsafe_view",
    "lift_fresh",
}
_SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",
    "nonzero",
    "unique_consecutive",
    "masked_select",
    "equal",
    "_linalg_check_errors",
}
_INDEXING_OPERATIONS = {"index", "index_put", "index_put_", "_index_put_impl_"}


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        assert values.dtype != torch.float64, "MPS does not support float64"
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=SIMULATED_DEVICE, **layout)
        tensor.host_tensor = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host_tensor.data_ptr()

    def __repr__(self):
        return f"SimulatedTensor({self.host_tensor})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _dispatch_operation(operation, arguments, options or {})


def _dispatch_operation(operation, arguments, options):
    """Check and count an ATen operation, run it on the wrapped CPU tensors, and wrap its results."""
    name, tensors = operation.overloadpacket.__name__, list(filter(torch.is_tensor, tree_leaves((arguments, options))))
    wrappers = {id(t.host_tensor): t for t in tensors if isinstance(t, SimulatedTensor)}
    requested_device = options.get("device")
    if not wrappers and requested_device != SIMULATED_DEVICE:
        return operation(*arguments, **options)
    host_tensors = [tensor for tensor in tensors if not isinstance(tensor, SimulatedTensor) and tensor.ndim]
    if name in _INDEXING_OPERATIONS and isinstance(arguments[0], SimulatedTensor):  # Indices may be on the host.
        indices = [index for index in arguments[1] if index is not None]
        operation_counts["waits"] += any(
            index.dtype == torch.bool or not isinstance(index, SimulatedTensor) for index in indices
        )
        host_tensors = [tensor for tensor in host_tensors if not any(tensor is index for index in indices)]
    is_transfer = name in ("_to_copy", "copy_") and (
        bool(host_tensors) or requested_device not in (None, SIMULATED_DEVICE)
    )
    assert is_transfer or not host_tensors, f"{name} mixes devices"
    assert options.get("generator") is None, f"{name} uses a CPU generator on the device"
    assert "adaptive" not in name, "MPS supports adaptive pooling only for divisible sizes"
    is_non_blocking = options.get("non_blocking") or (name == "copy_" and True in arguments[2:3])
    operation_counts["waits"] += name in _SYNCHRONIZING_OPERATIONS or (is_transfer and not is_non_blocking)
    operation_counts["launches"] += not (
        operation.is_view or name in _NON_LAUNCHING_OPERATIONS or torch.Tag.inplace_view in operation.tags
    )

    arguments, options = tree_map_only(SimulatedTensor, lambda tensor: tensor.host_tensor, (arguments, options))
    result = operation(*arguments, **(options | {"device": torch.device("cpu")} if requested_device else options))
    if requested_device not in (None, SIMULATED_DEVICE) or (name == "copy_" and id(result) not in wrappers):
        return result
    aliases = {} if operation.is_view or torch.Tag.inplace_view in operation.tags else wrappers
    return tree_map_only(
        torch.Tensor, lambda values: aliases[id(values)] if id(values) in aliases else SimulatedTensor(values), result
    )


class _FactoryMode(TorchDispatchMode):
    """Intercepts factory functions such as `torch.zeros`, which have no tensor argument to dispatch on."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return _dispatch_operation(operation, arguments, options or {})


class _LiteralMode(TorchFunctionMode):
    """Creates tensors of Python literals on the CPU first, because torch discards their values on `meta`."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function is torch.tensor and options.get("device") == SIMULATED_DEVICE:
            return torch.tensor(*arguments, **options | {"device": None}).to(SIMULATED_DEVICE)
        if function is torch.Tensor.new_tensor and isinstance(arguments[0], SimulatedTensor):
            return arguments[0].host_tensor.new_tensor(*arguments[1:], **options).to(SIMULATED_DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(
            arguments[0], SimulatedTensor
        ):
            tensor, index, *value = arguments
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in parts)
            arguments = tensor, index, *(part if torch.is_tensor(part) else torch.tensor(part) for part in value)
        return function(*arguments, **options)


class _SimulatingExecutor(ThreadPoolExecutor):
    """Enables the simulation in worker threads, because torch modes are thread-local."""

    def submit(self, *call):
        return super().submit(simulate_device()(call[0]), *call[1:])


@contextmanager
def simulate_device():
    with _FactoryMode(), _LiteralMode(), patch.object(progress, "ThreadPoolExecutor", _SimulatingExecutor):
        yield


@contextmanager
def count_operations():
    """Yields a Counter that holds the block's launches and waits after the block exits."""
    before, difference = operation_counts.copy(), Counter()
    yield difference
    difference.update(operation_counts - before)


def create_torch_backend():
    """The `torch` backend on the simulated device, with numba's compositor in place of the slow reference one."""

    def composite_on_host(splats, features):
        host_splats = Splats(splats.gaussians2d.cpu(), splats.depths.cpu(), splats.size)
        return composite_splats(host_splats, features.cpu()).to(SIMULATED_DEVICE)

    return Backend("torch", SIMULATED_DEVICE, composite_on_host)


@contextmanager
def simulate_cuda_backend():
    """Yields the `cuda` backend on the simulated device. Its kernels run on the wrapped tensors, and are counted."""
    import warp as wp

    from splatent_core.raster.cuda.backend import CudaBackend

    def convert_simulated_tensor(tensor, *arguments, **options):
        assert isinstance(tensor, SimulatedTensor), "a kernel's argument is on the host"
        return from_torch(tensor.host_tensor, *arguments, **options)

    def count_launch(*arguments, **options):
        operation_counts["launches"] += 1
        launch(*arguments, **options)

    from_torch, launch = wp.from_torch, wp.launch
    with (
        simulate_device(),
        patch.object(wp, "from_torch", convert_simulated_tensor),
        patch.object(wp, "launch", count_launch),
    ):
        yield CudaBackend("cuda", SIMULATED_DEVICE)


def count_step_operations(views, backend, config, steps):
    """Mean launches and waits per step over the range `steps` of a fit, with frozen buffer lengths as in a replay."""
    snapshots = {}

    def record_counts(done, total, preview=None):
        snapshots[len(snapshots) + 1] = operation_counts.copy()
        if len(snapshots) == steps.stop:
            raise KeyboardInterrupt

    def on_progress(done, total, preview=None):
        if snapshots or preview is not None:  # The first preview marks the first step.
            record_counts(done, total)

    class RerunningBackend(type(backend)):
        """Simulates a replay by calling the recorded step again, which issues the same operations."""

        def create_recorder(self):
            def record_task(task):
                def replay_task():
                    with patch.object(self.capacity, "_fixed_length", length):
                        task()

                length = self.capacity._fixed_length
                task()
                return replay_task

            return record_task

    with suppress(KeyboardInterrupt), patch.object(loop, "_MIN_PREVIEW_SECONDS", 1e9):
        fit(views, RerunningBackend(backend.name, backend.device), config, progress=on_progress)
    return Counter(
        {name: count / len(steps) for name, count in (snapshots[steps.stop] - snapshots[steps.start]).items()}
    )
