"""Tells what kind of file a path is, by its content, and reads it."""

from __future__ import annotations

import importlib.util
import os
import zipfile
from pathlib import Path

from . import _checkpoints, _format
from ._nodes import SpecError
from ._spec import ModelSpec

_READS = "meshgate reads a saved spec, a .safetensors file, a Hugging Face folder or a .pt2"


def describe_path(given: str | os.PathLike[str], *, weights: bool) -> ModelSpec:
    if not os.fspath(given):
        raise SpecError("the path of the model is empty")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        if path.is_dir():
            return _checkpoints.describe_folder(path, weights=weights)
        return _describe_file(path, weights)
    except SpecError as error:
        raise SpecError(f"{os.fspath(given)}: {error}") from None


def _describe_file(path: Path, weights: bool) -> ModelSpec:
    with path.open("rb") as file:
        head = file.read(32)
        if _checkpoints.is_safetensors(head) or path.suffix == ".safetensors":
            return _checkpoints.describe_safetensors(path, weights=weights)
        if head.startswith(b"PK") or path.suffix == ".pt2":
            return _describe_archive(path, head, weights)
        if what := _checkpoints.foreign_format(head):
            raise SpecError(f"this is {what} ({_READS})")
        data = head + file.read(_format.MAX_JSON_BYTES)  # A pipe cannot be opened twice.
    if data and b"{" not in head.replace(b"\0", b"") and head.strip():
        raise SpecError(f"not a model file ({_READS})")
    document = _format.parse_json(data)
    if isinstance(document, dict) and document.keys() & {"model_type", "weight_map"}:
        raise SpecError("this is only a part of a Hugging Face model: give its folder")
    return ModelSpec(*_format.decode(document))


def _describe_archive(path: Path, head: bytes, weights: bool) -> ModelSpec:
    if not head.startswith(b"PK"):
        what = _checkpoints.foreign_format(head) or ("no zip archive" if head else "empty")
        raise SpecError(f"not an exported program: the file is {what}")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        members = []
    # Without its own directory, an archive can pass for a smaller one that is stored in it.
    if not any(member.header_offset == 0 for member in members):
        raise SpecError("the archive is cut short or damaged")
    names = {member.filename.rpartition("/")[2] for member in members}
    if not names & {"archive_format", "serialized_exported_program.json"}:
        raise SpecError(f"this is {_checkpoints.foreign_format(head) or 'an archive'} ({_READS})")
    if importlib.util.find_spec("torch") is None:
        raise SpecError("reading an exported program needs torch, which is not installed")
    from ._adapters.torch_export import describe_archive

    return describe_archive(path, weights=weights)
