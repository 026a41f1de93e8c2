"""Public corpora: fetched once into the cache, and checked by SHA-256."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from steadytrain.data.cache import cache_root
from steadytrain.errors import UsageError
from steadytrain.files.io import replacing, sha256

log = logging.getLogger(__name__)


def download(corpus: str, url: str, checksums: Mapping[str, str]) -> Path:
    """Returns the cache's folder for `corpus`, after fetching each missing file of `checksums` and verifying all."""
    folder = cache_root() / "downloads" / corpus
    for name, expected in checksums.items():
        path, address = folder / name, f"{url.rstrip('/')}/{name}"
        if path.exists():
            _check(path, expected, f"{path} has the wrong checksum", "Delete it to download it again")
            continue
        with replacing(path) as temporary:
            problem = _fetch(address, temporary)
            if problem:
                wanted = "".join(f"\n  {url.rstrip('/')}/{name}" for name in checksums)
                raise UsageError(
                    f"Cannot download {address}: {problem}\n"
                    f"Put these files in {folder}, or in a folder that you give as data.path:{wanted}"
                )
            _check(temporary, expected, f"The download of {address} has the wrong checksum", "Try again")
    return folder


def _check(path: Path, expected: str, problem: str, remedy: str) -> None:
    if (found := sha256(path)) != expected:
        raise UsageError(
            f"{problem}: SHA-256 {found}, not {expected}. {remedy}, or give your own copy as data.path."
        )


def _fetch(address: str, path: Path) -> Exception | None:
    import http.client
    import urllib.request

    from tqdm import tqdm

    log.info("Downloading %s", address)
    try:
        with urllib.request.urlopen(address, timeout=30) as response, path.open("wb") as file:
            total = int(response.headers.get("Content-Length", 0)) or None
            name = address.rsplit("/", 1)[-1]
            with tqdm.wrapattr(response, "read", total=total, desc=name, disable=None) as counted:
                shutil.copyfileobj(counted, file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return error
    return None
