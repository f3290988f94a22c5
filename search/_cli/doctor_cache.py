"""Measures for `doctor` what yolosweep keeps in this machine's cache folder."""

from search._cli.doctor_checks import Check
from trainers._io import disk_cache
from trainers._io.errors import InputError
from trainers._io.files import cache_folder


def cache_check() -> Check:
    folder = cache_folder()
    try:
        entries = disk_cache.entries()
        limit = disk_cache.limit_bytes(entries)
        sizes = {path.name: disk_cache.bytes_in(path) for path in folder.glob("*")}
    except InputError as error:
        return Check("cache", "failed", str(error))
    except OSError as error:
        return Check("cache", "warning", f"{folder} cannot be read: {error.strerror}. Set XDG_CACHE_HOME to another")
    pictures, datasets = sizes.pop(disk_cache.PICTURES, 0), sizes.pop(disk_cache.DATASETS, 0)
    detail = (
        f"{folder} has {_size(pictures)} of decoded images and {_size(datasets)} of copied datasets, which may take "
        f"{_size(limit)} together, and {_size(sum(sizes.values()))} of other files"
    )
    if sum(entry.size for entry in entries) > limit:
        remedy = f"The next sweep removes what is not in use. To keep more, set {disk_cache.LIMIT_VARIABLE}"
        return Check("cache", "warning", f"{detail}. {remedy}")
    return Check("cache", "ok", detail)


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
