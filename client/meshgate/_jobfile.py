"""Job files: a job's name and settings, in YAML or JSON."""

from __future__ import annotations

import difflib
import json
import os
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from meshgate import _limits as limits
from meshgate import _readers as read
from meshgate._errors import InvalidRequestError
from meshgate._jobspec import SETTING_NAMES, JobSpec, Stated, read_settings
from meshgate.specs import ModelSpec, describe

VERSION = 1
MOST_BYTES = 1 << 20
_KEYS = ("version", "job", *SETTING_NAMES)
# What people write whose spelling does not lead to the key that they mean.
_MEANT = {"name": "job", "model": "pinned_model", "apiversion": "version", "mesh": "topology"}


@dataclass(frozen=True)
class JobFile:
    job: str
    settings: Stated
    pinned_model: ModelSpec | None

    @classmethod
    def read(cls, path: str) -> JobFile:
        """`path` may be "-". Raises InvalidRequestError, with the file's name and the cause."""
        try:
            if path == "-":
                return cls._parse(sys.stdin.buffer.read(MOST_BYTES + 1), Path())
            with Path(path).open("rb") as file:
                return cls._parse(file.read(MOST_BYTES + 1), Path(path).parent)
        except OSError as error:
            why = error.strerror or str(error)
        except (TypeError, ValueError) as error:
            why = str(error)
        except RecursionError:
            why = "it is nested too deeply"
        raise InvalidRequestError(f"{'standard input' if path == '-' else path}: {why}")

    @classmethod
    def _parse(cls, data: bytes, folder: Path) -> JobFile:
        if len(data) > MOST_BYTES:
            raise ValueError(f"a job file has at most {MOST_BYTES:,} bytes")
        given = _document(data)
        if not isinstance(given, dict):
            raise ValueError("expected `key: value` lines, among them `job` and `topology`")
        # A later version may have keys that this one lacks, so the version is checked first.
        version = given.pop("version", None)
        if version is not None and read.named("version", read.whole, version) != VERSION:
            raise ValueError(f"the file has version {version}, and this meshgate reads {VERSION}")
        for key in given:
            _check_key(key)
        for key, example in (("job", "gpt2"), ("topology", "dp=4,tp=2")):
            if given.get(key) is None:
                raise ValueError(f"it needs a line such as `{key}: {example}`")

        job = read.named("job", read.text, given.pop("job"))
        if isinstance(axes := given["topology"], dict):
            given["topology"] = {
                axis: read.named(f"topology: the size of {axis!r}", read.positive, size)
                for axis, size in axes.items()
            }
        pin = None
        if "pinned_model" in given:
            pin = _pinned_model(given["pinned_model"], folder)
            given["pinned_model"] = pin.digest
        settings = read_settings(given)
        JobSpec(**settings)
        return cls(job, settings, pin)


class _Loader(yaml.SafeLoader):
    """Leaves values as the text that was typed, as a flag's would be.

    YAML's own guesses would turn `run_id: 010` into 8, `1.10` into 1.1 and `job: no` into False.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].endswith(":null")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        _unique((self.construct_object(key), None) for key, _ in node.value)
        return mapping

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node | None:
        if self.check_event(yaml.AliasEvent):  # type: ignore[no-untyped-call]
            # A few lines of them can stand for gigabytes, and one job has nothing to repeat.
            mark = self.peek_event().start_mark  # type: ignore[no-untyped-call]
            raise ValueError(f"line {mark.line + 1}: a value that starts with * needs quotes")
        return super().compose_node(parent, index)


def _document(data: bytes) -> Any:
    try:  # JSON comes first, as it may be indented with tabs and YAML may not.
        return json.loads(data, object_pairs_hook=_unique, parse_float=str)
    except (json.JSONDecodeError, UnicodeDecodeError):
        pass
    try:
        documents = [one for one in yaml.load_all(data, _Loader) if one is not None]
    except yaml.MarkedYAMLError as error:
        raise ValueError(_complaint(error)) from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"not text at position {error.position}: save it as UTF-8") from None
    if len(documents) > 1:
        raise ValueError(f"it has {len(documents)} documents, and a job file holds one job")
    return documents[0] if documents else None


def _complaint(error: yaml.MarkedYAMLError) -> str:
    where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
    if "'\\t'" in (error.problem or ""):
        return f"{where}YAML takes spaces here, not a tab"
    if "alias" in (error.context or ""):
        return f"{where}a value that starts with * needs quotes"
    began = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"{where}{error.problem}" + (f" ({error.context}{began})" if error.context else "")


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _check_key(key: object) -> None:
    if key in _KEYS:
        return
    spelled = str(key).strip().lower()[: limits.NAME]
    close = [_MEANT[spelled]] if spelled in _MEANT else difflib.get_close_matches(spelled, _KEYS, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(_KEYS)}"
    raise ValueError(f"there is no key {key!r}; {hint}")


def _pinned_model(value: object, folder: Path) -> ModelSpec:
    """An empty one is refused: a template's unset variable must not switch the gate off."""
    if not (isinstance(value, str) and value.strip()):
        raise ValueError("pinned_model must be a path; to pin no model, leave the key out")
    path = folder / os.path.expanduser(value.strip())  # noqa: PTH111 (Path's may raise)
    try:
        return describe(path)
    except OSError as error:
        raise ValueError(f"pinned_model: {path}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"pinned_model: {error}") from None
