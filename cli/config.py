"""Defaults for the options, from `[tool.opt]` in pyproject.toml or from `--config`."""

import os
from pathlib import Path
from typing import Any

import click

from optimizer.errors import UsageError, concerning, unknown_name

CONFIG_PATH = "opt.config"
"""The key under which the context's `meta` holds the file that was read."""
_DEFAULT_COMMAND_ONLY = ("output", "reports")
"""A setting of these would make one command overwrite the files of another."""
_BENCH_ONLY = ("threads", "seconds", "profile")


def apply_config(context: click.Context, parameter: click.Parameter, given: str | None) -> None:
    if context.resilient_parsing or given == "none":
        return
    path = Path(given) if given else _nearest_pyproject()
    context.meta[CONFIG_PATH] = path
    if path is None or not (table := _read_table(path, explicit=bool(given))):
        return
    root = context.find_root().command
    optimize = root.resolve_command(context, [""])[1] if isinstance(root, click.Group) else root
    assert optimize is not None
    options = {
        _key(spelling): (option, spelling in option.secondary_opts)
        for command in (*getattr(root, "commands", {}).values(), optimize)
        for option in command.params
        if command is optimize or option.name in _BENCH_ONLY
        if isinstance(option, click.Option) and option.expose_value
        for spelling in (*option.opts, *option.secondary_opts, option.name or "")
    }
    context.default_map = {}
    keys: dict[click.Option, str] = {}
    for key, setting in table.items():
        if _key(key) not in options:
            raise UsageError(f"{path}: {unknown_name('key', key, options)}")
        option, negated = options[_key(key)]
        if (earlier := keys.setdefault(option, key)) != key:
            raise UsageError(f"{path}: the keys '{earlier}' and '{key}' set the same option; keep one")
        try:
            converted = option.type_cast_value(context, _as_arguments(option, setting, path.parent))
        except click.BadParameter as error:
            raise UsageError(f"{path}: key '{key}': {error.message}") from None
        if option.name and (context.command is optimize or option.name not in _DEFAULT_COMMAND_ONLY):
            context.default_map[option.name] = not converted if negated else converted


def _nearest_pyproject() -> Path | None:
    here = Path.cwd()
    return next((file for folder in (here, *here.parents) if (file := folder / "pyproject.toml").is_file()), None)


def _read_table(path: Path, explicit: bool) -> dict[str, Any]:
    from optimizer.targets.profile import read_toml

    with concerning(str(path)):
        document = read_toml(path)
    tools = document.get("tool")
    table = tools.get("opt") if isinstance(tools, dict) else None
    if table is None:
        return document if explicit and path.name != "pyproject.toml" else {}
    if not isinstance(table, dict):
        raise UsageError(f"{path}: tool.opt must be a table, written [tool.opt]")
    return table


def _key(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("_", "-")


def _as_arguments(option: click.Option, setting: object, folder: Path) -> list[str] | str:
    """The setting as it would be typed. A table stands for NAME=VALUE pairs."""
    if isinstance(setting, dict) and option.multiple:
        setting = [f"{name}={item}" for name, item in setting.items()]
    elif option.name in ("input_shapes", "test_shapes") and isinstance(setting, list) and int in map(type, setting):
        setting = str(setting)
    items = setting if option.multiple and isinstance(setting, list) else [setting]
    if any(isinstance(item, list | dict) or (isinstance(item, bool) and not option.is_flag) for item in items):
        wanted = "a list of values" if option.multiple else "a single value"
        raise click.BadParameter(f"{setting!r} is not {wanted} for it")
    texts = [_relative_to(folder, option, str(item)) for item in items]
    return texts if option.multiple else texts[0]


def _relative_to(folder: Path, option: click.Option, text: str) -> str:
    """Paths in a file of settings start at that file's folder."""
    is_profile = option.name == "target" and (text.endswith(".toml") or (folder / text).is_file())
    if not (text and (is_profile or isinstance(option.type, click.Path))):
        return text
    may_be_named = option.name == "input_data" and not os.path.exists(folder / text)
    name, equals, path = text.rpartition("=") if may_be_named else ("", "", text)
    return f"{name}{equals}{folder / os.path.expanduser(path)}{'/' * path.endswith('/')}"
