"""Who may read a written file: whoever could read the one that it replaces, but no one who cannot read its source."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from optimizer.graph.blobs import SourceFile

_ACL = "system.posix_acl_access"


def creation_mode(sources: Sequence[SourceFile]) -> int:
    """The most that a new file which is made from `sources` allows."""
    for_group = 0o060 if all(source.status.st_mode & stat.S_IRGRP for source in sources) else 0
    for_others = 0o006 if all(source.status.st_mode & stat.S_IROTH for source in sources) else 0
    return 0o600 | for_group | for_others


def set_access(path: Path, template: Path | None, sources: Sequence[SourceFile]) -> None:
    """Give `path` the owner, group, mode and attributes of `template`, as far as we may and as `sources` allow."""
    if sys.platform == "win32":
        return
    private = [source for source in sources if not source.status.st_mode & stat.S_IROTH]
    mode = stat.S_IMODE((template or path).stat().st_mode)
    if template:
        for name, content in _attributes(template).items():
            with suppress(OSError):
                os.setxattr(path, name, content)
        if not _take_ownership(path, template.stat()):
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # to another group, what it gives to anyone
        if not os.access(template, os.W_OK):
            mode |= stat.S_IWUSR  # or the next run could not replace it
    elif private and mode & stat.S_IRGRP:
        with suppress(OSError):
            os.chown(path, -1, private[0].status.st_gid)
    for source in private:
        same_readers = (source.status.st_gid, _acl(source.path)) == (path.stat().st_gid, _acl(path))
        mode &= ~stat.S_IRWXO
        if not (same_readers and source.status.st_mode & stat.S_IRGRP):
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(path.stat().st_mode):
        path.chmod(mode)


def describe_access(status: os.stat_result) -> str:
    return f"owner {status.st_uid}:{status.st_gid} and mode {stat.S_IMODE(status.st_mode):o}"


def _take_ownership(path: Path, old: os.stat_result) -> bool:
    """Whether the group could be kept. Only root can give a file to another owner."""
    for owner in (old.st_uid, -1):
        with suppress(OSError):
            os.chown(path, owner, old.st_gid)
            break
    return path.stat().st_gid == old.st_gid


def _acl(path: Path) -> bytes | None:
    return _attributes(path).get(_ACL)


def _attributes(path: Path) -> dict[str, bytes]:
    with suppress(OSError, AttributeError):  # not every system has them
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return {}
