"""What a failure of any fsspec backend means: an absent file, a refusal, or a lost store."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from distcal.errors import DistcalError, InputError, ResourceError
from distcal.storage.redaction import redacted, redacted_url

# The backends share no exception classes, and importing theirs would need each one installed.
_REFUSAL = re.compile("Permission|Forbidden|Credential|Authenticat|ProfileNotFound")
_MISUSE = re.compile("NotImplemented|Unsupported|ParamValidation|InvalidURL|IsADirectory")


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Raise distcal's own error, or FileNotFoundError, with no secret in it or in its cause."""
    try:
        yield
    except DistcalError:
        raise
    except Exception as error:
        explanation = _explain(error, url)
        try:
            raise explanation from None
        finally:  # Dask would send the original along, and loses both if it cannot be pickled.
            explanation.__context__ = None


def _explain(error: Exception, url: str) -> Exception:
    place, cause = redacted_url(url), error
    if isinstance(error, FileNotFoundError) and url.startswith("http"):  # said of any failure
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
    kind, status = type(cause).__name__, getattr(cause, "status", None)
    said = redacted(str(cause).strip().rstrip(".") or kind, url)
    if isinstance(cause, ImportError):
        package = "s3fs" if url.startswith("s3") else "the package that it names"
        return InputError(f"{place} cannot be opened ({said}). Run pip install {package}.")
    if isinstance(cause, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), place)
    is_refusal = _REFUSAL.search(kind) or status in (401, 403) or said.startswith("530 ")  # FTP's
    if is_refusal and "expired" not in said.lower():  # A new attempt may be given new ones.
        return InputError(
            f"Access to {place} was refused ({said}). Give this process and every worker "
            "credentials that allow it."
        )
    if _MISUSE.search(kind) or type(cause) is ValueError:
        return InputError(f"{place} cannot be used in this way ({said}). Check the URL.")
    return ResourceError(f"Storage failed at {place} ({said}). Run again once it answers.")
