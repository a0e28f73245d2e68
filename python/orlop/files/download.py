"""Downloads files into the Hugging Face cache, and goes on where an earlier attempt stopped.

The hub's own client starts again from nothing after a kill, and checks no hash over plain HTTP.
"""

import errno
import glob
import hashlib
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, utils

from orlop.errors import DownloadError
from orlop.files.atomic import lack_of_room
from orlop.files.cache import exclusive
from orlop.files.fetched import FetchedWeights
from orlop.files.model import part_names
from orlop.progress import Progress

TIMEOUT_S = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 20)
POLL_S = 0.1
"""Windows delivers Ctrl-C only between waits."""
READ_BYTES = 4 << 20
MAX_GIT_BYTES = 64 << 20
PARTIAL = ".partial"

Pieces = Generator[bytes, None, None]


class _Tally:
    """Counts and hashes a file's bytes as they pass, and reports how far they have come."""

    def __init__(self, size_bytes: int, etag: str, progress: Callable[[int, int], None]) -> None:
        self.size_bytes, self.done_bytes = size_bytes, 0
        self._etag, self._progress = etag, progress
        # A large file is named by the hash of its bytes, and a small one as git names it.
        kind = {40: "sha1", 64: "sha256"}.get(len(etag))
        prefixes = [b"", b"blob %d\0" % size_bytes][: 1 + (size_bytes <= MAX_GIT_BYTES)]
        self.hashes = [hashlib.new(kind, prefix) for prefix in prefixes] if kind else []

    def add(self, piece: bytes) -> None:
        for each in self.hashes:
            each.update(piece)
        self.done_bytes += len(piece)
        self._progress(min(self.done_bytes, self.size_bytes), self.size_bytes)

    def read(self, file: BinaryIO) -> None:
        while piece := file.read(READ_BYTES):
            self.add(piece)

    def is_sound(self) -> bool:
        matches = not self.hashes or self._etag in [each.hexdigest() for each in self.hashes]
        return self.done_bytes == self.size_bytes and matches


class _Missing:
    """A file that the cache lacks, and what earlier attempts have left of it."""

    def __init__(self, repository: str, name: str, target: Path, url: str, token: str | None):
        self.repository, self.name, self.target = repository, name, target
        facts = hf.get_hf_file_metadata(url, token=token, timeout=TIMEOUT_S)
        self.size_bytes = _measure(url, token) if facts.size is None else facts.size
        self.etag = facts.etag or ""
        self.source = partial(_over_http, url, token, self.size_bytes)
        if facts.xet_file_data and not constants.HF_HUB_DISABLE_XET:
            self.source = partial(_over_xet, facts.xet_file_data, token, self.size_bytes)
        self._ending = f".{hashlib.sha256(self.etag.encode()).hexdigest()[:16]}{PARTIAL}"
        self._draft = target.with_name(target.name + self._ending)
        target.parent.mkdir(parents=True, exist_ok=True)

    def needed_bytes(self) -> int:
        return 0 if self.target.exists() else self.size_bytes - _size(self._draft)

    def reuse(self, progress: Progress) -> bool:
        """Take over what earlier revisions have of it. True if that made the file."""
        report = partial(progress, f"Checking {self.name}")
        with exclusive(_lock_of(self._ending), self.target):
            if self.target.exists():
                return False
            namesakes = self._namesakes()
            for earlier in namesakes:
                _remove_drafts(earlier, kept_ending=self._ending)
            for earlier in namesakes:
                tally = _Tally(self.size_bytes, self.etag, report)
                if not _may_be_open(earlier) and _link_if_same(earlier, self.target, tally):
                    return True
            for earlier in (each.with_name(self._draft.name) for each in namesakes):
                if earlier.exists() and not self._draft.exists():
                    earlier.replace(self._draft)
            return False

    def fetch(self, progress: Progress) -> bool:
        """True unless the file is there already, or another program brings it meanwhile."""
        name, target, draft = self.name, self.target, self._draft
        with exclusive(_lock_of(self._ending), target):
            if not target.exists():
                _check_room([self])
                report = partial(progress, f"Downloading {name}")
                tally = _Tally(self.size_bytes, self.etag, report)
                with draft.open("a+b") as output:
                    _complete(output, self.source, tally)
                if not tally.is_sound():
                    draft.unlink()
                    raise DownloadError(
                        f"{name} of {self.repository} does not match its hash; try again"
                    )
            if target.exists():
                draft.unlink(missing_ok=True)
                return False
            draft.replace(target)
            return True

    def _namesakes(self) -> list[Path]:
        """A change to any file of the repository makes a new revision, with a new folder."""
        revisions = self.target.parents[self.name.count("/") + 1]
        return [folder / self.name for folder in revisions.iterdir()]


