"""Finds the files of `config/` and `systemd/`, in a wheel or in a checkout."""

from pathlib import Path


def path(relative: str) -> Path:
    package = Path(__file__).parent
    share = package / "share"
    return (share if share.is_dir() else package.parent.parent) / relative
