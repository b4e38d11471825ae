"""Flags made from the fields of EngineConfig and ServerConfig, and the way back."""

import argparse
from typing import Any

from northbridge.cli.config_file import read_config_file
from northbridge.cli.parser import LOOSE, Setting, UsageError
from northbridge.config import EngineConfig, vllm
from northbridge.config.options import Option, flag, options_of, read_options, unknown_setting
from northbridge.errors import Refusal
from northbridge.server.settings import ServerConfig

_METAVARS = {int: "N", float: "NUMBER", dict: "JSON"}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """MODEL, --config and a flag for each field of EngineConfig."""
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = (
        "Flags take dashes or underscores, and each switch has a --no- form. "
        "32k is 32,000 and 32K is 32,768."
    )
    parser.set_defaults(settings={})
    parser.add_argument("model", nargs="?", metavar="MODEL", help="A hub name or a folder.")
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE.yaml",
        help="Read flags from a file. The command line wins.",
    )
    parser.add_argument(LOOSE, action=Setting, help=argparse.SUPPRESS)
    _add_fields(parser, EngineConfig)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    _add_fields(parser, ServerConfig)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """What the file and the command line say, by field name and not yet typed."""
    typed = dict(args.settings)
    if args.model is not None and typed.setdefault("model", args.model) != args.model:
        raise UsageError(
            f"Two models were named: {args.model} and {typed['model']}.",
            "Name one. A switch takes no value: turn it off with its --no- form.",
        )
    files = [read_config_file(path) for path in args.config or ()]
    return {name: value for source in (*files, typed) for name, value in source.items()}


def engine_config(args: argparse.Namespace) -> EngineConfig:
    return configs(given_settings(args))[0]


def configs(settings: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    """Raises one Refusal with the problems of both."""
    problems: list[str] = []
    server_options = options_of(ServerConfig)
    server_values = read_options(ServerConfig, settings, problems)
    if "api_key" in settings and not all(server_values.get("api_key") or [""]):
        problems.append("--api-key is empty. Give a key, or leave it out to serve without one.")
    known = [*options_of(EngineConfig), *server_options, *vllm.NAMES]
    rest = {}
    for name, value in settings.items():
        if name not in known and vllm.family_of(name) is None:
            problems.append(unknown_setting(name, known))
        elif name not in server_options:
            rest[name] = value
    try:
        engine = EngineConfig.from_kwargs(**rest)
    except Refusal as refusal:
        raise Refusal([*problems, *refusal.problems]) from None
    if problems:
        raise Refusal(problems)
    return engine, ServerConfig(**server_values)


def _add_fields(parser: argparse.ArgumentParser, settings: type) -> None:
    groups: dict[str, Any] = {}
    for option in options_of(settings).values():
        title = option.metadata["group"]
        groups[title] = groups.get(title) or parser.add_argument_group(title)
        _add_flag(groups[title], option)


def _add_flag(group: Any, option: Option) -> None:
    names = [flag(option.name), *option.metadata.get("flags", ())]
    help = option.metadata["help"].replace("%", "%%")
    if option.default not in (None, False, ()):
        default = " ".join(option.default) if option.kind is tuple else option.default
        help += f" (default: {'on' if default is True else default})"
    common = {"action": Setting, "dest": option.name, "default": argparse.SUPPRESS}
    if option.kind is bool:
        negated = flag(f"no_{option.name}")
        shown, hidden = ([*names, negated], []) if option.default else (names, [negated])
        group.add_argument(*shown, nargs=0, help=help, **common)
        for name in hidden:
            group.add_argument(name, nargs=0, help=argparse.SUPPRESS, **common)
        return
    metavar = _METAVARS.get(option.kind, option.name.rpartition("_")[2].upper())
    if option.choices:
        metavar = "{" + ",".join(map(str, option.choices)) + "}"
    nargs = "+" if option.kind in (tuple, list) else None
    metavar = option.metadata.get("metavar", metavar)
    group.add_argument(*names, nargs=nargs, metavar=metavar, help=help, **common)
