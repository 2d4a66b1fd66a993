"""CUDA's rules for PyTorch's operations. Two of PyTorch's *modes* see every operation before it runs.

`Calls` sees what Python calls, and answers where a tensor is. `Operations` sees the kernels that those calls come
down to, also in the backward pass. Below `Calls`, PyTorch only ever hears of the CPU.
"""

import functools
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import products
from tests.simulated_gpu.card import spoil, tensors_in

CUDA = torch.device("cuda", 0)
WHERE = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
FROM_PYTHON = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_KERNEL = {*UNFILLED, "_unsafe_view", "_local_scalar_dense"}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
MOST_SPOILED = 2**22  # numbers. Filling a larger tensor would take long.


class Calls(TorchFunctionMode):
    def __init__(self, card, operations):
        super().__init__()
        self.card, self.operations = card, operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, card = kwargs or {}, self.card
        if function in WHERE:
            return WHERE[function] if card.allocation(args[0]) else function(*args)
        if function is torch.device:
            return function(*args, **kwargs)
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu):
            return self._to(function, *args, **kwargs)
        if function in FROM_PYTHON:
            return self._from_python(function, args, kwargs)
        if function is Tensor.pin_memory:
            return args[0].clone()

        on_card = any(map(card.allocation, tensors_in((*args, *kwargs.values()))))
        if on_card and function in (Tensor.numpy, Tensor.__array__):
            raise TypeError(f"can't convert a tensor on the {card.name} to numpy. Use Tensor.cpu() first.")
        if on_card and function is Tensor.tolist:
            card.wait("tolist")
        asked = kwargs.get("device") and torch.device(kwargs["device"]).type
        if asked == "cuda":
            kwargs = kwargs | {"device": "cpu"}
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        with self.operations.placing(asked, on_card):
            return function(*args, **kwargs)

    def _device_of(self, tensor):
        return CUDA if self.card.allocation(tensor) else tensor.device

    def _to(self, function, x, *args, copy=False, **kwargs):
        if function is not Tensor.to:
            return self._moved(x, function.__name__, kwargs.get("non_blocking", False))
        if args and isinstance(args[0], Tensor):
            args = (self._device_of(args[0]), args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        moved = self._moved(x, device.type, non_blocking) if device else x
        return moved.to(dtype or x.dtype, copy=copy and moved is x)

    def _from_python(self, function, args, kwargs):
        """The tensor is filled on the host, and then sent."""
        like = self._device_of(args[0]) if isinstance(args[0], Tensor) else "cpu"
        device = torch.device(kwargs.get("device") or like)
        if device.type != "cuda":
            return function(*args, **kwargs)
        made = function(*args, **kwargs | {"device": "cpu"})
        return self._moved(made.detach(), "cuda").requires_grad_(made.requires_grad)

    def _moved(self, x, kind, non_blocking=False):
        if kind == self._device_of(x).type:
            return x
        if "cuda" not in (kind, self._device_of(x).type) or kind == "meta":
            return x.to(kind)
        if not non_blocking:
            self.card.wait("a copy between the host and the card")
        return _Move.apply(x, self.operations, kind)


class _Move(torch.autograd.Function):
    """To autograd, both sides are the CPU. So it must be told to send the gradient back."""

    @staticmethod
    def forward(ctx, x, operations, kind):
        ctx.way_back = (operations, "cpu" if kind == "cuda" else "cuda")
        with operations.placing(kind, False), torch._C.DisableTorchFunction():
            return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, *ctx.way_back), None, None


class Operations(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card
        self._asked = None  # the kind of device that the running call has named
        self._call_is_on_card = False  # then so are the tensors that it makes for its own use

    @contextmanager
    def placing(self, asked, call_is_on_card):
        before = self._asked, self._call_is_on_card
        self._asked, self._call_is_on_card = asked, call_is_on_card
        try:
            yield
        finally:
            self._asked, self._call_is_on_card = before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if _is_composite(op):  # in inference mode, an operation such as `linear` arrives whole
                with self:
                    return op._op_dk(COMPOSITE, *args, **kwargs)
            if op.is_view or op.namespace != "aten":
                return op(*args, **kwargs)
            return self._run(op, args, kwargs)

    def _run(self, op, args, kwargs):
        card, name = self.card, op.overloadpacket.__name__
        given = tensors_in((*args, *kwargs.values()))
        on_card = any(map(card.allocation, given))
        if on_card:
            self._check(op, name, args, kwargs, given)
        if self._asked:
            on_card = self._asked == "cuda"
        elif not given:
            on_card = self._call_is_on_card
        if not on_card:
            return op(*args, **kwargs)

        function = products.on_the_card(op, card)
        if op._schema.is_mutable:
            card.before_writing(given)
        result = function(*args, **kwargs)
        if not op._schema.is_mutable:
            for tensor in tensors_in([result]):
                card.allocate(tensor)
        if name in UNFILLED and result.numel() <= MOST_SPOILED:
            spoil(result)
        card.launch(function, args, kwargs, tensors_in([result]), is_kernel=name not in NO_KERNEL)
        return result

    def _check(self, op, name, args, kwargs, given):
        """For an operation that has a tensor on the card."""
        card = self.card
        # One number from the host is fine, since it is passed as an argument. But a kernel cannot write to it.
        written = tensors_in(args[:1]) if name.endswith("_") else tensors_in([kwargs.get("out")])
        on_host = [x for x in given if x.ndim and not card.allocation(x)]
        on_host += [x for x in written if not card.allocation(x)]
        if name == "copy_":
            is_blocking = not (args[2:] and args[2])
            if on_host and is_blocking:
                card.wait("a copy between the host and the card")
            return
        if name in INDEXING and card.allocation(args[0]):
            indices = tensors_in(args[1])
            # A mask must be counted before it can select. Setting one value under a mask needs no count.
            fills = name != "index" and len(indices) == 1 and not card.allocation(args[2]) and args[2].numel() == 1
            if any(not card.allocation(x) or (x.dtype == torch.bool and not fills) for x in indices):
                card.wait(name)
            on_host = [x for x in on_host if not any(x is index for index in indices)]
        elif _needs_a_value(op) and kwargs.get("output_size") is None:
            card.wait(name)
        if on_host:
            raise card.error(f"expected all tensors to be on the same device, but {op} found cuda:0 and cpu")


@functools.cache
def _is_composite(op):
    return op.has_kernel_for_dispatch_key(COMPOSITE)


@functools.cache
def _needs_a_value(op):
    """Its result is a Python number, as with `item`, or has a shape that depends on the data, as with `nonzero`."""
    selects = op is torch.ops.aten.masked_scatter_backward.default
    return selects or bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))
