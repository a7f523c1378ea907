"""Click's view of the commands. Each is built when it is called, so that one command imports only its own code."""

import typing
from typing import Any, Literal

import click
from click.core import ParameterSource

from actstore.commands import COMMANDS, GROUPS, Command
from actstore.errors import suggestion
from actstore.options import Option, description_of, examples_of
from actstore.printing import show
from actstore.version import __version__

_ABOUT = """Run a language model once, keep its activations in Zarr, and analyse them many times.

A STORE is a folder or a bucket that holds the activations of one model. A DATASET is the name of a set of texts in it.
Add a filter in brackets to use only some of its rows: "stories[genre = 'fantasy']".

For a tour, run `actstore demo`. For a command's options and examples, run `actstore COMMAND --help`.
"""
# As a rule an option's last value wins. But whoever gives two of these, or two datasets or vectors, means both.
_ONCE = ("through", "per", "positive", "label", "group", "by")


def program() -> click.Group:
    group = _Commands(
        "", help=_ABOUT, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
    )
    return click.version_option(__version__, message="actstore %(version)s")(group)


class _Commands(click.Group):
    """The commands whose names start with this group's."""

    def _full_name(self, name: str) -> str:
        return f"{self.name} {name}".strip()

    def list_commands(self, ctx: click.Context) -> list[str]:
        prefix = f"{self.name} ".lstrip()
        return list(dict.fromkeys(name.removeprefix(prefix).split()[0] for name in COMMANDS if name.startswith(prefix)))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = self._full_name(cmd_name)
        if name in GROUPS:
            return _Commands(name, help=GROUPS[name])
        return _click_command(COMMANDS[name]) if name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        known = self.list_commands(ctx)
        if args[0] not in known and not ctx.resilient_parsing and (close := suggestion(args[0], known)):
            ctx.fail(f"No such command {args[0]!r}.{close}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        summaries = {**GROUPS, **{name: command.summary for name, command in COMMANDS.items()}}
        with formatter.section("Commands"):
            formatter.write_dl([(name, summaries[self._full_name(name)]) for name in self.list_commands(ctx)])


class _WithExamples(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Each example stays on one line, so that it can be copied."""
        if self.epilog:
            with formatter.section("Examples"):
                formatter.write("".join(f"  {line}\n" for line in self.epilog.splitlines()))


def _click_command(command: Command) -> click.Command:
    once = {*command.objects, *_ONCE}

    @click.pass_context
    def call(ctx: click.Context, /, json: bool = False, **values: Any) -> None:
        given = {name for name in values if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT}
        result = command.run({name: _plain(command.options[name], values[name], name in once) for name in given})
        show(result, as_json=json)
        ctx.exit(int(result.failed))

    parameters = [_parameter(option, name in once) for name, option in command.options.items()]
    if not command.serves:
        parameters.append(click.Option(["--json"], is_flag=True, help="Print the table as a JSON list of records."))
    arguments = [f"{option.flag}: {option.help}" for option in command.options.values() if option.positional]
    return _WithExamples(
        command.name.split()[-1],
        callback=call,
        params=parameters,
        help="\n\n".join([description_of(command.function), *arguments]),
        short_help=command.summary,
        epilog="\n".join(examples_of(command.function)),
    )


def _plain(option: Option, value: Any, once: bool) -> Any:
    if option.name == "where":
        return " AND ".join(f"({where})" for where in value) if len(value) > 1 else value[0]
    if once and not option.positional and not option.repeats:
        if len(value) > 1:
            raise click.UsageError(f"{option.flag} takes one value, but it was given {len(value)} times.")
        return value[0]
    if option.repeats:
        return value[0] if len(value) == 1 and not option.positional else list(value)
    return value


def _parameter(option: Option, once: bool) -> click.Parameter:
    """Values stay text, but for flags: the command checks and converts them, as it does for a job file."""
    choices = [
        choice for kind in option.types if typing.get_origin(kind) is Literal for choice in typing.get_args(kind)
    ]
    text = click.Path() if option.is_path else click.STRING
    kind = click.Choice(choices) if choices else text
    if option.positional:
        return click.Argument([option.name], type=kind, required=option.required, nargs=-1 if option.repeats else 1)
    flags = [option.name, option.flag]
    if option.name == "output":
        flags.append("-o")
    if bool in option.types:
        return click.Option(flags, is_flag=True, help=option.help)
    return click.Option(
        flags,
        type=kind,
        required=option.required,
        multiple=option.repeats or once or option.name == "where",
        nargs=2 if option.is_pair else 1,
        metavar=None if choices else _metavar(option),
        help=" ".join(filter(None, [option.help, _default(option), option.bounds])),
    )


def _default(option: Option) -> str:
    if option.required or option.default in (None, ""):
        return ""
    return f"Default: {','.join(map(str, option.default)) if isinstance(option.default, tuple) else option.default}."


def _metavar(option: Option) -> str:
    if option.is_pair:
        return "STORE DATASET"
    if option.is_path:
        return "PATH"
    if str in option.types:
        return "TEXT"
    return "NUMBER" if float in option.types else "N"
