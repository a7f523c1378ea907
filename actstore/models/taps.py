"""Reading or changing a hook's values in a running Hugging Face model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Change = Callable[[Tensor], Tensor | None]  # None leaves the values as they are


@dataclass(frozen=True)
class Tap:
    """Where in a block a hook's values pass."""

    module: str  # its path within the block; "" is the block itself
    side: Literal["input", "output"]
    width: int
    scale: float = 1.0  # the hook's values are this many times what passes, as where a block scales its branches

    def attach(self, block: nn.Module, change: Change) -> RemovableHandle:
        def changed(values: Tensor) -> Tensor:
            new = change(values if self.scale == 1 else values * self.scale)
            if new is None:
                return values
            return new if self.scale == 1 else new / self.scale

        def first_changed(values: Any) -> Any:
            if isinstance(values, tuple | list):
                return type(values)([changed(values[0]), *values[1:]])
            return changed(values)

        def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return first_changed(args), kwargs
            name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
            return args, {**kwargs, name: changed(kwargs[name])}

        module = block.get_submodule(self.module)
        if self.side == "input":
            return module.register_forward_pre_hook(before, with_kwargs=True)
        return module.register_forward_hook(lambda module, inputs, output: first_changed(output))


def returning(module: nn.Module, output: Any) -> AbstractContextManager[None]:
    """Within this block the module returns `output` without running. Hooks on the module itself are still called."""
    return replacing_method(module, "forward", lambda *args, **kwargs: output)


@contextmanager
def replacing_method(module: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Within this block, one object has another method. Afterwards it has its class's, or the one that it was given."""
    own = vars(module).get(name)
    vars(module)[name] = method
    try:
        yield
    finally:
        del vars(module)[name]
        if own is not None:
            vars(module)[name] = own
