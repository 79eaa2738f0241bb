"""Text that is safe to print or to store."""

import os
import re
from urllib.parse import unquote

_HIDDEN = "***"
# A password may hold an unescaped / or @, so it runs to the last @. Digits and a / are a port.
_PASSWORD = r"(://[^/:@\s]*:)(?!\d+/)({any}*)(?=@)"
_TOKEN_AS_USER = r"(https?://)([^/:@\s]+)(?=@)"
_QUERY = r"(://[^?\s]{any}*?\?)({any}+)"
_PATTERNS = (_PASSWORD, _TOKEN_AS_USER, _QUERY)
_IN_URL = [re.compile(pattern.format(any="."), re.DOTALL | re.I) for pattern in _PATTERNS]
_IN_PROSE = [re.compile(pattern.format(any=r"[^\s'\"]"), re.I) for pattern in _PATTERNS]
_SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|_KEY|CONNECTION_STRING", re.I)
_SHORTEST_SECRET = 6  # Hiding every "1" or "true" would leave a message unreadable.


def redacted_url(url: str) -> str:
    """Without its password or its query, which may be a signature."""
    return _hide(_IN_URL, url)


def redacted(message: str, url: str = "") -> str:
    """A library's message, without the secrets of `url`, of other URLs or of the environment."""
    found = [match[2] for pattern in _IN_URL if (match := pattern.search(url))]
    found += [piece for secret in found for piece in re.split("[/@&=]", secret)]
    found += [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted({*found, *map(unquote, found)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, _HIDDEN)
    return _hide(_IN_PROSE, message)


def _hide(patterns: list[re.Pattern[str]], text: str) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text
