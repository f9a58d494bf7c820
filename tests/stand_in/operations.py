"""torch's operations on a card's tensors.

`Functions` sees calls as Python makes them, and turns every mention of a card into the CPU. `Operations`
sees the operations that those calls come to: it checks them, marks their results, and queues them.
"""

import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from formwork.engine.weights.virtual import VirtualWeight
from tests.stand_in.card import (
    allocate,
    allocation_of,
    card_of,
    fault,
    host,
    plain_torch,
    poison,
    setting,
    storage_of,
    thread,
)
from tests.stand_in.scaled import scaled_mm

CPU = torch.device("cpu")
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING = {"is_nonzero", "item", "equal", "allclose", "nonzero_numpy", "argwhere", "unique_consecutive"}
"""Operations whose result, or its shape, the host must wait for, though their tags don't say so."""
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm"}
_ANY_DEVICE = {"_has_compatible_shallow_copy_type", "is_set_to", "is_same_size", "expand_as", "view_as"}


class _Call(threading.local):
    """Where the results of the current call belong: on a card, on `CPU`, or None if it does not say."""

    named = None
    implied = None
    """The card of its arguments. C++ sees them on the CPU, and would make its own temporaries there."""


_call = _Call()


class Generator(torch.Generator):
    """`torch.Generator`, for a card too."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.place = _place(device)
        return generator

    def __init__(self, device="cpu"):
        pass


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        if any(issubclass(each, VirtualWeight) for each in types) and torch._C._is_torch_function_enabled():
            with self:  # Or the weight's own code would see the CPU.
                return VirtualWeight.__torch_function__(function, types, args, kwargs)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        if name in _METHODS and isinstance(args[0], Tensor):
            return _METHODS[name](function, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        implied = next((found.card for found in map(allocation_of, _tensors(args)) if found), None)
        named = _place(kwargs.get("device"))
        place = named or implied or CPU
        if (generator := kwargs.get("generator")) and _is_card(getattr(generator, "place", CPU)) != _is_card(
            place
        ):
            raise RuntimeError("Expected a generator of the same device type as the tensor")
        if _is_card(named):
            kwargs["device"] = CPU
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and _is_card(place):
            return _move(function(*args, **kwargs), place)
        with setting(_call, "named", named), setting(_call, "implied", implied):
            return function(*args, **kwargs)


def _is_card(place):
    return place is not None and not isinstance(place, torch.device)


def _place(device):
    if device is None:
        return None
    return (
        card_of(device)
        if isinstance(device, int) or torch.device(device).type == "cuda"
        else torch.device(device)
    )


def _place_of(tensor):
    return allocation.card if (allocation := allocation_of(tensor)) else tensor.device


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and (allocation := allocation_of(tensor)):
        return allocation.card.device if name == "device" else name == "is_cuda"
    return getter(tensor)


def _to(function, tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        place, dtype, non_blocking = _place_of(args[0]), args[0].dtype, kwargs.get("non_blocking", False)
    else:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        place = _place(device) or _place_of(tensor)
    if place == _place_of(tensor):
        return function(tensor, dtype=dtype, copy=copy, memory_format=kwargs.get("memory_format"))
    if _is_card(place) or (place == CPU and allocation_of(tensor)):
        return _move(tensor, place, dtype, non_blocking)
    return function(tensor, place, dtype)


def _move(tensor, place, dtype=None, non_blocking=False):
    if place == _place_of(tensor):
        return tensor
    with setting(_call, "named", place):
        moved = torch.empty_like(tensor, dtype=dtype, device=CPU)
    return moved.copy_(tensor, non_blocking)


def _numpy(function, tensor, *args, **kwargs):
    if allocation := allocation_of(tensor):
        raise TypeError(f"can't convert {allocation.card.device} device type tensor to numpy")
    return function(tensor, *args, **kwargs)


def _pin_memory(_, tensor):
    if allocation_of(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor.clone()


def _read(function, tensor, *args, **kwargs):
    tensor = _move(tensor, CPU) if allocation_of(tensor) else tensor
    with plain_torch():
        return function(tensor, *args, **kwargs)


_METHODS = {
    "to": _to,
    "type_as": lambda _, tensor, other: _to(Tensor.to, tensor, other),
    "cpu": lambda _, tensor: _move(tensor, CPU),
    "cuda": lambda _, tensor, device=None: _move(tensor, card_of(device)),
    "numpy": _numpy,
    "__array__": _numpy,
    "pin_memory": _pin_memory,
    "tolist": _read,
    "__repr__": _read,
}


def make_wrapper_subclass(cls, size, *, device=None, make=Tensor._make_wrapper_subclass, **kwargs):
    """The stand-in for `Tensor._make_wrapper_subclass`, which no torch mode sees."""
    place = _place(device)
    with plain_torch():
        tensor = make(cls, size, device=CPU if _is_card(place) else device, **kwargs)
    return allocate(tensor, place, nbytes=0) if _is_card(place) else tensor


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or torch would import its compiler, which takes seconds.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(issubclass(each, VirtualWeight) for each in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return _dispatch(operation, args, kwargs or {})


def _dispatch(operation, args, kwargs):
    name, inputs = operation.overloadpacket.__name__, list(_tensors([*args, *kwargs.values()]))
    allocations = [allocation for allocation in map(allocation_of, inputs) if allocation]
    if _call.named and (not inputs or name.startswith("new_") or name.endswith("_like")):
        place, inputs, allocations = _call.named, [], []  # It reads no data.
    else:
        place = allocations[0].card if allocations else None if inputs else _call.implied
    if not _is_card(place) or name in _ANY_DEVICE:
        return operation(*args, **kwargs)
    if name == "copy_" and not all(map(allocation_of, args[:2])):
        return _copy_across(*args, **kwargs)
    _check_devices(name, args, inputs, place)
    written = _written(operation, args, kwargs)
    computes = not thread.capture and not (thread.rehearsing and name in _PRODUCTS)
    result = _run(operation, args, kwargs) if computes else _result_of(operation, args, kwargs, written)

    known = {id(storage_of(tensor)) for tensor in inputs}
    made = [each for each in _tensors([result]) if id(storage_of(each)) not in known and not each.is_meta]
    waits = _makes_host_wait(operation, args, kwargs)
    if not (made or written or waits):
        return result  # A view.
    moment = place.stream.queue(allocations)
    if waits:
        place.stream.synchronize()
    for tensor in made:
        if not allocation_of(tensor):
            allocate(tensor, place)
    for tensor in written if not thread.capture else ():
        allocation_of(tensor).written = moment
    if "empty" in name:
        # Where kernels don't run, their outputs must be harmless to the operations that do.
        result.untyped_storage().fill_(0) if thread.capture or thread.rehearsing else poison(
            storage_of(result)
        )
    elif thread.capture:
        thread.capture.record(lambda *a, **k: _run(operation, a, k), (args, kwargs), result if made else None)
    return result


def _run(operation, args, kwargs):
    """Runs an operation's CPU kernel, adapting the arguments that only the CPU or only CUDA takes."""
    name = operation.overloadpacket.__name__
    if name in _PRODUCTS and not args[0].is_floating_point():
        raise NotImplementedError(f'"addmm_cuda" not implemented for {args[0].dtype}')
    if name == "_scaled_mm":
        return scaled_mm(*args, **kwargs)
    if name == "histc" and not args[0].is_floating_point():
        return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)


