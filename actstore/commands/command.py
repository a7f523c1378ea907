"""How a command checks its values, calls its function and delivers the result.

A command is a Python function, and its options are that function's parameters. Where the function takes objects,
the command takes their names: a `Store` is STORE, a `Vector` is a name in it, and a `Selection` is a DATASET, which
brings the options of `Selection.select` with it.
"""

import dataclasses
import functools
import inspect
import pkgutil
import shlex
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from actstore.commands.paths import check_outputs, paths_of
from actstore.errors import UsageError, flag, listing, speaking_to, suggestion
from actstore.hooks import parse_layers
from actstore.options import Location, Number, Option, options_of, record_of, split_names
from actstore.results import FIGURE_SUFFIXES, TABLE_SUFFIXES, VALUE_SUFFIXES, Result, check_suffix
from actstore.store import Selection, Store, Stream, open_store
from actstore.vectors import Vector

Opener = Callable[[str | Path], Store]

_OF_BOTH_SIDES = ("hooks", "layers", "center_rows", "through")  # of a subtraction
_STORE = Option("store", Location, inspect.Parameter.empty, True, "A folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.")
_OUTPUT = Option("output", Location | None, None, False, "Save the table to this .csv, .parquet or .json file.")
_PLOT = Option("plot", Location | None, None, False, "Draw a figure in this .png, .svg, .pdf or .html file.")


