"""Job files: the commands' options in TOML. The keys and their types come from the commands.

The top level serves every command that has the option, and a table such as [fit] serves one.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import click

from distcal.errors import InputError
from distcal.options import LITERAL, SQUARED
from distcal.storage.paths import PathName, locate, shown, storage_errors

FORMAT_VERSION = 1

Settings = dict[str, Any]

# `tomllib` recurses on brackets, and takes memory as the square of a dotted key's length.
_MOST_BYTES, _MOST_LEVELS, _LONGEST_WORD = 256_000, 8, 100
# A string may lack its end, so that no text is scanned twice.
_TOKEN = re.compile(
    r'"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*|(?P<word>[\w-]+)|[][{}.,=\n]",
    re.DOTALL,
)

# At the top level these are `run`'s alone, so that no other command writes over its results.
_RUN_ONLY = {"output", "summary", "report", "overwrite", "method", "partition_by", "save_model"}
_ALSO_VERIFIED = {"output", "summary", "method"}  # `verify` checks what `run` wrote, and promised.
# These speak of classes there, and the margins of `weights` have none.
_OF_CLASSES = {"margin", "margins", "output_prefix"}
_WRITTEN = {"output", "summary", "report", "model", "save_model"}

_STARTED = {"workers", "memory_limit"}
_JOINED = {"client", "scheduler", "scheduler_file"}
_TLS = {"tls_ca_file", "tls_cert", "tls_key"}
_RELAXED = {"bands", "slack", "penalty"}
_SOURCES_OF_PRIORS = {"model", "labelled"}
_IDLE_IN_RAKING = _RELAXED | {"order", "solver", "momentum", "gap"}
_DISPLACES = {
    **dict.fromkeys(_STARTED, _JOINED | _TLS),
    **dict.fromkeys(_JOINED, _JOINED | _STARTED),
    **dict.fromkeys([*_RELAXED, "order"], _RELAXED | {"method", "order"}),
    **dict.fromkeys(_SOURCES_OF_PRIORS, _SOURCES_OF_PRIORS),
    "distance": {"method"},
    "score": {"columns", "rescale_targets"},
    "columns": {"score"},
    "client": _JOINED | _STARTED | _TLS,
}


def without_rivals(settings: Settings, chosen: Settings) -> Settings:
    """Drop the settings that the `chosen` options, which take precedence, replace or rule out."""
    displaced = set(chosen).union(*(_DISPLACES.get(name, ()) for name in chosen))
    if chosen.get("method") == "rake":
        displaced |= _IDLE_IN_RAKING
    if chosen.get("order") == "auto":
        displaced |= {*LITERAL, "momentum"}
    if settings.get("order") == "auto" and chosen.keys() & LITERAL:
        displaced.add("order")
    if chosen.get("distance") not in SQUARED:
        displaced |= _needing_squares(settings)
    if settings.get("distance") not in SQUARED and _needing_squares(chosen):
        displaced.add("distance")
    return {name: value for name, value in settings.items() if name not in displaced}


def _needing_squares(settings: Settings) -> set[str]:
    solver = {"solver", "momentum"} if settings.get("solver") in ("dykstra", "qp") else set()
    return solver | ({"slack", "penalty"} & settings.keys())


def parameters(command: click.Command) -> dict[str, click.Parameter]:
    return {p.name: p for p in command.params if p.name and p.expose_value and p.name != "config"}


def require_known(names: Iterable[str], known: Collection[str], place: str) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else "--help lists the options."
            raise InputError(f"{place}: there is no option {name!r}. {advice}")


class JobFile:
    def __init__(self, path: PathName, commands: Mapping[str, click.Command]) -> None:
        self.path = os.fspath(path)
        self.name = name = shown(path)
        with storage_errors():
            document = _document(path)
        self.tables: dict[str, Settings] = {}
        for title in [k for k, v in document.items() if isinstance(v, dict) and k != "margin"]:
            if title not in commands:
                raise InputError(
                    f"{name}: [{title}] is not a command. The tables are {', '.join(commands)}."
                )
            known = parameters(commands[title])
            self.tables[title] = _settings(document.pop(title), known, f"{name}, under [{title}]")
        anywhere = {key for command in commands.values() for key in parameters(command)}
        self.shared = _settings(document, anywhere | {"format_version"}, name)

    def settings_for(self, command: click.Command) -> Settings:
        """Return a command's settings as flags would give them, with relative paths resolved."""
        known, own = parameters(command), self.tables.get(command.name or "", {})
        allowed = {"run": _RUN_ONLY, "verify": _ALSO_VERIFIED}.get(command.name or "", set())
        offered = known.keys() - (_RUN_ONLY - allowed)
        offered -= _OF_CLASSES if command.name == "weights" else set()
        inherited = {key: value for key, value in self.shared.items() if key in offered}
        settings = without_rivals(inherited, own) | own
        return {
            key: self._checked(known[key], value)
            for key, value in settings.items()
            if value != [] or key.startswith("try_")  # To try none is not the default.
        }

    def require_spared(self, command: click.Command, arguments: Settings) -> None:
        """Refuse to write a result over the job file, which --overwrite would otherwise allow."""
        for key in _WRITTEN & parameters(command).keys():
            path = arguments.get(key)
            if isinstance(path, str | os.PathLike) and locate(path) == locate(self.path):
                flag = f"--{key.replace('_', '-')}"
                raise InputError(f"{flag} {shown(path)} is the job file. Choose another path.")

    def _checked(self, parameter: click.Parameter, value: Any) -> Any:
        if not parameter.multiple and parameter.nargs == 1:
            return self._item(parameter, value)
        if isinstance(value, dict) and "=" in (parameter.metavar or ""):
            value = [f"{name}={setting}" for name, setting in value.items()]
        return [self._item(parameter, item) for item in _listed(value)]

    def _item(self, parameter: click.Parameter, value: Any) -> Any:
        if _takes_commas(parameter) and all(type(v) in (str, int, float) for v in _listed(value)):
            return ",".join(map(str, _listed(value)))
        kinds, wanted = _kinds(parameter)
        if type(value) not in kinds:
            raise InputError(f"{self.name}: {parameter.name} must be {wanted}.")
        if _is_path(parameter):
            return self._resolved(value)
        if (parameter.metavar or "").endswith("=FILE") and "=" in value:
            columns, _, path = value.partition("=")
            return f"{columns}={self._resolved(path.strip())}"
        try:
            return parameter.type.convert(value, parameter, None)
        except click.BadParameter as error:
            raise InputError(f"{self.name}: {parameter.name}: {error.message}") from error

    def _resolved(self, path: str) -> str:
        """Resolve a path from the job file's folder. A `Path` would mangle a folder at a URL."""
        if "://" in path or path == "-":
            return path
        return os.path.join(os.path.dirname(self.path), os.path.expanduser(path))  # noqa: PTH111, PTH118, PTH120


