"""Making torch on the CPU choose the operations that it would on CUDA, and accept `cuda`.

`install` changes torch for good, so it is only for a worker that does nothing else.
"""

import sys
import warnings
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from stepbench import inputs
from stepbench.errors import Unsupported
from stepbench.prediction import libraries
from stepbench.prediction.footprint import CARD, HOST, place_of, put
from stepbench.prediction.hollow import is_hollow
from stepbench.timing import devices
from stepbench.timing.census import tensors_in

# What autocast runs in float32 on CUDA, and not on the CPU.
IN_FLOAT32 = """layer_norm group_norm softmax.int log_softmax.int sum sum.dim_IntList cumsum exp log
pow.Tensor_Scalar rsqrt reciprocal softplus""".split()  # noqa: SIM905
AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
HALVES = torch.float16, torch.bfloat16
RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
ACCELERATORS = "cuda", "mps", "xpu"
TO, CUDA, PIN = Tensor.to, Tensor.cuda, Tensor.pin_memory  # before a script's hooks replace them
# What a tensor tells the user's code, which may choose its precision by it.
_Tensor: Any = Tensor
ON_A_CARD = {_Tensor.is_cuda.__get__: True, _Tensor.device.__get__: torch.device("cuda", 0)}

compiled: list[Any] = []  # what has been given to torch.compile


def _dropout(values: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(values, p, True)[0] if train and p else values


def _attention(
    q: Any, k: Any, v: Any, mask: Any = None, _: float = 0, *rest: Any, **options: Any
) -> Any:
    """CUDA's fused kernels take dropout and a learnt or 3-D mask, and the CPU's does not."""
    if mask is not None:
        mask = mask.detach()[(None,) * (q.ndim - mask.ndim)]
    whole = torch.ops.aten.scaled_dot_product_attention.default
    return whole.decompose(q, k, v, mask, 0.0, *rest, **options)


def _in_float32(operator: Any, *args: Any, **options: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        args = tree_map_only(Tensor, lambda t: t.float() if t.dtype in HALVES else t, args)
        return operator(*args, **options)


def _compile(function: Any = None, **_: Any) -> Any:
    compiled.append(function)
    return _compile if function is None else function


def _for_the_cpu(kind: Any, name: str) -> None:
    """Make a class whose first argument is a device's type take every type for the CPU."""
    original = kind.__init__

    @wraps(original)
    def init(self: Any, *args: Any, **options: Any) -> None:
        options.pop(name, None)
        original(self, "cpu", *args[1:], **options)

    kind.__init__ = init


def _is_available() -> bool:
    """The user's code gets the answer that it would on a card. A library would go on to open it."""
    return inputs.is_users(sys._getframe(1).f_code.co_filename)


@cache
def install() -> torch.library.Library:
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")
    library = torch.library.Library("aten", "IMPL")
    library.impl("dropout", _dropout, "AutogradCPU")
    library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
    for name in IN_FLOAT32:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, partial(_in_float32, operator), "AutocastCPU")
    torch._C._set_mkldnn_enabled(False)
    torch.set_autocast_dtype("cpu", torch.float16)
    _for_the_cpu(torch.autocast, "device_type")
    _for_the_cpu(torch.amp.GradScaler, "device")
    torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
    optimizers = vars(import_module("torch.optim.optimizer"))
    optimizers["_get_foreach_kernels_supported_devices"] = lambda: ["cpu"]
    vars(torch.cuda).update(dict.fromkeys(("synchronize", "set_device"), lambda *_, **__: None))
    vars(torch.cuda).update(is_available=_is_available, is_bf16_supported=lambda *_, **__: True)
    vars(torch.cuda).update(current_device=lambda: 0, get_device_name=lambda *_: "a predicted card")
    vars(torch.cuda).update(
        device_count=_is_available, get_device_capability=lambda *_, **__: (8, 0)
    )
    vars(torch)["compile"] = _compile
    libraries.install()
    vars(devices)["why_unsupported"] = lambda *_: None
    return library


def _is_accelerator(value: Any) -> bool:
    named = isinstance(value, str | torch.device) and str(value).startswith(ACCELERATORS)
    return named or type(value) is int


class OnTheCpu(TorchFunctionMode):
    """Keep every tensor on the CPU, and note where the workload meant it to be.

    `moved` adds up the bytes of those that were sent somewhere, while the host waited.
    """

    moved = 0
    recurrent = names_a_card = stepping = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        func = {Tensor.to: TO, Tensor.cuda: CUDA, Tensor.pin_memory: PIN}.get(func, func)
        asks = func in ON_A_CARD and self.names_a_card and place_of(args[0]) != HOST
        if asks and inputs.is_users(sys._getframe(1).f_code.co_filename):
            return ON_A_CARD[func]
        self.recurrent |= func in RECURRENT
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and is_hollow(args[0]):
            raise Unsupported("it hands a tensor's values to NumPy or to a list")
        if func in (CUDA, TO) and args[0].layout == torch.strided:
            self.moved += args[0].nbytes * (not kwargs.get("non_blocking"))
        at = {TO: 1, torch._C._nn._parse_to: 0}.get(func, len(args))
        target = args[at] if at < len(args) else kwargs.get("device")
        if _is_accelerator(target):
            args = [*args[:at], "cpu", *args[at + 1 :]] if at < len(args) else args
            kwargs = kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        result = args[0] if func in (CUDA, PIN) else func(*args, **kwargs)
        if func is CUDA or _is_accelerator(target):
            self.names_a_card = True
            return self._to_the_card(result) if isinstance(result, Tensor) else result
        if not self.names_a_card:
            return result
        if func is Tensor.cpu or (func is TO and isinstance(target, str)):
            return result if place_of(result) == HOST else put(result.clone(), HOST)
        if fresh := [each for each in tensors_in(result) if not place_of(each)]:
            places = {place_of(each) for each in tensors_in(args) if each.ndim}
            for tensor in fresh if places in ({CARD}, {HOST}) else ():
                put(tensor, CARD if CARD in places else HOST)
        return result

    def _to_the_card(self, tensor: Tensor) -> Tensor:
        """A batch that a step sends is not noted, since it may be a view of the host's data."""
        if place_of(tensor) == HOST:
            return put(tensor.clone(), CARD)
        if self.stepping or tensor.layout != torch.strided:
            return tensor
        whole = tensor.nbytes >= tensor.untyped_storage().nbytes()
        return put(tensor if whole or place_of(tensor) else tensor.clone(), CARD)
