"""Text that is safe to print or to store."""

import os
import re
from urllib.parse import unquote

_HIDDEN = "***"
# A password may hold an unescaped / or @, so it runs to the last @. But digits and a / are a
# port, and :: chains two URLs.
_PASSWORD = r"(://[^/:@\s]*:)(?!\d+/|:\w+://)({any}*)(?=@)"
_TOKEN_AS_USER = r"(https?://)([^/:@\s]+)(?=@)"
_QUERY = r"(://[^?\s]{any}*?\?)({any}+)"
_PATTERNS = (_PASSWORD, _TOKEN_AS_USER, _QUERY)
_IN_URL = [re.compile(pattern.format(any="."), re.DOTALL | re.I) for pattern in _PATTERNS]
_IN_PROSE = [re.compile(pattern.format(any=r"[^\s'\"]"), re.I) for pattern in _PATTERNS]
_SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|_KEY|CONNECTION_STRING", re.I)
_SHORTEST_SECRET = 6  # Hiding every "1" or "true" would leave a message unreadable.


def redacted_url(url: str) -> str:
    """Hide a URL's password, and its query, which may be a signature."""
    return _hide(_IN_URL, url)


def redacted(message: str, url: str = "") -> str:
    """Hide, in a library's message, the secrets of `url`, of other URLs and of the environment."""
    login, token, query = (_pieces(pattern, url) for pattern in _IN_URL)
    values = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    secrets = login | token | {text for text in query | values if len(text) >= _SHORTEST_SECRET}
    for secret in sorted(secrets, key=len, reverse=True):
        edge = r"\b" * (len(secret) < _SHORTEST_SECRET)
        message = re.sub(edge + re.escape(secret) + edge, _HIDDEN, message, flags=re.I)
    return _hide(_IN_PROSE, message)


def _pieces(pattern: re.Pattern[str], url: str) -> set[str]:
    """Return a secret and its parts. A parser may cut it at a separator, and quote a part."""
    secret = match[2] if (match := pattern.search(url)) else ""
    pieces = {secret, *re.split("[/@&=?#]", secret)} - {""}
    return pieces | set(map(unquote, pieces))


def _hide(patterns: list[re.Pattern[str]], text: str) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text