def _document(path: PathName) -> Settings:
    name = shown(path)
    try:
        with locate(path).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise InputError(
                f"{name} is over {_MOST_BYTES // 1000} kB, the limit for a job file. Check the "
                "path, or replace a long list of columns with input_prefix."
            )
        _require_shallow(text := content.decode("utf-8-sig"), name)
        document = tomllib.loads(text)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"There is no job file to read at {name}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{name} is not TOML in UTF-8: {error}.") from error
    version = document.pop("format_version", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"{name}: format_version must be a whole number, such as 1.")
    if version > FORMAT_VERSION:
        raise InputError(f"{name} has format {version}, from a later release. Upgrade distcal.")
    return document


def _require_shallow(text: str, name: str) -> None:
    depth = dots = 0
    for token in _TOKEN.finditer(text):
        mark = token[0]
        depth += (mark in ("[", "{")) - (mark in ("]", "}"))
        dots = 0 if mark in (",", "=", "\n") else dots + (mark == ".")
        if max(depth, dots + 1) > _MOST_LEVELS or len(token["word"] or "") > _LONGEST_WORD:
            line = text.count("\n", 0, token.start()) + 1
            raise InputError(
                f"{name}, line {line}: a job file is limited to {_MOST_LEVELS} levels of brackets "
                f"or dotted keys, and {_LONGEST_WORD} characters in a key or a number. Write each "
                "option as name = value, with text in quotes."
            )


def _settings(table: Settings, known: Collection[str], place: str) -> Settings:
    settings: Settings = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in settings:
            raise InputError(f"{place}: {name} is set twice, in two spellings.")
        settings[name] = value
    require_known(settings, known, place)
    return settings


def _kinds(parameter: click.Parameter) -> tuple[tuple[type, ...], str]:
    """Return the types that a value may have. Click would take 2.5 for 2, and true for 1."""
    if isinstance(parameter.type, click.types.BoolParamType):
        return (bool,), "true or false, without quotes"
    if isinstance(parameter.type, click.types.IntParamType):
        return (int,), "a whole number, without quotes"
    if isinstance(parameter.type, click.types.FloatParamType):
        return (int, float), "a number, without quotes"
    return (str,), "text in quotes" + ", or a list of such" * _takes_commas(parameter)


def _takes_commas(parameter: click.Parameter) -> bool:
    return "," in (parameter.metavar or "")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_path(parameter: click.Parameter) -> bool:
    return (
        isinstance(parameter, click.Argument)
        or isinstance(parameter.type, click.Path)
        or (parameter.metavar or "").split(".")[0] in ("FILE", "DIR", "OUT", "TABLE")
    )
