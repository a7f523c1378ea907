"""Options, defined once: a function's signature and docstring serve Python, the command line and job files."""

import functools
import hashlib
import inspect
import itertools
import os
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, Protocol, TypeVar, runtime_checkable

import docstring_parser
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from actstore.drafts import check_output
from actstore.errors import UsageError, flag
from actstore.notes import collected_notes, note
from actstore.version import __version__

PATH = "path"  # marks an option that a job file reads relative to itself
ANY_STORE = "any store"  # marks a dataset that a command names together with its own store

Location = Annotated[str | Path, PATH]
Inputs = Annotated[Any, PATH]
Names = str | Sequence[str]
Layers = str | int | Sequence[int]
# A count with no upper bound of its own means "at most so many", and nothing has more items than this. Larger
# numbers are read as this one, which fits a 64-bit integer. Where memory or time grows with a count, add Field(le=...).
LARGEST_COUNT = 2**62
MOST_NUMBERS = 100_000  # in a list, once its ranges are written out

Count = Annotated[int, Field(ge=1), AfterValidator(lambda count: min(count, LARGEST_COUNT))]
Number = Annotated[float, Field(allow_inf_nan=False)]
Seed = Annotated[int, Field(ge=0, description="The seed of every random choice.")]
Workers = Annotated[
    Annotated[int, Field(ge=1, le=10_000)] | None,
    Field(
        description="Run on this many worker processes, in a private Ray on this machine. With --address, use at most "
        "this many workers."
    ),
]
Address = Annotated[
    str | None,
    Field(
        description="Use the running Ray cluster whose head is at HOST:PORT. 'auto' finds the cluster that this "
        "machine belongs to."
    ),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda"], Field(description="Where the model runs. 'auto' uses a GPU if there is one.")
]

