"""Reading the command line's flags, however they are spelt, and its config file."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from . import __version__
from .engine.errors import TagloomError, suggestion
from .engine.files import typed_path
from .engine.importers.reading import read_recipe
from .engine.settings import SECTIONS, Setting, schema
from .engine.settings.config import overlaid

Values = dict[str, Any]
# What runs it; its positional argument's name, count and help; and its flags.
Command = tuple[Callable[[Values], None], tuple[str, str | None, str] | None, list[Setting]]
_GROUPS = {title: schema(*groups) for title, groups in SECTIONS.items()}
_TAG_LISTS = ("--add_tags", "--remove_tags", "--rename_tags", "--tag_weights", "--with_tag", "--without_tag")
_ONE_ONLY = {"--trigger": "Give it once, with commas between its words.", "--folder": "Edit one folder at a time."}


def read_flags(arguments: Sequence[str], commands: Mapping[str, Command]) -> Values:
    if arguments[0] not in commands and not arguments[0].startswith("-"):
        raise TagloomError(f"Unknown command '{arguments[0]}'. {suggestion(arguments[0], commands)}")
    flags = {}
    if arguments[0] in commands:
        flags = {flag.name: flag for flag in commands[arguments[0]][2]}
    typed = vars(_parser(commands).parse_args(list(_gathered(_spell_out(arguments, flags)))))
    values = typed | {name: flags[name].parse(value) for name, value in typed.items() if name in flags}
    if values.get("config"):
        imported = read_recipe(typed_path(values["config"]), data=values.get("data"))
        return overlaid(imported.values(), values)
    return values


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TagloomError(f"{message}. See: {self.prog} --help")


def _parser(commands: Mapping[str, Command]) -> argparse.ArgumentParser:
    parser = _Parser(prog="tagloom", description="Train diffusion models on captions shuffled anew each epoch.")
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(dest="command", required=True)
    for name, (action, positional, flags) in commands.items():
        command = choices.add_parser(
            name,
            help=action.__doc__,
            description=action.__doc__,
            usage=f"tagloom {name} {positional[0].upper() + ' ' if positional else ''}[flags]",
            epilog="Flags take hyphens or underscores. Turn a switch off with --no_NAME or --NAME false.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if positional:
            command.add_argument(positional[0], nargs=positional[1], metavar=positional[0].upper(), help=positional[2])
        groups = {title: command.add_argument_group(title) for title in _GROUPS}
        for flag in flags:
            if flag.default is None:
                default = ""
            else:
                default = f" Default: {str(flag.default).lower()}."
            if flag.kind is bool:
                shape = "[true|false]"
            elif flag.choices or flag.kind is str:
                shape = "|".join(flag.choices)
            else:
                shape = "N"
            group = next((groups[title] for title in _GROUPS if flag in _GROUPS[title].values()), command)
            group.add_argument(f"--{flag.name}", metavar=shape or None, help=flag.help + default)
    return parser


def _gathered(arguments: Iterable[str]) -> Iterator[str]:
    """Of a flag that is given twice the last counts, so that one gets the tags of those before it."""
    given: dict[str, str] = {}
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag in _TAG_LISTS and flag in given:
            value = f"{given[flag]}, {value}"
        elif flag in _ONE_ONLY and given.get(flag, value) != value:
            raise TagloomError(f"{flag} is given twice", _ONE_ONLY[flag])
        given[flag] = value
        yield flag + equals + value


def _spell_out(arguments: Sequence[str], flags: Mapping[str, Setting]) -> Iterator[str]:
    """Each flag as `--its_name=value`, however it was typed."""
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        if not argument.startswith("--") or argument in ("--help", "--version"):
            yield argument
            continue
        typed, equals, value = argument[2:].partition("=")
        name = typed.replace("-", "_")
        if (negated := flags.get(name.removeprefix("no_"))) and name not in flags and negated.kind is bool:
            name = negated.name
            value = "false"
        elif name not in flags:
            remedy = "Name the command first. See: tagloom --help"
            if flags:
                remedy = suggestion(name, flags)
            raise TagloomError(f"Unknown flag --{typed}. {remedy}")
        elif not equals and flags[name].kind is bool:
            value = "true"
            if rest and rest[0].lower() in ("true", "false", "yes", "no", "on", "off"):
                value = rest.pop(0)
        elif not equals:
            if not rest or rest[0].startswith("--"):
                raise TagloomError(f"--{typed} needs a value. {flags[name].help}")
            value = rest.pop(0)
        yield f"--{name}={value}"
