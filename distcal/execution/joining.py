"""Finding a running scheduler, and connecting to it."""

import json
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distributed import Client, Security
from distributed.comm.core import FatalCommClosedError

from distcal.errors import InputError, ResourceError
from distcal.storage.paths import PathName, locate, shown
from distcal.storage.redaction import redacted, redacted_url

_TLS_FLAGS = "--tls-ca-file, --tls-cert and --tls-key"


def is_scheduler_file(text: str) -> bool:
    """Tell a file's name from an address, which has a colon or is a bare host."""
    return ":" not in text and ("/" in text or text.endswith(".json") or Path(text).is_file())


def announced_address(file: PathName, timeout: float) -> str:
    """Read the address in a scheduler file, waiting for a starting scheduler to write it."""
    path, deadline = locate(file), time.monotonic() + timeout
    try:
        while path.is_dir() or not (path.exists() and path.stat().st_size):
            if path.is_dir():
                raise ValueError("it is a folder")
            if time.monotonic() > deadline:
                raise ResourceError(
                    f"No scheduler wrote {shown(file)} within {timeout:g} s. Check the path, and "
                    "that `dask scheduler --scheduler-file` is running."
                )
            time.sleep(0.2)
        return str(json.loads(path.read_bytes())["address"])
    except (ValueError, KeyError, TypeError, PermissionError) as error:
        raise InputError(
            f"{shown(file)} is not a readable scheduler file ({error}). Give the file that "
            "`dask scheduler --scheduler-file` writes."
        ) from error


def security_for(ca_file: PathName | None, cert: PathName | None, key: PathName | None) -> Security:
    """What is not given comes from Dask's configuration. Giving anything rules out plain TCP."""
    files = {"tls_ca_file": ca_file, "tls_client_cert": cert, "tls_client_key": key}
    given = {name: str(path) for name, path in files.items() if path is not None}
    for path in given.values():
        if "\n" not in path and not Path(path).is_file():  # Dask takes PEM text too.
            raise InputError(f"{path} is not a file. Check {_TLS_FLAGS}.")
    return Security(require_encryption=True, **given) if given else Security()


@contextmanager
def joined(address: str, security: Security, timeout: float) -> Iterator[Client]:
    if "://" not in address and security.require_encryption:
        address = f"tls://{address}"
    place = redacted_url(address)
    _require_fitting(place, security)
    try:
        client = Client(address, timeout=timeout, security=security, set_as_default=False)
    except ValueError as error:
        raise InputError(
            f"--scheduler {place} is not an address ({redacted(str(error), address)}). Give it as "
            "tcp://HOST:PORT or tls://HOST:PORT."
        ) from None
    except OSError as error:
        raise _unanswered(place, error, timeout) from error
    try:
        yield client
    finally:
        with suppress(OSError):  # The scheduler may be gone, and the job's outcome matters more.
            client.close(timeout=5)


def _require_fitting(address: str, security: Security) -> None:
    if "@" in address:
        raise InputError(f"{address} holds a login, which Dask has no use for. Use {_TLS_FLAGS}.")
    if address.startswith("tcp://") and security.require_encryption:
        raise InputError(
            f"TLS is asked for, but {address} is not encrypted. Give a tls:// address."
        )
    try:
        context = security.get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise InputError(
            f"The TLS files cannot be loaded ({error}). {_TLS_FLAGS} must be PEM files, and the "
            "key must be the certificate's own."
        ) from error
    if context is None and (address.startswith("tls://") or security.require_encryption):
        raise InputError(
            f"{address} needs {_TLS_FLAGS}, or Dask's settings under distributed.comm.tls."
        )


def _unanswered(address: str, error: OSError, timeout: float) -> InputError | ResourceError:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, FatalCommClosedError | ssl.SSLCertVerificationError):
            return InputError(
                f"The scheduler at {address} and this process do not trust each other's "
                f"certificates ({cause}). Check {_TLS_FLAGS}."
            )
        cause = cause.__cause__ or cause.__context__
    trust = ", and that it accepts --tls-cert" * address.startswith("tls://")
    return ResourceError(
        f"No Dask scheduler answered at {address} within {timeout:g} s. Check the address, "
        f"and that `dask scheduler` is running there{trust}."
    )
