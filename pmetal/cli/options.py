"""Generates a command's flags from its settings class."""

import inspect
import json
import textwrap
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from pmetal.commands.inheriting import inherit, with_run
from pmetal.config.resolve import MAY_BE_PATHS, resolve
from pmetal.config.sections import S, flag
from pmetal.errors import InputError

_TYPES: dict[Any, click.ParamType] = {
    int: click.INT,
    float: click.FLOAT,
    str: click.STRING,
    Path: click.Path(),
}


class SectionedCommand(click.Command):
    """Lists its options under their sections' titles, after any example and the main flags."""

    titles: dict[str, str]
    example: str = ""
    main_flags: Sequence[str] = ()  # by their settings' names

    def sections(self) -> dict[str, list[click.Parameter]]:
        sections: dict[str, list[click.Parameter]] = {}
        for parameter in (p for p in self.params if isinstance(p, click.Option)):
            title = self.titles.get(parameter.name or "", "Options")
            sections.setdefault(title, []).append(parameter)
        return sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.example:
            with formatter.section("Example"):
                formatter.write(textwrap.indent(self.example, "  ") + "\n")
        by_name = {parameter.name: parameter for parameter in self.params}
        main = [by_name[name] for name in self.main_flags]
        others = {
            title: [p for p in own if p not in main] for title, own in self.sections().items()
        }
        for title, parameters in ({"Main flags": main} | others).items():
            if rows := [row for p in parameters if (row := p.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def settings_command(
    kind: type[S], *, takes_run: bool = False, example: str = "", main_flags: Sequence[str] = ()
) -> Callable[[Callable[[S, bool], None]], click.Command]:
    """Makes a command of `function(settings, as_json)`, with `--config` and `--json` added.

    With `takes_run`, an argument may take the place of `--adapter` or `--model`.
    """

    def decorate(function: Callable[[S, bool], None]) -> click.Command:
        def run(config: str | None, as_json: bool, **values: Any) -> None:
            source = click.get_current_context().get_parameter_source
            given = {k: v for k, v in values.items() if source(k) is not ParameterSource.DEFAULT}
            if given.get("log_metrics") == "":
                given["log_metrics"] = True
            if "run" in given:
                given = with_run(given, given.pop("run"))
            elif takes_run and not (config or given.keys() & {"model", "adapter"}):
                raise InputError(f"Name a run or a model: pmetal {command.name} output/grpo")
            function(resolve(kind, given, config, inherit), as_json)

        command = SectionedCommand(function.__name__, callback=run, help=function.__doc__)
        command.titles, command.example, command.main_flags = {}, example, main_flags
        if takes_run:
            command.params.append(click.Argument(["run"], required=False, type=click.Path()))
        # A setting that a command declares again stays in the section that first had it.
        homes = {name: s for s in kind.__mro__ for name in inspect.get_annotations(s)}
        for section in kind.__mro__:
            for name in inspect.get_annotations(section):
                if name in kind.model_fields and homes[name] is section:
                    command.titles[name] = section.__doc__ or "Options"
                    command.params.append(_option(name, kind.model_fields[name]))
                if name == "algorithm":
                    command.titles["dapo"] = command.titles[name]
                    command.params.append(
                        click.Option(["--dapo"], is_flag=True, help="Short for --algorithm dapo.")
                    )
        command.params += [
            click.Option(["--config"], type=click.Path(), help="Read settings from a TOML file."),
            click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
        ]
        return command

    return decorate


def print_json(result: Mapping[str, Any]) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def _option(name: str, field: FieldInfo) -> click.Option:
    extra = typing.cast(dict[str, Any], field.json_schema_extra)
    names = [flag(name), *extra["also"], name]
    text = field.description or ""
    if type(field.default) in (int, float, str) and field.default != "":
        text += f"  [default: {field.default}]"
    options: dict[str, Any] = {"help": text, "metavar": extra["metavar"] or None}
    if name in MAY_BE_PATHS:
        options["shell_complete"] = click.Path().shell_complete

    kind = _first(field.annotation)
    if typing.get_origin(kind) is list:
        kind, options["multiple"] = _first(typing.get_args(kind)[0]), True
    if kind is bool:
        if field.default is None:
            names[0] += "/" + flag(f"no_{name}")
        return click.Option(names, is_flag=True, default=None, **options)
    if field.default is False:  # a flag whose value may be left out
        options |= {"is_flag": False, "flag_value": ""}
    if typing.get_origin(kind) is Literal:
        return click.Option(names, type=click.Choice(typing.get_args(kind)), **options)
    return click.Option(names, type=_TYPES[kind], **options)


def _first(annotation: Any) -> Any:
    """The type that a flag parses to: the first member of a union, or else the type itself."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation)[0] if is_union else annotation
