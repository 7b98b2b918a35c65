"""Run a script on a simulated accelerator, on a machine that has none.

    python tests/tools/simulated_gpu.py ppo.py --env Pendulum-v1 --device sim

The device "sim" computes real values on the CPU, and enforces the restrictions of both CUDA and MPS.
It rejects operators that mix host and device tensors, conversion to NumPy, float64, and pickling.
At exit it prints the number of host-device transfers. It verifies device placement only: it shows
nothing about speed, CUDA graphs or real kernels.

Unlike CUDA, it accepts a CPU `torch.Generator` and has no generator of its own. It does not support
pinned memory, autocast, LSTM and GRU cells, `map_location="sim"`, or a `torch.device` sent to a worker.
"""

import atexit
import os
import sys
import types
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")  # experimental API, tested on torch 2.16

SIM_DEVICE = torch.device("sim:0")
CPU_DEVICE = torch.device("cpu")
aten = torch.ops.aten
COPY_OPERATORS = {aten._to_copy.default, aten.copy_.default, aten.to.device, aten.to.dtype_layout}
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SAME_DEVICE_OPERATORS = {aten.stack, aten.cat, aten.index_select}  # these reject even 0-d host tensors

# Counts of "host to device" and "device to host" transfers, and of all dispatched "operators".
crossings: Counter[str] = Counter()


class SimTensor(torch.Tensor):
    """A tensor that reports the device "sim" and stores its values in `host_tensor`."""

    host_tensor: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_tensor: torch.Tensor) -> "SimTensor":
        if host_tensor.dtype == torch.float64:
            raise TypeError("float64 tensor on the device: MPS has no float64")
        with torch.inference_mode(False):  # so that a view created in inference mode can alias its base
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                host_tensor.shape,
                host_tensor.stride(),
                host_tensor.storage_offset(),
                dtype=host_tensor.dtype,
                device=SIM_DEVICE,
            )
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_on_host(operator, *args, **(kwargs or {}))

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, value)
        self.host_tensor = value.host_tensor

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:
        return f"sim:{self.host_tensor!r}"

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        clone = self.detach().clone().requires_grad_(self.requires_grad)
        attributes = {name: value for name, value in vars(self).items() if name != "host_tensor"}
        vars(clone).update(attributes)
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a device tensor was pickled: move it to the CPU before saving or sending")

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError("can't convert a sim:0 tensor to numpy: use Tensor.cpu() first")
        return self.detach().cpu().numpy()

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()


def is_host_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, SimTensor)


def unwrap_value(value: Any) -> Any:
    """Replace a device tensor with its host tensor, and any device with the CPU."""
    if isinstance(value, torch.device):
        return CPU_DEVICE
    return value.host_tensor if isinstance(value, SimTensor) else value


def wrap_value(value: Any) -> Any:
    return SimTensor(value) if isinstance(value, torch.Tensor) else value


def check_placement(operator: OpOverload, args: tuple, kwargs: dict) -> None:
    """Enforce CUDA's rule: a host tensor is valid only in a copy, as a 0-d scalar, or as an index."""
    if operator in COPY_OPERATORS:
        return
    if operator.overloadpacket in INDEXING_OPERATORS and isinstance(args[0], SimTensor):
        args = (args[0], *args[2:])  # args[1] holds the indices
    is_in_place = operator._schema.name.endswith("_")
    outputs = args[0] if is_in_place else kwargs.get("out")
    if any(map(is_host_tensor, tree_leaves(outputs))):
        raise RuntimeError(f"{operator} writes a device result into a host tensor")
    accepts_host_scalars = operator.overloadpacket not in SAME_DEVICE_OPERATORS
    for tensor in filter(is_host_tensor, tree_leaves((args, kwargs))):
        if tensor.dim() > 0 or not accepts_host_scalars:
            raise RuntimeError(f"Expected all tensors to be on the same device: cpu and sim in {operator}")


def count_transfers(operator: OpOverload, args: tuple, returns_host_tensor: bool) -> None:
    if operator is aten._local_scalar_dense.default or returns_host_tensor:
        crossings["device to host"] += 1
    elif operator is aten.copy_.default:
        is_target_on_device = isinstance(args[0], SimTensor)
        is_source_on_device = isinstance(args[1], SimTensor)
        if is_target_on_device != is_source_on_device:
            crossings["host to device" if is_target_on_device else "device to host"] += 1
    crossings["operators"] += 1


def run_on_host(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run one operator on the host tensors, and return its outputs on the device that it requests."""
    check_placement(operator, args, kwargs)
    inputs = tree_leaves((args, kwargs))
    requested_devices = [value for value in inputs if isinstance(value, torch.device)]
    returns_host_tensor = CPU_DEVICE in requested_devices
    count_transfers(operator, args, returns_host_tensor)

    result = operator(*tree_map(unwrap_value, args), **tree_map(unwrap_value, kwargs))
    if returns_host_tensor:
        return result.clone()
    if operator is aten.copy_.default:
        return args[0]
    if result is None:
        return None
    device_result = tree_map(wrap_value, result)
    if any(isinstance(value, SimTensor) for value in inputs):
        return return_and_correct_aliasing(operator, args, kwargs, device_result)
    return device_result


def copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> Any:
    """The kernel of aten._copy_from, which torch.tensor() calls with Python dispatch disabled."""
    return run_on_host(aten.copy_.default, target, source)


fallback_library = torch.library.Library("_", "IMPL")
fallback_library.fallback(run_on_host, "PrivateUse1")
aten_library = torch.library.Library("aten", "IMPL")
aten_library.impl("_copy_from", copy_from, "PrivateUse1")
for overload in aten.arange.default, aten.arange.start, aten.arange.start_step:  # by default they resize a tensor
    aten_library.impl(overload, partial(run_on_host, overload), "PrivateUse1")
torch.sim.get_rng_state = lambda device=None: torch.get_rng_state()
torch.sim.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
torch.sim.synchronize = lambda device=None: None
torch.sim.manual_seed = torch.sim.empty_cache = torch.sim.set_device = lambda *args: None
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)

if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    atexit.register(lambda: print(f"simulated_gpu: {dict(crossings)}", file=sys.stderr))
    script = types.ModuleType("__main__")
    script.__file__ = os.path.abspath(sys.argv[0])
    simulator_module = sys.modules["__main__"]  # without a reference, the backend would be unregistered
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    with open(script.__file__, "rb") as file:
        exec(compile(file.read(), script.__file__, "exec", dont_inherit=True), script.__dict__)