_MOST_RECORDED = 1000  # items of a list, in the record of a call
_PLAIN = (str, int, float, bool, Path, type(None))
_SURROGATE = re.compile("[\ud800-\udfff]")  # what Python makes of an argument's bytes that are not UTF-8
P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    """One parameter of a public function."""

    name: str
    annotation: Any
    default: Any
    positional: bool
    help: str

    @property
    def flag(self) -> str:
        if self.positional:
            return self.name.upper()
        return f"-{self.name}" if len(self.name) == 1 else f"--{self.name.replace('_', '-')}"

    @property
    def mention(self) -> str:
        """Its name for a message."""
        return self.flag if self.positional else flag(self.name)

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @functools.cached_property
    def types(self) -> list[Any]:
        """The types that it takes, with unions, sequences and annotations opened up."""
        return [leaf for leaf in _leaves(self.annotation) if not isinstance(leaf, str | FieldInfo | AfterValidator)]

    @property
    def origins(self) -> list[Any]:
        """Of its generic types: `tuple` for a tuple[str, str]."""
        return [typing.get_origin(kind) for kind in self.types]

    @property
    def repeats(self) -> bool:
        return Sequence in self.types

    @property
    def is_pair(self) -> bool:
        """Whether its value is a store and a dataset in it."""
        return tuple in self.origins

    @property
    def is_path(self) -> bool:
        return PATH in _leaves(self.annotation)

    @property
    def is_output(self) -> bool:
        return self.name in ("output", "plot", "predictions")

    @property
    def is_of_any_store(self) -> bool:
        return ANY_STORE in _leaves(self.annotation)

    @property
    def bounds(self) -> str:
        """The numbers that it takes, as a sentence for the help. Empty if it does not take numbers."""
        if str in self.types or not {int, float} & set(self.types):
            return ""
        rules = [rule for leaf in _leaves(self.annotation) if isinstance(leaf, FieldInfo) for rule in leaf.metadata]
        limits = {name: getattr(rule, name) for rule in rules for name in ("ge", "gt", "le") if hasattr(rule, name)}
        words = {"ge": "at least", "gt": "above", "le": "at most"}
        allowed = " and ".join(f"{word} {limits[name]:,}" for name, word in words.items() if name in limits)
        if {"ge", "le"} <= set(limits):
            allowed = f"{limits['ge']:,} to {limits['le']:,}"
        many = f"; up to {MOST_NUMBERS:,} values" if self.repeats else ""
        return f"Range: {allowed or 'any finite number'}{many}."

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        plain = (kind in (*_PLAIN, Sequence) or typing.get_origin(kind) in (Literal, tuple) for kind in self.types)
        return TypeAdapter(self.annotation) if all(plain) else None

    def check(self, value: Any) -> Any:
        """The value as its declared type, or a UsageError. Objects such as selections pass as they are."""
        if self.is_path:
            self._check_paths(value)
        if self._adapter is None:
            return value
        if self.name == "store":
            value = getattr(value, "location", value)  # of one that is open
        if self.name == "dtype" and value is not None:  # NumPy's and torch's, by their names
            value = getattr(value, "__name__", str(value).removeprefix("torch."))
        if isinstance(value, range | set):
            value = sorted(self._few(value))
        if self.repeats and {int, float} & set(self.types) and not (isinstance(value, str) and str in self.types):
            value = self._spelled_out(value)
        try:
            value = self._adapter.validate_python(value.tolist() if hasattr(value, "tolist") else value)
        except ValidationError as error:
            raise UsageError(f"{self.mention} {_reason(error)}, not {short_repr(value)}.") from None
        if not self.is_path:
            self._check_texts(value)
        return value

    def _check_paths(self, value: Any) -> None:
        for path in _items(value):  # where a str may also be a text, only a Path is known to be a path
            if isinstance(path, Path if Any in self.types else str | Path) and not _is_path(path):
                raise UsageError(
                    f"{self.mention} has a character that a path cannot hold: {short_repr(path)}. Remove it."
                )

    def _check_texts(self, value: Any) -> None:
        for text in _items(value):
            if isinstance(text, str) and _SURROGATE.search(text):
                raise UsageError(f"{self.mention} is not valid Unicode text: {short_repr(text)}. Give it in UTF-8.")

    def _few(self, numbers: Iterable[T]) -> list[T]:
        """Stops at the limit, so that a huge range costs nothing."""
        first = list(itertools.islice(numbers, MOST_NUMBERS + 1))
        if len(first) > MOST_NUMBERS:
            raise UsageError(f"{self.mention} has more than {MOST_NUMBERS:,} values. Give fewer.")
        return first

    def _spelled_out(self, numbers: Any) -> Any:
        """'1-3,10' as [1, 2, 3, '10']. What is not text stays as it is."""
        items = [numbers] if isinstance(numbers, str) else numbers
        if not isinstance(items, list | tuple) or not any(isinstance(item, str) for item in items):
            return numbers
        return self._few(number for item in items for part in str(item).split(",") for number in _range_of(part))


def _range_of(text: str) -> Iterable[int | str]:
    ends = re.fullmatch(r"\s*(\d{1,5})-(\d{1,5})\s*", text)
    return (ends and range(int(ends[1]), int(ends[2]) + 1)) or [text]


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_path(path: str | Path) -> bool:
    try:
        return b"\0" not in os.fsencode(path)
    except UnicodeError:
        return False


def _reason(error: ValidationError) -> str:
    """Of the forms that a union allows, the one that got furthest into the value says what is wrong."""
    problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
    if "le" in problem.get("ctx", {}):
        return f"should be at most {problem['ctx']['le']:,}"
    return re.sub("^(Input|Value) |, unable to parse.*", "", problem["msg"])


