"""The secrets that a URL may hold, which are neither shown nor stored."""

import re
from urllib.parse import unquote

# A password may hold `@` and `/`, as people paste it. Digits that end a host are its port.
_LOGIN = re.compile(
    r"(?<=\w://)(?P<user>[^/:\s\[]*):(?![/\\:]|\d+(?:[/?]|[).,:'\"]*(?:\s|$)))"
    r"(?P<password>[^@\n]*(?:@[^/@\s]*)*)@"
)
# On the web a token also stands in the user's place, or in the query.
_WEB_USER = re.compile(r"(?<=://)[^/\s]*@")
_WEB_URL = re.compile(r"\bhttps?://[^\s?]*(?:\?\S*[^\s.,:;)'\"])?", re.IGNORECASE)
_SIGNED_QUERY = re.compile(r"(\w://[^\s?]*)\?(?:\S*&)?sig=\S*[^\s.,:;)'\"]")


def without_secrets(text: str) -> str:
    """A URL, or a message with URLs in it."""
    if "://" not in text:
        return text
    text = _LOGIN.sub(lambda login: login["user"] and f"{login['user']}@", text)
    text = _WEB_URL.sub(lambda url: _WEB_USER.sub("", url[0].partition("?")[0], 1), text)
    return _SIGNED_QUERY.sub(r"\1", text)


def split_login(url: str) -> tuple[str, dict[str, str]]:
    """The URL without its `user:password@`, and those two under fsspec's names for them."""
    login = _LOGIN.search(url)
    if not login or login.start() != url.index("://") + 3:
        return url, {}
    options = {"username": unquote(login["user"]), "password": unquote(login["password"])}
    return url[: login.start()] + url[login.end() :], options
