"""A stand-in for a GPU, so that the code for CUDA runs on any machine.

A tensor "on the GPU" is a CPU tensor whose memory is in a registry. It reports the device cuda:0, and operations refuse
what CUDA refuses: mixed devices, NumPy views, and arguments that the half-precision kernels do not take. Whatever would
make the host wait for the GPU is recorded, with the line of the caller. It cannot show a kernel's own faults or speed.
"""

import collections
import contextlib
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
HALF = (torch.float16, torch.bfloat16)
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "is_nonzero"}
SHAPED_BY_VALUES = {"nonzero", "unique", "bincount", "masked_select"}
PRODUCTS = {"linear", "mm", "addmm", "bmm", "baddbmm_", "matmul", "grouped_mm", "_grouped_mm"}
CALLERS = ("actstore", "transformers")


def _has(tensor, mark):
    return getattr(tensor.untyped_storage(), mark, False)


def _marked(tensor, mark):
    setattr(tensor.untyped_storage(), mark, True)
    return tensor


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Gpu:
    """What happened on it: `waits` counts by the line that waited, and `products` by the operands' type."""

    def __init__(self):
        self.waits = collections.Counter()
        self.products = collections.Counter()
        self.kernels = collections.Counter()

    def clear(self):
        for counter in (self.waits, self.products, self.kernels):
            counter.clear()

    def wait(self, cause):
        frame = sys._getframe()
        while frame and not set(CALLERS) & set(Path(frame.f_code.co_filename).parts):
            frame = frame.f_back
        self.waits[f"{cause} in {frame.f_code.co_name if frame else 'a test'}"] += 1

    def flash_attention(self, query, key, value, starts, key_starts, longest, key_longest, **options):
        assert all(x.is_cuda for x in (query, key, value, starts, key_starts))
        assert query.dtype == key.dtype == value.dtype
        assert query.dtype in HALF
        assert starts.dtype == torch.int32
        assert query.shape[2] % 8 == 0
        assert options["enable_gqa"] or query.shape[1] == key.shape[1]
        self.kernels["flash"] += 1
        earlier, later = options["window_size"]
        with torch._C.DisableTorchFunction():
            assert torch.equal(starts, key_starts)
            assert starts.diff().max() <= min(longest, key_longest)
            outputs, log_sums = [], []
            for q, k, v in zip(*(x.float().split(starts.diff().tolist()) for x in (query, key, value)), strict=True):
                k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
                back = torch.arange(len(q))[:, None] - torch.arange(len(q))
                hidden = (back < -later) | ((back > earlier) & (earlier >= 0))
                scores = (torch.einsum("qhd,khd->hqk", q, k) * options["scale"]).masked_fill(hidden, -torch.inf)
                outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(query.dtype))
                log_sums.append(scores.logsumexp(-1))
            return _marked(torch.cat(outputs), "on_gpu"), _marked(torch.cat(log_sums, dim=1), "on_gpu")


class _Mode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = getattr(function.__self__, "__name__", "")
            return answers[asked] if asked in answers and _has(args[0], "on_gpu") else function(*args)
        if name in ("__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device", "untyped_storage"):
            return function(*args, **kwargs)
        if name == "pin_memory":
            return _marked(args[0].clone(), "pinned")
        if name in ("to", "cpu", "type_as"):
            return self._moved(name, *args, **kwargs)
        given = _tensors((args, kwargs))
        on_gpu = any(_has(x, "on_gpu") for x in given)
        if name == "copy_":
            self._copied(args[1], args[0], kwargs.get("non_blocking"))
            return function(*args, **kwargs)
        if on_gpu:
            self._check(name, args, given)
        if kwargs.get("device") is not None and (device := torch.device(kwargs["device"])).type != "meta":
            on_gpu, kwargs["device"] = device.type == "cuda", HOST
            if on_gpu and name in ("tensor", "as_tensor"):
                self._gpu.wait("an upload")
        is_pinned = kwargs.pop("pin_memory", False)
        result = self._on_gpu(name, function, args, kwargs) if on_gpu else function(*args, **kwargs)
        for x in _tensors(result) if on_gpu or is_pinned else ():
            _marked(x, "on_gpu" if on_gpu else "pinned")
        return result

    def _on_gpu(self, name, function, args, kwargs):
        """CUDA has a few kernels that a CPU lacks."""
        if name in PRODUCTS:
            self._gpu.products[args[1].dtype] += 1
        if name == "mm" and kwargs.get("out_dtype"):
            assert args[0].dtype == args[1].dtype
            assert args[0].dtype in HALF
            return args[0].float() @ args[1].float()
        if name == "histc":
            return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        return function(*args, **kwargs)

    def _check(self, name, args, given):
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU has no NumPy view.")
        if name in READS | SHAPED_BY_VALUES or (name == "where" and len(args) == 1):
            self._gpu.wait(name)
        if name in ("__getitem__", "__setitem__") and _has(args[0], "on_gpu"):
            if any(x.dtype == torch.bool or (x.ndim and not _has(x, "on_gpu")) for x in _tensors(args[1])):
                self._gpu.wait("an index")
        elif name not in ("view_as", "expand_as") and any(x.ndim and not _has(x, "on_gpu") for x in given):
            raise RuntimeError(f"{name} was given tensors on the GPU and on the host.")

    def _moved(self, name, x, *args, copy=False, **kwargs):
        if name == "cpu":
            device, dtype, is_lazy = HOST, None, False
        elif args and isinstance(args[0], Tensor):
            device, dtype, is_lazy = GPU if _has(args[0], "on_gpu") else args[0].device, args[0].dtype, False
        else:
            device, dtype, is_lazy, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return x.to(device, dtype)
        to_gpu = _has(x, "on_gpu") if device is None else device.type == "cuda"
        moved = x.to(device if x.is_meta else None, dtype, copy=copy or to_gpu != _has(x, "on_gpu"))
        if to_gpu:
            _marked(moved, "on_gpu")
        self._copied(x, moved, is_lazy)
        return moved

    def _copied(self, source, target, is_lazy):
        """Only a copy from or to pinned memory can run behind the host's back."""
        if _has(source, "on_gpu") != _has(target, "on_gpu"):
            on_host = target if _has(source, "on_gpu") else source
            if not (is_lazy and _has(on_host, "pinned")):
                self._gpu.wait("a download" if on_host is target else "an upload")


@contextlib.contextmanager
def pretend_gpu(capability=(9, 0)):
    gpu, run, autocast = Gpu(), threading.Thread.run, torch.autocast
    stream = mock.Mock(spec=["wait_stream", "record_event"])

    def run_in_mode(thread):
        with _Mode(gpu):
            run(thread)

    cuda = {
        "is_available": lambda: True,
        "_lazy_init": lambda: None,
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=80e9),
        "is_current_stream_capturing": lambda: False,
        "empty_cache": lambda: None,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": lambda _: contextlib.nullcontext(),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(threading.Thread, "run", run_in_mode),
        mock.patch.object(varlen, "varlen_attn", gpu.flash_attention),
        mock.patch.object(Tensor, "record_stream"),
        mock.patch.object(torch, "autocast", lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        _Mode(gpu),
    ):
        yield gpu