def download(
    repository: str,
    files: list[str],
    revision: str | None,
    token: str | None,
    progress: Progress,
    fetched: FetchedWeights | None = None,
) -> Path:
    """The folder that their names are under. Nothing is fetched unless all of them have room.

    Weights for an import are noted in `fetched`, and the import must have room too.
    """
    ask: Callable[..., Any] = partial(
        hf.hf_hub_download, repository, revision=revision, token=token
    )
    missing, cached_bytes = [], 0
    for file in files:
        planned = ask(file, dry_run=True)
        path = Path(ask(file, dry_run=False) if planned.is_cached else planned.local_path)
        if planned.is_cached:
            cached_bytes += _size(path)
            _remove_drafts(path)
        else:
            url = hf.hf_hub_url(repository, file, revision=revision)
            missing.append(_Missing(repository, file, path, url, token))
    folder = path.parents[file.count("/")]
    for each in missing:
        if each.reuse(progress) and fetched:
            fetched.add(each.target)
    freed_bytes = fetched.outdated_bytes(folder.name) if fetched else 0
    if fetched:
        _check_room_for_import(fetched, folder, missing, cached_bytes, freed_bytes)
    if missing:
        _check_room(missing, freed_bytes)
    if fetched:
        fetched.delete(kept_revision=folder.name)
    for each in missing:
        if each.fetch(progress) and fetched:
            fetched.add(each.target)
    return folder


def _check_room(files: list[_Missing], freed_bytes: int = 0) -> None:
    needed_bytes = sum(each.needed_bytes() for each in files) - freed_bytes
    if lack := lack_of_room(files[0].target.parent, needed_bytes):
        who = f"{len(files)} files need" if len(files) > 1 else f"{files[0].name} needs"
        raise OSError(errno.ENOSPC, f"{who} {lack}")


def _check_room_for_import(
    fetched: FetchedWeights,
    snapshot: Path,
    missing: list[_Missing],
    cached_bytes: int,
    freed_bytes: int,
) -> None:
    """An import is as large as its weights, which may come to the same disk."""
    folder = fetched.record.parent
    needed_bytes = cached_bytes + sum(each.size_bytes for each in missing)
    if folder.stat().st_dev == snapshot.stat().st_dev:
        needed_bytes += sum(each.needed_bytes() for each in missing) - freed_bytes
    if lack := lack_of_room(folder, needed_bytes):
        raise DownloadError(
            f"cannot import {fetched.repository}: the disk of {folder} needs {lack}; "
            "free some space, or set ORLOP_CACHE to a folder on another disk"
        )


def _size(file: Path) -> int:
    """Zero if there is none. Another process may finish a draft at any time."""
    try:
        return file.stat().st_size
    except OSError:
        return 0


def _drafts(file: Path) -> Iterable[Path]:
    return file.parent.glob(f"{glob.escape(file.name)}.{'[0-9a-f]' * 16}{PARTIAL}")


def _lock_of(ending: str) -> Path:
    return Path(constants.HF_HUB_CACHE, ".locks", f"orlop{ending}.lock")


def _remove_drafts(file: Path, kept_ending: str | None = None) -> None:
    """For content that is whole or outdated. A draft that a process is still writing stays."""
    for draft in _drafts(file):
        if (other := draft.name[len(file.name) :]) != kept_ending:
            with suppress(OSError), FileLock(_lock_of(other), timeout=0):
                draft.unlink()


def _may_be_open(file: Path) -> bool:
    """Whether it is in a whole GGUF. A process that uses one would take a new link for a change."""
    parts = map(file.with_name, part_names(file.name))
    return file.suffix.lower() == ".gguf" and all(map(Path.exists, parts))


