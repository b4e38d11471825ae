"""One commit of a repository on the Hugging Face hub, kept in the hub library's own cache."""

import contextlib
import hashlib
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, file_download, utils

from northbridge.errors import NorthbridgeError, Refusal

logger = logging.getLogger(__name__)

_TIMEOUT = 20
_CONNECTIONS = 8
_SHA256 = re.compile("[0-9a-f]{64}")


class HubUnreachable(NorthbridgeError):
    pass


@dataclass(frozen=True)
class HubCommit:
    repository: str
    revision: str
    commit: str
    cache_dir: str
    files: tuple[str, ...] | None
    """None when working from the cache alone."""

    @property
    def snapshot(self) -> Path:
        return self._storage / "snapshots" / self.commit

    def fetch(self, name: str) -> Path:
        with _explained(self.repository, self.revision):
            path = file_download.hf_hub_download(
                self.repository,
                name,
                revision=self.commit,
                cache_dir=self.cache_dir,
                etag_timeout=_TIMEOUT,
            )
        return Path(path)

    def read_start(self, name: str, count: int) -> bytes:
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        content = bytearray()
        with (
            _explained(self.repository, self.revision),
            utils.get_session().stream(
                "GET", self._url(name), headers=headers, timeout=_TIMEOUT, follow_redirects=True
            ) as response,
        ):
            utils.hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file.
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) >= count:
                    break
        return bytes(content[:count])

    def check_download(self, names: Sequence[str]) -> dict[str, file_download.HfFileMetadata]:
        """Refuses files that we may not read or have no room for. Returns those still to fetch."""
        absent = [name for name in names if not (self.snapshot / name).is_file()]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            wanted = dict(zip(absent, pool.map(self._metadata, absent), strict=True))
        needed = sum(
            max(0, (file.size or 0) - _size(self._blob(file)) - _size(self._partial(file)))
            for file in wanted.values()
        )
        existing = next(p for p in (self._storage, *self._storage.parents) if p.exists())
        free = shutil.disk_usage(existing).free
        if needed > free:
            problem = (
                f"{self.repository} needs {needed / 2**30:.2f} GiB more disk in {self.cache_dir}, "
                f"which has {free / 2**30:.2f} GiB free. "
                "Free some space, or pass --download-dir with a folder on a larger disk."
            )
            raise Refusal([problem])
        return wanted

    def download(self, names: Sequence[str]) -> None:
        wanted = self.check_download(names)
        if wanted:
            size = sum(file.size or 0 for file in wanted.values()) / 2**30
            logger.info("Downloading %.2f GiB of %s to %s", size, self.repository, self.cache_dir)
        for name, file in wanted.items():
            self._download_blob(name, file)
            self.fetch(name)
        self.remember(replace=True)

    def remember(self, *, replace: bool) -> None:
        """Records the revision's commit for offline use; the hub library only saw the commit."""
        reference = self._storage / "refs" / self.revision
        if self.revision == self.commit:
            return
        # A read-only cache is still usable.
        with contextlib.suppress(OSError):
            if not reference.exists() or (replace and reference.read_text() != self.commit):
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self.commit)

    @property
    def _storage(self) -> Path:
        return _storage(self.cache_dir, self.repository)

    def _url(self, name: str) -> str:
        return file_download.hf_hub_url(self.repository, name, revision=self.commit)

    def _metadata(self, name: str) -> file_download.HfFileMetadata:
        with _explained(self.repository, self.revision):
            return file_download.get_hf_file_metadata(self._url(name), timeout=_TIMEOUT)

    def _blob(self, file: file_download.HfFileMetadata) -> Path:
        return self._storage / "blobs" / Path(str(file.etag)).name

    def _partial(self, file: file_download.HfFileMetadata) -> Path:
        return self._blob(file).with_suffix(".incomplete")

    def _download_blob(self, name: str, file: file_download.HfFileMetadata) -> None:
        """The hub library discards a partial file when it stops, so we keep our own and resume."""
        size, checksum = file.size or 0, str(file.etag)
        if not _SHA256.fullmatch(checksum) or size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            return
        blob, partial = self._blob(file), self._partial(file)
        lock = Path(self.cache_dir, ".locks", self._storage.name, f"{checksum}.lock")
        with _explained(self.repository, self.revision):
            for folder in (blob.parent, lock.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with utils.WeakFileLock(lock):
                if blob.exists():
                    return
                if _size(partial) > size:
                    partial.unlink()
                with partial.open("ab") as target:
                    file_download.http_get(
                        self._url(name),
                        target,
                        resume_size=target.tell(),
                        headers=utils.build_hf_headers(),
                        expected_size=size,
                        displayed_filename=name,
                    )
                with partial.open("rb") as written:
                    intact = hashlib.file_digest(written, "sha256").hexdigest() == checksum
                if not intact:
                    partial.unlink()
                    raise NorthbridgeError(
                        f"The download of {name} does not match the hub's checksum.",
                        "It has been discarded. Run the command again.",
                    )
                partial.rename(blob)


def pin(repository: str, revision: str | None, download_dir: str | None) -> HubCommit:
    """Finds the commit that a revision means now. If the hub will not say, the cached one."""
    revision = revision or "main"
    cache_dir = str(Path(download_dir or constants.HF_HUB_CACHE).expanduser().absolute())
    if constants.HF_HUB_OFFLINE:
        if cached := _cached(repository, revision, cache_dir):
            return cached
        raise NorthbridgeError(
            f"{repository} (revision {revision}) is not a folder and is not in {cache_dir}, "
            "and HF_HUB_OFFLINE is set.",
            "Unset HF_HUB_OFFLINE, or pass the --download-dir that holds the model.",
        )
    try:
        with _explained(repository, revision):
            info = HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT)
    except NorthbridgeError as error:
        if not (cached := _cached(repository, revision, cache_dir)):
            raise
        logger.warning("%s Using the cached commit %s.", error.cause, cached.commit[:12])
        return cached
    files = tuple(sibling.rfilename for sibling in info.siblings or ())
    return HubCommit(repository, revision, str(info.sha), cache_dir, files)


