"""Prints the help of every command, without the Python types and ranges that Typer would show.

Typer has no setting for that, and its renderer differs between versions. So this module replaces documented
methods of Click's commands, and reads only what an option was declared with. Parsing and its errors stay Typer's.
"""

from collections import defaultdict
from functools import partial
from typing import Any

from typer.core import TyperGroup

# Options accept these names, but the help does not list them.
_OLD_SPELLINGS = ("--as", "--replay")


def _placeholder(parameter: Any) -> str:
    """What the help shows in place of a value, such as FILE."""
    if getattr(parameter, "is_flag", False):
        return ""
    name = str(parameter.metavar or parameter.name.upper())
    if parameter.param_type_name == "option":
        return name
    name = name if parameter.required or name.startswith("[") else f"[{name}]"
    return name if parameter.nargs == 1 or "..." in name else f"{name}..."


def _usage_pieces(command: Any, _: object) -> list[str]:
    arguments = [each for each in command.params if each.param_type_name == "argument" and not each.hidden]
    subcommand = [command.subcommand_metavar] if isinstance(command, TyperGroup) else []
    return ["[OPTIONS]", *map(_placeholder, arguments), *subcommand]


def _paragraphs(text: str | None) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in (text or "").split("\n\n")]


def _panels(command: Any, context: Any) -> dict[str, list[tuple[str, str]]]:
    """The rows of each panel, by its title. A row has what the user types, and what that does."""
    panels: dict[str, list[tuple[str, str]]] = defaultdict(list, Arguments=[], Options=[])
    for param in (param for param in command.get_params(context) if not param.hidden):
        is_option, text = param.param_type_name == "option", param.help or ""
        flags = (*param.opts, *param.secondary_opts) if is_option else ()
        names = ", ".join(flag for flag in flags if flag not in _OLD_SPELLINGS)
        if param.show_default and type(param.default) in (int, float, str):
            text += f" Default: {str(param.default).removesuffix('.0')}."
        title = getattr(param, "rich_help_panel", None) or ("Options" if is_option else "Arguments")
        panels[title].append((f"{names} {_placeholder(param)}".strip(), text))
    for name in command.list_commands(context) if isinstance(command, TyperGroup) else ():
        if (child := command.get_command(context, name)) and not child.hidden:
            panels["Commands"].append((name, _paragraphs(child.help)[0]))
    return {title: rows for title, rows in panels.items() if rows}


def _print_help(command: Any, context: Any, _: object) -> None:
    from rich.console import Console
    from rich.panel import Panel
    from rich.table import Column, Table

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(command.get_usage(context), *_paragraphs(command.help), sep="\n\n", end="\n\n")
    for title, rows in _panels(command, context).items():
        table = Table.grid(Column(style="bold cyan", max_width=36, overflow="fold"), Column(), padding=(0, 2))
        for row in rows:
            table.add_row(*row)
        console.print(Panel(table, title=title, title_align="left", border_style="dim"))


def with_plain_help(command: Any) -> Any:
    """Replaces a Click command's help. Subcommands get theirs on lookup, as a group may create them that late."""
    if command:
        command.format_help = partial(_print_help, command)
        command.collect_usage_pieces = partial(_usage_pieces, command)
    if find := getattr(command, "get_command", None):
        command.get_command = lambda context, name: with_plain_help(find(context, name))
    return command