def _link_if_same(earlier: Path, target: Path, tally: _Tally) -> bool:
    """A hard link takes no room, and leaves the file to whatever uses the earlier revision."""
    # There may be no such file, and not every file system has links.
    with suppress(OSError), earlier.open("rb") as file:
        if tally.hashes and os.fstat(file.fileno()).st_size == tally.size_bytes:
            tally.read(file)
            if tally.is_sound():
                os.link(earlier.resolve(), target)
                return True
    return False


def _complete(output: BinaryIO, source: Callable[[int], Pieces], tally: _Tally) -> None:
    """Append what is missing. `tally` gets the whole file."""
    output.seek(0)
    tally.read(output)
    while (start := tally.done_bytes) < tally.size_bytes:
        with closing(_until_broken(source(start))) as pieces:
            for piece in pieces:
                output.write(piece)
                tally.add(piece)
        if tally.done_bytes == start:
            raise ValueError("the answer was cut short")
    output.flush()
    os.fsync(output.fileno())


def _until_broken(pieces: Pieces) -> Pieces:
    """A connection that breaks after it brought something is simply made again."""
    brought = False
    try:
        for piece in pieces:
            brought = True
            yield piece
    except Exception:
        if not brought:
            raise
    finally:
        pieces.close()


def _over_http(url: str, token: str | None, size_bytes: int, start: int) -> Pieces:
    with open_range(url, token, start, size_bytes) as (_, pieces):
        yield from pieces


def _over_xet(place: Any, token: str | None, size_bytes: int, start: int) -> Pieces:
    import hf_xet

    session = hf_xet.XetSession(config=hf_xet.XetConfig().with_config("telemetry.enabled", False))

    def stream() -> Pieces:
        with session.new_download_stream_group(
            token_refresh_url=place.refresh_route,
            token_refresh_headers=utils.build_hf_headers(token=token),
        ) as group:
            file = hf_xet.XetFileInfo(place.file_hash, size_bytes)
            yield from group.download_stream(file, start=start, end=size_bytes)

    # hf_xet takes no notice of Ctrl-C while it waits for the network, so another thread waits.
    with closing(stream()) as pieces, ThreadPoolExecutor(1) as waiter:
        try:
            while True:
                coming = waiter.submit(next, pieces, None)
                while not wait([coming], POLL_S).done:
                    pass
                if (piece := coming.result()) is None:
                    return
                yield piece
        except (KeyboardInterrupt, SystemExit):
            session.sigint_abort()
            raise


def _measure(url: str, token: str | None) -> int:
    """The size of a file whose metadata has none, as after a redirect or behind a proxy."""
    with _get(url, token, {}) as response:
        return int(response.headers.get("Content-Length") or sum(map(len, response.iter_bytes())))


@contextmanager
def _get(url: str, token: str | None, headers: dict[str, str]) -> Iterator[Any]:
    headers = utils.build_hf_headers(token=token) | headers | {"Accept-Encoding": "identity"}
    with utils.http_stream_backoff(
        "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_S
    ) as response:
        utils.hf_raise_for_status(response)
        yield response


@contextmanager
def open_range(
    url: str, token: str | None, start: int, end: int
) -> Iterator[tuple[int, Iterator[bytes]]]:
    """The file's size, and its bytes from `start` up to `end`."""
    with _get(url, token, {"Range": f"bytes={start}-{end - 1}"}) as response:
        span = response.headers.get("Content-Range", "")
        if response.status_code != 206:
            # A server that ignores ranges sends it all, and is left as soon as possible.
            length = response.headers.get("Content-Length")
            first, size_bytes = 0, int(length) if length else _measure(url, token)
        elif match := re.fullmatch(rf"bytes {start}-\d+/(\d{{1,13}})", span):
            first, size_bytes = start, int(match[1])
        else:
            raise ValueError("the server sent other bytes than were asked for")
        yield size_bytes, _between(response.iter_bytes(), first, start, min(end, size_bytes))


def _between(pieces: Iterable[bytes], position: int, start: int, end: int) -> Iterator[bytes]:
    for piece in pieces:
        if wanted := piece[max(start - position, 0) : end - position]:
            yield wanted
        if (position := position + len(piece)) >= end:
            return
    raise ValueError("the answer was cut short")
