"""Telling a user's files from installed ones, and naming their lines."""

import os
import site
import sysconfig

from stepbench import places, text

PACKAGE = f"{places.PACKAGE}{os.sep}"
INSTALLED = tuple(
    os.path.abspath(folder) + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
NOT_INPUTS = (*INSTALLED, PACKAGE, "/proc/", "/sys/")


def is_users(path: str | None) -> bool:
    if path is None or path.startswith(NOT_INPUTS):
        return False
    path = os.path.abspath(path)  # A cluster's modules put further package folders on the path.
    return not (
        path.startswith(NOT_INPUTS) or "/site-packages/" in path or "/dist-packages/" in path
    )


def name_of(place: tuple[str, int]) -> str:
    """Name a line of a file as a result shows it, without the folders of this machine."""
    file = place[0].rpartition("-packages/")[2]
    if os.path.isabs(file):
        file = text.anonymous(file) if ".." in (near := os.path.relpath(file)) else near
    return f"{file}:{place[1]}"
