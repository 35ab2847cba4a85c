"""The files in a folder of data that are not data, told by their paths.

The path of a folder ends with "/".
"""

import re
from collections.abc import Container

from feedline import storage

_OTHER_TOOLS = re.compile(
    r"""(?:^|(?<=/))(?:
        # Spark and Hadoop: attempts, commit marks and summaries
        (?:_temporary|_spark_metadata|_logs|__magic[^/]*)/
        | (?:_SUCCESS|_(?:common_)?metadata|_(?:started|committed)_[^/]*|[^/]*\._COPYING_)$
        # Delta
        | (?:_delta_log|_delta_index|_change_data|_symlink_format_manifest)/
        # Iceberg
        | metadata/(?:[^/]*\.metadata\.json(?:\.gz)?|[^/]*\.avro|version-hint\.text)$
    )""",
    re.VERBOSE,
)
_OWN_FOLDER = re.compile(r"(?:^|(?<=/))([^/]*\.(?:meta|partial))/")
_LOCK_OF_OUTPUT = ".partial/feedline.lock"
_TABLE_LOG = re.compile(r"(.*)/(?:_delta_log/|metadata/[^/]*\.metadata\.json(?:\.gz)?)", re.DOTALL)


def is_hidden(path: str) -> bool:
    return any(name.startswith((".", "__MACOSX")) for name in path.split("/"))


def own_folder(path: str, besides: Container[str] = ()) -> str | None:
    """The `P.meta/` or `OUTPUT.partial/` of feedline's in which this lies, if any.

    Names in `besides` do not count.
    """
    for found in _OWN_FOLDER.finditer(path):
        if found[1] not in besides:
            return path[: found.end()]
    return None


def is_feedlines(folder: str) -> bool:
    """Whether feedline made what `own_folder` found. Users' folders may have such names too."""
    mark = "manifest.json" if folder.endswith(".meta/") else "feedline.lock"
    return storage.exists(folder + mark)


def unfinished_outputs(pattern: str, base: str | None = None) -> list[str]:
    """The outputs that a glob would match if the jobs that write them had finished."""
    if storage.has_high_latency(storage.resolve(pattern, base)):
        return []  # an output for a bucket is built elsewhere, so spare the requests
    locks = storage.glob(pattern + _LOCK_OF_OUTPUT, base)
    return [path.removesuffix(_LOCK_OF_OUTPUT) for path in locks]


def other_tools_part(path: str, besides: Container[str] = ()) -> str | None:
    """The path up to the folder or file of Spark's, Hadoop's, Delta's or Iceberg's in it, if any.

    Names in `besides` do not count.
    """
    for found in _OTHER_TOOLS.finditer(path):
        if found[0].split("/")[0] not in besides:
            return path[: found.end()]
    return None


def table_of_log(path: str) -> str | None:
    """The folder of the Delta or Iceberg table whose log of versions this is, if it is one."""
    found = _TABLE_LOG.fullmatch(path)
    return found[1] if found else None
