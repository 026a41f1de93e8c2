"""A pretend accelerator, `gpu:0`, for a process of its own: call `install`, and train with any device but cpu.

Its tensors hold real numbers and refuse to mix with the host's. It has its own generator, lacks float64 as MPS does,
treats recurrent layers as cuDNN does, and counts the points at which the host would wait. It has no kernels of its own,
so it says nothing of CUDA's, nor of NCCL. It rests on private parts of torch.
"""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from steadytrain.contracts import Policy

aten = torch.ops.aten
_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NONDETERMINISTIC = {aten.cumsum: "cumsum_cuda_kernel"}


class Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    waits = 0
    generator = torch.Generator()
    cudnn_generator = None  # drawn from the other when it is next needed

    def synchronize(self, device=None):
        self.waits += 1

    def manual_seed_all(self, seed):
        self.set_rng_state(torch.Generator().manual_seed(seed + 1).get_state())

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state.clone())
        self.cudnn_generator = None

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend = Backend()


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="gpu:0", **layout)
        tensor.host = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return DeviceTensor(parts["host"])

    def __reduce_ex__(self, protocol):
        raise AssertionError("A tensor was saved without being brought to the host.")

    def __repr__(self):
        return f"gpu:{self.host}"

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("A tensor on the device cannot be seen by NumPy.")
        return self.detach().cpu().numpy()


class _Factories(TorchDispatchMode):
    """Sees the operations that make a first tensor on the device."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    reads_device = any(isinstance(one, DeviceTensor) for one in tensors)
    on_device = reads_device if kwargs.get("device") is None else kwargs["device"].type == "gpu"
    if not (reads_device or on_device):
        return operation(*args, **kwargs)
    if reads_device:
        _check(operation.overloadpacket, tensors, on_device)
    given = {id(getattr(one, "host", one)): one for one in tensors} if operation._schema.is_mutable else {}
    args, kwargs = tree_map_only(DeviceTensor, lambda one: one.host, (args, kwargs))
    if operation.overloadpacket is aten._to_copy:
        kwargs.pop("pin_memory", None)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    if torch.Tag.nondeterministic_seeded in operation.tags:
        with _drawing_from(backend.generator):
            result = operation(*args, **kwargs)
    else:
        result = operation(*args, **kwargs)
    return tree_map_only(torch.Tensor, partial(_wrapped, given, on_device), result)


def _check(kind, tensors, on_device):
    first, from_host = tensors[0], [one for one in tensors if not isinstance(one, DeviceTensor)]
    may_mix = kind is aten.copy_ or (kind in _INDEXING and isinstance(first, DeviceTensor))
    if not may_mix and any(one.ndim or kind in (aten.stack, aten.cat) for one in from_host):
        raise RuntimeError(f"{kind} got tensors on both gpu:0 and cpu.")
    by_mask = kind in _INDEXING and any(one.dtype == torch.bool for one in tensors[1:])
    to_host = not on_device or (kind is aten.copy_ and not isinstance(first, DeviceTensor))
    backend.waits += kind in _READS or by_mask or to_host
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if kind in _NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled() and is_strict:
        raise RuntimeError(
            f"{_NONDETERMINISTIC[kind]} does not have a deterministic implementation, but you set "
            "'torch.use_deterministic_algorithms(True)'."
        )


def _wrapped(given, on_device, values):
    if (tensor := given.get(id(values))) is None:
        return DeviceTensor(values) if on_device else values
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):  # resized in place
        with no_dispatch():
            tensor.as_strided_(values.shape, values.stride(), values.storage_offset())
    return tensor


@contextmanager
def _drawing_from(generator):
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    yield
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)


def _lstm_as_cudnn(*args):
    """One call, without waits. Its dropout has a state of its own, and any autocast makes it float16."""
    if args[0].is_cpu:
        return torch._VF.lstm(*args)
    dropout_at = next(at for at, one in enumerate(args) if type(one) is float)
    if args[dropout_at] and args[dropout_at + 1] and backend.cudnn_generator is None:
        seed = torch.randint(2**31, (), device="gpu:0").item()
        backend.cudnn_generator = torch.Generator().manual_seed(seed)
    with _drawing_from(backend.cudnn_generator or torch.Generator()):
        results = torch._VF.lstm(*tree_map_only(DeviceTensor, partial(_Unseen.apply, False), args))
    if torch.is_autocast_enabled("gpu"):
        results = [one.half().float() for one in results]
    return tree_map(partial(_Unseen.apply, True), tuple(results))


class _Unseen(torch.autograd.Function):
    """To the device or from it, as if no transfer were needed."""

    @staticmethod
    def forward(ctx, to_device, tensor):
        ctx.to_device = to_device
        return DeviceTensor(tensor.detach().clone()) if to_device else tensor.host.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, grad.host.clone() if ctx.to_device else DeviceTensor(grad.clone())


def install():
    from steadytrain.hardware import devices

    backend_registration._setup_privateuseone_for_python_backend("gpu", backend)
    backend.library = torch.library.Library("_", "IMPL")
    backend.library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    devices.choose_device = lambda name, key=None: torch.device("cpu" if name == "cpu" else "gpu:0")
    torch.nn.modules.rnn._VF = SimpleNamespace(lstm=_lstm_as_cudnn)
    from_list = torch.tensor  # which writes to its new tensor directly

    def tensor(data, device=None, **rest):
        # transformers makes a tensor to see whether it is building on the meta device.
        return from_list(data, device="cpu", **rest).to(device or torch.empty(0).device)

    torch.tensor = tensor
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    _Factories().__enter__()


def flatten_as_cudnn():
    """For the CPU: a recurrent layer's `flatten_parameters` points its weights at one new buffer."""

    @torch.no_grad()
    def flatten(layer):
        if {type(one) for one in layer._flat_weights} <= {torch.Tensor, torch.nn.Parameter}:
            buffer, start = torch.nn.utils.parameters_to_vector(layer._flat_weights), 0
            for weight in layer._flat_weights:
                weight.set_(buffer.untyped_storage(), start, weight.shape)
                start += weight.numel()

    torch.nn.RNNBase.flatten_parameters = flatten


class Waits(Policy):
    """Logs how often the host has waited in each step."""

    def step_started(self, event):
        self.before = backend.waits

    def step_finished(self, event):
        return {"time/waits": backend.waits - self.before}  # as a time, it may differ between two runs