def short_repr(value: Any) -> str:
    """A repr that is short however large the value is."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 200
    try:
        return short.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a number that large"


def _leaves(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is Sequence:
        yield Sequence
    if origin in (Annotated, typing.Union, types.UnionType, Sequence):
        for argument in typing.get_args(annotation):
            yield from _leaves(argument)
    else:
        yield annotation


@functools.cache
def options_of(function: Callable[..., Any]) -> dict[str, Option]:
    """A function's parameters, each with its help from the docstring's `Args:` or from its type."""
    function = inspect.unwrap(function)
    parameters = {name: p for name, p in inspect.signature(function).parameters.items() if name != "self"}
    written = types.SimpleNamespace(__annotations__={name: p.annotation for name, p in parameters.items()})
    hints = typing.get_type_hints(written, function.__globals__, include_extras=True)
    docstring = docstring_parser.parse(function.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
    documented = {entry.arg_name: " ".join((entry.description or "").split()) for entry in docstring.params}

    def option(name: str, parameter: inspect.Parameter) -> Option:
        fields = (leaf for leaf in _leaves(hints[name]) if isinstance(leaf, FieldInfo))
        shared = next((field.description for field in fields if field.description), "")
        positional = parameter.kind is not parameter.KEYWORD_ONLY
        return Option(name, hints[name], parameter.default, positional, documented.get(name, shared))

    return {name: option(name, parameter) for name, parameter in parameters.items()}


def description_of(function: Callable[..., Any]) -> str:
    """A function's docstring, up to its `Args:` or its `Examples:`."""
    return re.split(r"\n(?:Args|Examples):", inspect.getdoc(function) or "")[0].strip()


def examples_of(function: Callable[..., Any]) -> list[str]:
    """The command lines under a docstring's `Examples:`. A line that is indented further continues the one before."""
    section = (inspect.getdoc(function) or "").partition("\nExamples:\n")[2]
    return [line.strip() for line in re.sub(r"\n {5,}", " ", section).splitlines() if line.strip()]


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Check a function's plain arguments against its annotations, so Python gets the command line's errors.

    If it returns a result, that gets the notes that were made meanwhile, and a record of the call.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            selects = {"dataset", "datasets"} & set(signature.parameters) and "unexpected keyword" in str(error)
            step = ". Hooks and rows are picked on the selection, with .select()." if selects else ""
            raise TypeError(f"{function.__name__}() {error}{step}") from None
        for name, option in options_of(function).items():
            if name in bound.arguments:
                bound.arguments[name] = option.check(bound.arguments[name])
            if option.is_output and bound.arguments.get(name) is not None:
                check_output(bound.arguments[name])
        result = None
        try:
            with collected_notes() as notes:
                result = function(*bound.args, **bound.kwargs)
            return result
        finally:
            if isinstance(result, _Finishable):
                bound.apply_defaults()
                result._finish(notes, record_of(function.__name__, bound.arguments))
            else:
                for message in notes:
                    note(message)

    return wrapper


@runtime_checkable
class _Finishable(Protocol):
    def _finish(self, notes: Iterable[str], made_by: dict[str, Any]) -> None: ...


def record_of(command: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A call as JSON. Selections and vectors describe themselves, and large values are cut short."""
    rows = []

    def recorded(value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) <= _MOST_RECORDED:
            return list(map(recorded, value))
        if hasattr(type(value), "_recorded"):
            name, origins = value._recorded()
            rows.extend(origins)
            return name
        if isinstance(value, str | Path):
            return str(value)[:10_000]
        return value if isinstance(value, _PLAIN) else f"<{getattr(value, '__name__', type(value).__name__)}>"

    options = {name: recorded(value) for name, value in arguments.items() if value is not None}
    return {"command": command, "options": options, "version": __version__, "rows": rows}


def small_seed(seed: int) -> int:
    """A seed for a library that takes only 32 bits. One that fits stays as it is, and a larger one is hashed."""
    if seed < 2**32:
        return seed
    return int.from_bytes(hashlib.sha256(hex(seed).encode()).digest()[:4], "big")


def split_names(names: Names) -> list[str]:
    """'a,b' or ['a', 'b'] as a list, without repeats."""
    items = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(name.strip() for item in items for name in item.split(",") if name.strip()))
