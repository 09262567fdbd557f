"""One simulated kernel: its outputs are allocated at once, and filled in later on the stream.

The outputs' shapes come from a rehearsal, which runs the CPU operator on zeros. That also makes bad
arguments raise at the call, as they do on a GPU. Bad values, such as an index out of range, are found
only on the stream.
"""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tests.harness.standin import host_tensors
from tests.harness.standin.launch import launch
from tests.harness.standin.substitutes import SUBSTITUTES

Arguments = dict[str, Any]

_VALUES_DECIDE_THE_RESULT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_MASK_DTYPES = (torch.bool, torch.uint8)
_PHILOX_STEP = 4  # A CUDA generator's offset must be a multiple of this.


class SimulatedKernel:
    def __init__(self, operator: torch._ops.OpOverload) -> None:
        self._operator = operator
        self._on_cpu = SUBSTITUTES.get(operator, operator)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with below_autograd():
            arguments = self._by_name(args, kwargs)
            device = self._device_of(arguments)
            seed = self._draw_seed(arguments, device)

            stand_ins, rehearsed = self._rehearse(arguments, device, seed)
            originals = {id(a): b for a, b in zip(_tensors(stand_ins), _tensors(arguments), strict=True)}
            for stand_in in _tensors(stand_ins):
                _follow_resize(originals[id(stand_in)], stand_in)

            def on_device(output: torch.Tensor) -> torch.Tensor:
                if id(output) in originals:
                    return originals[id(output)]
                return torch.empty_strided(output.shape, output.stride(), dtype=output.dtype, device=device)

            result = _map_tensors(on_device, rehearsed)
            inputs = _on_host(host_tensors.alias, arguments)
            outputs = [
                None if id(rehearsed_output) in originals else host_tensors.alias(output)
                for rehearsed_output, output in zip(_tensors(rehearsed), _tensors(result), strict=True)
            ]
            computation = self._computation(arguments)
            launch(str(self._operator), lambda: _fill(outputs, _compute(computation, inputs, seed)), device)
            return result

    def _computation(self, arguments: Arguments) -> Callable[..., Any]:
        """The function that will run on the stream."""
        return self._on_cpu

    def _by_name(self, args: tuple, kwargs: Arguments) -> Arguments:
        parameters = self._operator._schema.arguments
        arguments = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
        # Torch hands over a wrapped scalar as a Python number, but few operators take it back as one.
        if not torch._C._should_allow_numbers_as_tensors(self._operator.overloadpacket.__name__):
            for parameter in parameters:
                value = arguments.get(parameter.name)
                if isinstance(parameter.type, torch.TensorType) and isinstance(value, numbers.Number):
                    arguments[parameter.name] = torch.scalar_tensor(value, dtype=type(value), device="cpu")
        return arguments | kwargs

    def _device_of(self, arguments: Arguments) -> torch.device:
        # Scalars and indices may stay on the host.
        devices = {
            tensor.device
            for name, value in arguments.items()
            for tensor in _tensors(value)
            if tensor.is_cuda or (tensor.dim() > 0 and name != "indices")
        }
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")
        return devices.pop() if devices else torch.empty(0, device=arguments["device"]).device

    def _draw_seed(self, arguments: Arguments, device: torch.device) -> int | None:
        if torch.Tag.nondeterministic_seeded not in self._operator.tags:
            return None
        return draw_seed(arguments.get("generator") or torch.cuda.default_generators[device.index])

    def _rehearse(
        self, arguments: Arguments, device: torch.device, seed: int | None
    ) -> tuple[Arguments, Any]:
        if not self._needs_values(arguments):
            blanks = _with_indices_in_range(_on_host(host_tensors.blank, arguments))
            if self._operator.overloadpacket is torch.ops.aten._assert_async:
                return blanks, None
            try:
                return blanks, _compute(self._on_cpu, blanks, seed)
            except RuntimeError:
                pass  # Zeros may be what it objects to, as in an integer division.
        torch.cuda.current_stream(device).synchronize()
        snapshots = _with_indices_in_range(_on_host(host_tensors.snapshot, arguments))
        return snapshots, _compute(self._on_cpu, snapshots, seed)

    def _needs_values(self, arguments: Arguments) -> bool:
        """Whether the host has to wait for the stream, as it does on a GPU."""
        if self._operator.overloadpacket is torch.ops.aten.index:
            return any(index.dtype in _MASK_DTYPES for index in _tensors(arguments["indices"]))
        return not _VALUES_DECIDE_THE_RESULT.isdisjoint(self._operator.tags)


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """The operators that a kernel calls here are hidden from the program, as a real kernel's work is."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def draw_seed(generator: torch.Generator) -> int:
    """Advance a device's generator, so that seeding it and restoring its state both work."""
    offset = generator.get_offset()
    generator.set_offset(offset + _PHILOX_STEP)
    return hash((generator.initial_seed(), offset))


def _compute(function: Callable[..., Any], arguments: Arguments, seed: int | None) -> Any:
    if seed is not None:
        arguments = arguments | {"generator": torch.Generator().manual_seed(seed)}
    if "device" in arguments:
        arguments = arguments | {"device": host_tensors.CPU}
    return function(**arguments)


def _fill(outputs: list[torch.Tensor | None], result: Any) -> None:
    for output, value in zip(outputs, _tensors(result), strict=True):
        if output is not None:
            output.copy_(value)


def _with_indices_in_range(copies: Arguments) -> Arguments:
    """Zero the integers in `tensor[...]`, even those on the host. Only masks decide the result's shape."""
    if isinstance(copies.get("indices"), list | tuple):
        for index in _tensors(copies["indices"]):
            if index.dtype not in _MASK_DTYPES:
                index.zero_()
    return copies


def _follow_resize(argument: torch.Tensor, stand_in: torch.Tensor) -> None:
    """Operators resize their `out` arguments."""
    if argument.shape != stand_in.shape:
        argument.resize_(stand_in.shape).as_strided_(stand_in.shape, stand_in.stride())


def _on_host(convert: Callable[[torch.Tensor], torch.Tensor], arguments: Arguments) -> Arguments:
    # A launch takes host arguments by value.
    return _map_tensors(lambda tensor: convert(tensor) if tensor.is_cuda else tensor.clone(), arguments)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return value
