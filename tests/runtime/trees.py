"""Folders as plain values, to build and to compare."""

from pathlib import Path


def plant(root: Path, files: dict[str, str | bytes]) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def snapshot(root: Path) -> dict[str, object]:
    """Every name below `root` with its mode, owner, and bytes or link target."""

    def describe(path: Path) -> object:
        status = path.lstat()
        content = path.readlink() if path.is_symlink() else path.read_bytes() if path.is_file() else None
        return oct(status.st_mode), status.st_uid, status.st_gid, content

    return {str(path.relative_to(root)): describe(path) for path in sorted(root.rglob("*"))}
