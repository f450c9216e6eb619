"""Atomic writes, existence checks and directory listings, for local paths and fsspec URLs."""

import os
import posixpath
import shutil
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


def write_file_atomically(path: str | os.PathLike, content: bytes) -> None:
    """Write `content` to a temporary file beside `path`, and then move it to `path`.

    Missing parent directories are created. If the write fails, an earlier file at `path` is unchanged and
    the temporary file is removed.
    """
    url = os.fspath(path)
    # Lightning writes checkpoints in a transaction on fsspec's cached instance, possibly in another thread.
    # A write through that instance would be deferred until the transaction ends, or discarded with it.
    file_system, file_path = url_to_fs(url, expand=False, skip_instance_cache=True)
    if isinstance(file_system, LocalFileSystem):
        _write_local_file(Path(file_path), content)
        return
    _write_remote_file(file_system, file_path, content)
    cached_file_system, _ = url_to_fs(url, expand=False)
    cached_file_system.invalidate_cache(posixpath.dirname(file_path))


def write_text_atomically(path: str | os.PathLike, text: str) -> None:
    """Write `text` as UTF-8. Surrogates, which undecodable file names contain, are backslash-escaped."""
    write_file_atomically(path, text.encode(errors="backslashreplace"))


def file_exists(path: str) -> bool:
    """Return whether `path` exists. It is False for "", and for a URL whose client cannot be created."""
    if not path:
        return False
    try:
        file_system, file_path = url_to_fs(path, expand=False)
    except Exception:  # Each client has its own error types for a missing package or configuration.
        return False
    return file_system.exists(file_path)


def list_files(directory: str | os.PathLike, recursive: bool = True) -> list[str]:
    """Return the sorted paths of the files in `directory`, relative to it and separated by "/".

    Symbolic links are followed. A subdirectory with several paths is listed once, under a path without a
    link if it has one. The result is empty if `directory` does not exist.
    """
    file_system, root = url_to_fs(os.fspath(directory), expand=False)
    if isinstance(file_system, LocalFileSystem):
        return sorted(path.relative_to(root).as_posix() for path in _iter_local_files(Path(root), recursive))
    file_system.invalidate_cache(root)
    paths = file_system.find(root, maxdepth=None if recursive else 1)
    return sorted(posixpath.relpath(path, root) for path in paths)


def _iter_local_files(root: Path, recursive: bool) -> Iterator[Path]:
    # Ancestors count as visited, so that a link to one of them does not add the siblings of `root`.
    visited = set(root.resolve().parents)
    pending = deque([root])
    while pending:
        directory = pending.popleft()
        if directory.resolve() in visited:
            continue
        visited.add(directory.resolve())
        with suppress(OSError):
            for path in sorted(directory.iterdir()):
                if not path.is_dir():
                    yield path
                elif recursive and path.is_symlink():
                    pending.append(path)  # After all real directories, which take precedence.
                elif recursive:
                    pending.appendleft(path)


def _create_temporary_name() -> str:
    """Return a file name that matches none of the patterns by which runs and checkpoints are found."""
    return f".{uuid.uuid4().hex}.tmp"


def _write_local_file(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # A device or a pipe, such as /dev/stdout, must not be replaced.
        path.write_bytes(content)
        return
    target_path = path.resolve()  # Replace the target of a link, and keep the link.
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(_create_temporary_name())
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # There may be no earlier file, and some mounts have no permission bits.
            shutil.copymode(target_path, temporary_path)
        temporary_path.replace(target_path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def _write_remote_file(file_system: AbstractFileSystem, path: str, content: bytes) -> None:
    directory = posixpath.dirname(path)
    with suppress(PermissionError):  # Write access to a bucket does not imply permission to create it.
        file_system.makedirs(directory, exist_ok=True)
    temporary_path = posixpath.join(directory, _create_temporary_name())
    try:
        with file_system.open(temporary_path, "wb") as file:
            file.write(content)
        if type(file_system).mv is AbstractFileSystem.mv:
            # The default `mv` also copies and deletes, but reads characters such as "[" as wildcards.
            file_system.cp_file(temporary_path, path)
        else:
            file_system.mv(temporary_path, path)
    finally:
        with suppress(Exception):  # It is gone after `mv`, and a second error must not hide the first.
            file_system.rm_file(temporary_path)
