"""The settings in force, and the mistakes in them that a start lets pass."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rfork.cli.doctor.finding import Finding, Level
from rfork.discovery.local import local_records
from rfork.errors import ForkError
from rfork.settings import Settings, misspelt_variables


def check(settings: Settings) -> Iterator[Finding]:
    """Return the findings about `settings` themselves."""
    values = settings.model_dump(mode="json", exclude_defaults=True)
    if "storage_config" in values:
        values["storage_config"] = "(not shown)"  # It may hold an object store's credentials.
    listed = [f"{key}={','.join(v) if isinstance(v, list) else v}" for key, v in values.items()]
    token = "a token is set" if settings.security.token else "no token"
    yield Finding(Level.OK, "settings", f"{' '.join(listed) or 'the defaults'}; {token}")
    for name, nearest in misspelt_variables().items():
        yield Finding(Level.NOTE, "settings", f"{name} is ignored", f"Did you mean {nearest}?")
    if settings.report_dir:
        yield _check_report_dir(settings.report_dir)
    try:
        yield Finding(Level.OK, "local seeds", f"{len(local_records())} under {tempfile.gettempdir()}")
    except ForkError as error:
        yield Finding(
            Level.FAIL,
            "local seeds",
            error.detail,
            "Point TMPDIR at a writable folder: `rfork drain` and peers on this host find seeds there.",
        )


def _check_report_dir(folder: Path) -> Finding:
    # The loader creates what is missing.
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return Finding(
            Level.FAIL,
            "report_dir",
            f"cannot write into {existing}: {error.strerror}",
            "Set `report_dir` to a writable folder.",
        )
    return Finding(Level.OK, "report_dir", f"{folder} is writable")
