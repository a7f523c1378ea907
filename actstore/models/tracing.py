"""A record of one forward pass: which modules were called, and which operation made each tensor from which others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as trees
from torch.utils.weak import WeakIdKeyDictionary

# In a model that is not training, these hand on their input's values.
HANDING_ON = {"to", "float", "type_as", "contiguous", "clone", "dropout", "view", "reshape", "view_as", "flatten"}

_is_paused = ContextVar("is_paused", default=False)


@dataclass(eq=False)
class Value:
    """A tensor at one moment. An operation in place makes a new value of the same tensor."""

    shape: tuple[int, ...]
    operation: str = ""  # empty for a weight or an input
    inputs: list[Value] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)  # the operation's other arguments
    returned_by: list[ModuleCall] = field(default_factory=list)  # from the innermost module outwards

    @property
    def is_handed_on(self) -> bool:
        """Whether it has the same rows as its operation's input."""
        return self.operation in HANDING_ON and self.shape[-1:] == self.inputs[0].shape[-1:]

    @property
    def origin(self) -> Value:
        """The value in which these rows were computed."""
        return self.inputs[0].origin if self.is_handed_on else self


@dataclass(eq=False)
class ModuleCall:
    """One call of a module."""

    module: nn.Module
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    input: Value | None
    parent: ModuleCall | None
    output: Any = None
    result: Value | None = None
    children: list[ModuleCall] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)  # those that it made itself, and not through a child

    @property
    def operations(self) -> set[str]:
        return {value.operation for value in self.values}

    def walk(self) -> Iterator[ModuleCall]:
        """This call and all within it, in the order in which they began."""
        yield self
        for child in self.children:
            yield from child.walk()


def first_tensor(*values: Any) -> Tensor | None:
    return next((leaf for leaf in trees.tree_leaves(values) if isinstance(leaf, Tensor)), None)


class _Tracer(TorchFunctionMode):
    def __init__(self, root: ModuleCall) -> None:
        super().__init__()
        self._current = root
        self._values = WeakIdKeyDictionary()

    def _value_of(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = Value(tuple(tensor.shape))
        value: Value = self._values[tensor]
        return value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        operation = getattr(function, "__name__", "").strip("_")
        outputs = _tensors([args[0] if operation == "setitem" else result])
        if outputs and not _is_paused.get():
            arguments = [*args, *(kwargs or {}).values()]
            inputs = [self._value_of(tensor) for tensor in _tensors(arguments)]
            numbers = [argument for argument in arguments if type(argument) in (int, float)]
            for output in outputs:
                self._values[output] = value = Value(tuple(output.shape), operation, inputs, numbers)
                self._current.values.append(value)
        return result

    def enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = first_tensor(args, kwargs.get("hidden_states"), kwargs)
        value = None if given is None else self._value_of(given)
        call = ModuleCall(module, path, args, kwargs, value, self._current)
        self._current.children.append(call)
        self._current = call

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        call = self._current
        call.output = output
        if (returned := first_tensor(output)) is not None:
            call.result = self._value_of(returned)
            call.result.returned_by.append(call)
        self._current = call.parent or call


def _tensors(values: list[Any]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, tuple | list) else [value]))
    return [item for item in items if isinstance(item, Tensor)]


@contextlib.contextmanager
def traced(model: nn.Module) -> Iterator[ModuleCall]:
    """Record what the model does within this block. The calls are the children of the one that it gives."""
    root = ModuleCall(model, "", (), {}, None, None)
    tracer = _Tracer(root)
    with contextlib.ExitStack() as handles:
        for path, module in list(model.named_modules())[1:]:

            def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], path: str = path) -> None:
                tracer.enter(path, module, args, kwargs)

            handles.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
            handles.enter_context(module.register_forward_hook(tracer.leave, prepend=True))
        with tracer:
            yield root


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Leave these operations out of the trace, since they are ours and not the model's."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)