def _cached(repository: str, revision: str, cache_dir: str) -> HubCommit | None:
    reference = _storage(cache_dir, repository) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    cached = HubCommit(repository, revision, commit, cache_dir, None)
    return cached if cached.snapshot.is_dir() else None


def _storage(cache_dir: str, repository: str) -> Path:
    return Path(cache_dir, file_download.repo_folder_name(repo_id=repository, repo_type="model"))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


@contextlib.contextmanager
def _explained(repository: str, revision: str) -> Iterator[None]:
    """Turns the hub library's errors into a cause and a remedy."""
    try:
        yield
    except NorthbridgeError:
        raise
    except errors.GatedRepoError:
        token = "your token has no access to it" if utils.get_token() else "no token is set"
        remedy = f"Accept its terms at {constants.ENDPOINT}/{repository}, then set HF_TOKEN."
        raise Refusal([f"{repository} is a gated model, and {token}. {remedy}"]) from None
    except errors.RevisionNotFoundError:
        raise NorthbridgeError(
            f"{repository} has no revision {revision!r}.",
            "Pass --revision with one of its branches, tags or commits.",
        ) from None
    except Exception as raised:
        error: BaseException = raised
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            raise NorthbridgeError(
                f"{repository} is neither a folder here nor a model that the hub will give us "
                f"(HTTP {status}).",
                "Check the spelling. For a private model, set HF_TOKEN to a token with access.",
            ) from None
        if isinstance(error, OSError) and error.errno is not None:
            raise NorthbridgeError(
                f"Cannot store {repository}: {error}.",
                "Pass --download-dir with a writable folder that has room.",
            ) from None
        # Which HTTP library raises here depends on the hub library's version.
        detail = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise HubUnreachable(
            f"Cannot get {repository} from {constants.ENDPOINT}: {detail}.",
            "Check the connection and run the command again; a download resumes where it stopped.",
        ) from None