def _result_of(operation, args, kwargs, written):
    """A result of the right shape, for an operation that must change nothing or is not worth computing."""
    if written:
        return written[0] if len(written) == 1 else tuple(written)
    if operation.overloadpacket.__name__ not in _PRODUCTS:
        return _run(operation, args, kwargs)
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return torch.zeros_like(operation(*args, **kwargs), device=CPU)


def _written(operation, args, kwargs):
    if not operation._schema.is_mutable or torch.Tag.inplace_view in operation.tags:
        return []
    parameters = operation._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return list(
        _tensors(given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write)
    )


def _check_devices(name, args, inputs, card):
    """Raises if an operation mixes devices. CUDA takes from the host only single numbers and indexes."""
    if name == "copy_":
        return
    if name in _INDEXING:
        if not allocation_of(args[0]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        inputs = list(_tensors([args[0], *args[2:]]))
    for tensor in inputs:
        if (place := _place_of(tensor)) is not card and (tensor.ndim or _is_card(place)):
            other = place.device if _is_card(place) else place
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {card.device} and {other}"
            )


def _makes_host_wait(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    if name in _INDEXING:
        indexes = list(_tensors(args[1]))
        is_masked_fill = name != "index" and len(indexes) == 1 and not allocation_of(args[2])
        return any(
            (index.dtype == torch.bool and not is_masked_fill) or not allocation_of(index)
            for index in indexes
        )
    if name == "one_hot":
        return len(args) < 2
    if name == "repeat_interleave":
        return isinstance(args[-1] if len(args) == 1 else args[1], Tensor) and not kwargs.get("output_size")
    if name == "where":
        return len(args) == 1
    return name in _WAITING or not _WAITING_TAGS.isdisjoint(operation.tags)


def _copy_across(target, source, non_blocking=False):
    """A copy between the host and a card. One that does not block ends when the host next waits for it."""
    allocation = allocation_of(target) or allocation_of(source)
    stream = allocation.card.stream
    if thread.capture:
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
    moment = stream.queue([allocation])
    if not non_blocking:
        stream.synchronize()
    target.copy_(source)
    if allocation_of(target):
        allocation.written = moment
        if non_blocking:
            sent = _bytes(source)
            host.when_done(moment, lambda: _check_unchanged(source, sent))
    elif non_blocking:
        arriving = target.clone()
        target.fill_(torch.nan if target.is_floating_point() else -1)
        host.when_done(moment, torch.inference_mode()(lambda: target.copy_(arriving)))
    return target


def _bytes(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _check_unchanged(source, sent):
    if not _bytes(source).equal(sent):
        raise fault("The host changed memory that a card may still have been copying.")
