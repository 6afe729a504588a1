"""Which of a command's storage options go to which store, so that none gets another's secret."""

from collections.abc import Mapping
from typing import Any

from cocoshard.base.errors import UsageError
from cocoshard.base.options import StorageOptions
from cocoshard.storage.hub_address import token_in

_KINDS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("sftp", "ssh"), "sftp"),
    "ftp": "ftp",
    "hf": "hf",
}
# The options that each kind's client is known to take. Any other goes to every store but the Hub.
_NAMES = {
    "s3": "key secret token anon profile session endpoint_url use_ssl client_kwargs config_kwargs "
    "s3_additional_kwargs requester_pays username password",
    "gcs": "token project access endpoint_url consistency session_kwargs requester_pays",
    "azure": "account_name account_key account_host connection_string credential sas_token anon "
    "client_id client_secret tenant_id",
    "sftp": "username password port pkey key_filename passphrase look_for_keys allow_agent "
    "host_key_policy",
    "ftp": "username password port acct tls encoding",
}
_KNOWN = set(" ".join(_NAMES.values()).split())
_AWS_LOGINS = {"key", "secret", "username", "profile", "session", "client_kwargs"}


def kind_of(protocol: str) -> str:
    return _KINDS.get(protocol, protocol)


def options_for(protocol: str, storage_options: StorageOptions) -> dict[str, Any]:
    """Those under the store's own name, as in `s3.key`, and the plain ones for its kind."""
    kind, plain, own = kind_of(protocol), {}, dict[str, Any]()
    for name, value in (storage_options or {}).items():
        if name not in _KINDS or not isinstance(value, Mapping):
            plain[name] = value
        elif _KINDS[name] == kind:
            own.update(value)
    if kind == "hf":
        return own | ({"token": token} if (token := token_in(plain)) and "token" not in own else {})
    if str(plain.get("token")).startswith("hf_"):
        del plain["token"]
    if kind not in _NAMES:
        # A chain such as `simplecache::s3://` finds its parts' options by their names.
        return {n: v for n, v in (storage_options or {}).items() if n in plain or n in protocol}
    foreign = _KNOWN - set(_NAMES[kind].split())
    # S3's `token` comes with a key, and Google's alone.
    is_for_aws = bool(_AWS_LOGINS & plain.keys())
    if kind == "s3" and not is_for_aws:
        foreign.add("token")
    elif kind == "gcs" and is_for_aws:
        foreign |= {"token", "endpoint_url"}
    elif kind == "gcs" and "endpoint_url" in plain and "token" not in plain | own:
        raise UsageError(
            "The storage option endpoint_url may be meant for S3, and would get your Google "
            "credentials. Write it as s3.endpoint_url or gs.endpoint_url."
        )
    if kind == "s3" and "key" in plain:
        foreign |= {"username", "password"}
    return {name: value for name, value in plain.items() if name not in foreign} | own