@dataclass(frozen=True)
class Command:
    name: str
    target: str  # MODULE:FUNCTION, imported when the command is used
    summary: str
    plots: bool = False
    figures: tuple[str, ...] = ()  # if it has several; the first is the default
    suffixes: tuple[str, ...] = TABLE_SUFFIXES  # of -o
    serves: bool = False  # it runs until it is stopped, and gives no table
    only_where: str | None = None  # the help of --where, if it takes no other option of a selection
    also_reads: str | None = None  # MODULE:FUNCTION, which lists the paths that it uses besides those in its values

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return typing.cast(Callable[..., Any], pkgutil.resolve_name(f"actstore.{self.target}"))

    @functools.cached_property
    def _parameters(self) -> dict[str, Option]:
        """The function's, but for those that only Python can give."""
        return {name: p for name, p in options_of(self.function).items() if Callable not in p.origins}

    @functools.cached_property
    def _has_store(self) -> bool:
        return any(p.positional and {Store, Selection, Vector} & set(p.types) for p in self._parameters.values())

    @functools.cached_property
    def _selecting(self) -> dict[str, Option]:
        takes_dataset = any(Selection in p.types and (p.positional or p.required) for p in self._parameters.values())
        if not (self._has_store and takes_dataset):
            return {}
        offered = {name: option for name, option in options_of(Selection.select).items() if name != "name"}
        return {"where": dataclasses.replace(offered["where"], help=self.only_where)} if self.only_where else offered

    @functools.cached_property
    def objects(self) -> dict[str, Option]:
        """The options that name datasets or vectors, with the types that they have in Python."""
        given = self._selecting | self._parameters
        return {name: option for name, option in given.items() if {Selection, Stream, Vector} & set(option.types)}

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        """By name, the positional ones in their order."""
        options = {"store": _STORE} if self._has_store else {}
        options |= {name: self._by_name(p) for name, p in self._parameters.items() if Store not in p.types}
        options |= {name: self._by_name(option) for name, option in self._selecting.items() if name not in options}
        # In Python, a function that writes a file may return something instead; a command has nothing else to give.
        own = options.get("output")
        if not self.serves:
            options["output"] = _OUTPUT if own is None else dataclasses.replace(own, default=inspect.Parameter.empty)
        if self.plots:
            options["plot"] = _PLOT
        if self.figures:
            choice = Literal[self.figures]  # type: ignore[name-defined]
            options["figure"] = Option("figure", choice, self.figures[0], False, "Which figure --plot draws.")
        return options

    def _by_name(self, parameter: Option) -> Option:
        """A parameter as text can give it."""
        kind: Any
        if parameter.is_of_any_store or (Selection in parameter.types and not self._has_store):
            kind = tuple[Location, str]
        elif Selection in parameter.types:
            kind = str | Sequence[str] if parameter.repeats else str
        elif Vector in parameter.types:
            kind = str
        elif float in parameter.types and Result in parameter.types:
            kind = Annotated[Number | Location, Field(union_mode="left_to_right")]
        elif parameter.is_path and {Any, Result} & set(parameter.types):
            takes_several = parameter.repeats or parameter.name in ("inputs", "neutral")
            kind = Location | Sequence[Location] if takes_several else Location
        else:
            return parameter
        return dataclasses.replace(parameter, annotation=kind if parameter.required else kind | None)

    @speaking_to("terminal")
    def check(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The given values as their declared types. It refuses all that can be refused without opening a store."""
        for name in values:
            if name not in self.options:
                step = suggestion(str(name), self.options) or f" Its options are {listing(self.options, 40)}."
                raise UsageError(f"{self.name} has no option {name!r}.{step}")
        for name, option in self.options.items():
            if option.required and values.get(name) in (None, []):
                raise UsageError(f"{self.name} needs {name!r}. {option.help}")
        checked = {name: self.check_value(name, value) for name, value in values.items()}
        self._refuse_unused(checked)
        if "figure" in checked and "output" not in self._parameters and checked.get("plot") is None:
            raise UsageError(f"{flag('figure')} only chooses what {flag('plot')} draws. Add {flag('plot', 'FILE')}.")
        if self.name == "query":
            _check_saved_values(checked)
        return checked

    def _refuse_unused(self, values: Mapping[str, Any]) -> None:
        """An option of a selection that the function does not take itself needs a dataset to work on."""
        given = {name for name, value in values.items() if value is not None and value is not False and value != []}
        unused = [name for name in self._selecting if name in given and name not in self._parameters]
        datasets = [name for name, parameter in self._parameters.items() if Selection in parameter.types]
        if unused and not given.intersection(datasets):
            raise UsageError(
                f"{flag(unused[0])} picks among the rows of a stored dataset, and none is named. Name one, or leave "
                "the option out."
            )
        if "seed" in unused and "sample" not in given:
            raise UsageError(f"{flag('seed')} only decides which rows {flag('sample')} draws. Give both, or neither.")

    @speaking_to("terminal")
    def check_value(self, name: str, value: Any) -> Any:
        option = self.options[name]
        value = option.check(value)
        if option.is_path and "" in (value if isinstance(value, list | tuple) else [value]):  # it would be "."
            raise UsageError(f"{option.mention} is empty. Give a path.")
        if value is not None and name == "layers":
            parse_layers(value)
        elif value is not None and name in ("output", "plot"):
            check_suffix(value, self.suffixes if name == "output" else FIGURE_SUFFIXES)
        return value

    @speaking_to("terminal")
    def run(self, values: Mapping[str, Any], opener: Opener = open_store) -> Result:
        """Run it, and write the files that `output` and `plot` name."""
        values = self.check(values)
        paths = paths_of(self.options, values)
        if self.also_reads and values.get("output") is not None:
            paths += pkgutil.resolve_name(f"actstore.{self.also_reads}")(values)
        check_outputs(paths)
        store = opener(values["store"]) if self._has_store else None
        arguments = {
            name: self._argument(parameter, values, store, opener)
            for name, parameter in self._parameters.items()
            if values.get(name) is not None or Store in parameter.types
        }
        result = self.function(**arguments)
        if self.serves:
            return Result([])
        if "output" in self._parameters:
            return Result([{"output": str(values["output"])}])
        return self.deliver(result, values)

    def deliver(self, result: Result, values: Mapping[str, Any]) -> Result:
        """Note in a result that these checked values made it, and write the files that they name."""
        result.made_by = record_of(self.name, self._with_defaults(values)) | {"rows": result.made_by.get("rows", [])}
        if values.get("output") is not None:
            result.save(values["output"])
        if values.get("plot") is not None:
            from actstore.plots import plot

            plot(result, output=values["plot"], figure=values.get("figure", self.figures[0] if self.figures else None))
        return result

    def _with_defaults(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """All that decides the table."""
        files = ("output", "plot", "figure")
        return {name: values.get(name, option.default) for name, option in self.options.items() if name not in files}

    def line(self, values: Mapping[str, Any]) -> str:
        """What a user would type in a shell to run it with these values."""
        arguments = list[str]()
        flags = list[str]()
        for name, option in self.options.items():
            if (value := values.get(name)) is None or value is False:
                continue
            items = list(map(str, value if isinstance(value, list | tuple) else [value]))
            if option.positional:
                arguments += items
            elif value is True:
                flags.append(option.flag)
            elif option.is_pair:
                flags += [option.flag, *items]
            else:
                flags += [word for item in items for word in (option.flag, item)]
        looks_like_flag = any(argument.startswith("-") for argument in arguments)
        words = [*flags, "--", *arguments] if looks_like_flag else [*arguments, *flags]
        return f"actstore {self.name} {shlex.join(words)}"

    def _argument(self, parameter: Option, values: Mapping[str, Any], store: Store | None, opener: Opener) -> Any:
        value: Any = values.get(parameter.name)
        if parameter.is_path and Any in parameter.types:  # a str could be taken for a text
            return Path(value) if isinstance(value, str | Path) else [Path(item) for item in value]
        if store is None:
            return opener(value[0])[value[1]] if Selection in parameter.types else value
        if Store in parameter.types:
            return store
        if Vector in parameter.types:
            return [store.vectors[name] for name in split_names(value)] if parameter.repeats else store.vectors[value]
        if Selection in parameter.types:
            chosen = {name: values[name] for name in self._selecting if name in values}
            if chosen.get("minus"):
                shared = {name: chosen[name] for name in _OF_BOTH_SIDES if name in chosen}
                chosen["minus"] = opener(chosen["minus"][0])[chosen["minus"][1]].select(**shared)
            if parameter.is_of_any_store:
                store = opener(value[0])
                value = value[1]
            named = [store[name] for name in ([value] if isinstance(value, str) else value)]
            selections = [selection.select(**chosen, name=selection.name) for selection in named]
            return selections if parameter.repeats else selections[0]
        return value


def _check_saved_values(query: Mapping[str, Any]) -> None:
    """A plain list of rows shows no values, so the options about them need a file that holds some."""
    suffix = Path(query.get("output") or "").suffix.lower()
    if query.get("values") and suffix not in (".parquet", *VALUE_SUFFIXES):
        raise UsageError(
            f"{flag('values', True)} adds the rows' values to a saved table. Add {flag('output', 'FILE.parquet')}."
        )
    is_scored = any(query.get(name) is not None for name in ("along", "neuron", "like", "unlike", "strongest"))
    uses_values = is_scored or query.get("values") or suffix in VALUE_SUFFIXES
    if not uses_values and (changing := [name for name in ("through", "minus") if query.get(name)]):
        raise UsageError(
            f"{flag(changing[0])} changes the rows' values, and a list of rows shows none. Add "
            f"{flag('strongest', 'K')} or a score such as {flag('neuron', 'N')}, or save the values with "
            f"{flag('output', 'FILE.npy')}."
        )
