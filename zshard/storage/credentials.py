"""The credentials that obstore cannot find alone, through its providers for the clouds' own SDKs.

obstore keeps what it does find: keys, web identities, and a container's or a machine's role.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

from zshard.errors import StorageError
from zshard.storage.faults import PROVIDER_FAILED
from zshard.storage.settings import Cloud, Settings

Provider: TypeAlias = Callable[[], object]


class _Advice(NamedTuple):
    sources: str
    extra: str
    diagnosis: str  # a command that uses the same credentials


_ADVICE: dict[Cloud, _Advice] = {
    "aws": _Advice(
        "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE "
        "(after 'aws configure' or 'aws sso login')",
        "s3",
        "aws sts get-caller-identity",
    ),
    "google": _Advice(
        "run 'gcloud auth application-default login', or set GOOGLE_APPLICATION_CREDENTIALS",
        "gcs",
        "gcloud auth application-default print-access-token",
    ),
    "azure": _Advice(
        "set AZURE_STORAGE_ACCOUNT_KEY, or run 'az login'", "azure", "az account get-access-token"
    ),
}
_AWS_KEYS = ("access_key_id", "secret_access_key")
_AWS_CONTAINER = ("container_credentials_relative_uri", "container_credentials_full_uri")
_AWS_FILES = {"config_file": "~/.aws/config", "shared_credentials_file": "~/.aws/credentials"}
# boto3 hands out credentials with as little as ten minutes left.
_AWS_TTL = timedelta(minutes=9)
_GOOGLE_KEYS = ("service_account", "service_account_path", "service_account_key", "bearer_token")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_AZURE_CHOICES = (
    *("account_key", "access_key", "master_key", "sas_key", "sas_token", "token", "bearer_token"),
    *("client_secret", "federated_token_file", "fabric_session_token", "credential_type"),
    *("msi_endpoint", "identity_endpoint", "msi_resource_id", "object_id"),
    *("use_azure_cli", "use_emulator"),
)


def missing(cloud: Cloud) -> str:
    """What to say when there are no credentials anywhere."""
    advice = _ADVICE[cloud]
    return (
        f"no credentials were found. Pass them in storage_options=, or {advice.sources}; "
        f"a profile or a login may need zshard's {advice.extra!r} extra. "
        "For a public bucket, pass storage_options={'skip_signature': True}"
    )


def failed(cloud: Cloud, error_name: str) -> str:
    """What to say when an SDK fails. Its own words are left out, since they can quote a secret."""
    return (
        f"no credentials could be obtained ({error_name}); '{_ADVICE[cloud].diagnosis}' shows "
        f"why. To get some, {_ADVICE[cloud].sources}"
    )


def _on_demand(make: Callable[[], Provider]) -> Provider:
    """A provider that is made at the first request, and whose errors hold only their class."""
    made = cache(make)

    def provide() -> object:
        try:
            return made()()
        except BaseException as error:
            name = type(error).__name__
        raise RuntimeError(PROVIDER_FAILED + name)

    return provide


def keywords_for(settings: Settings) -> dict[str, object]:
    """What to add to a client's options, so that it has credentials."""
    if settings.get("credential_provider", "skip_signature"):
        return {}
    return {"aws": _aws, "google": _google, "azure": _azure}[settings.cloud](settings)


def _aws(settings: Settings) -> dict[str, object]:
    named = settings.option("profile")
    if settings.option(*_AWS_KEYS, "web_identity_token_file", *_AWS_CONTAINER):
        return {}
    if not named and settings.get(*_AWS_KEYS, "web_identity_token_file"):
        return {}
    files = (os.path.expanduser(settings.get(name) or path) for name, path in _AWS_FILES.items())
    if settings.get("profile") or any(map(os.path.exists, files)):
        try:
            keywords = _aws_profile(settings)
        except ImportError:
            keywords = {}
        except Exception as error:  # botocore, and the programs that it runs, raise every kind
            raise StorageError(failed("aws", type(error).__name__)) from None
        if keywords:
            return keywords
    no_machine_role = settings.get("ec2_metadata_disabled") and not settings.get(
        "metadata_endpoint", *_AWS_CONTAINER
    )
    if named or no_machine_role:
        raise StorageError(missing("aws"))
    return {}


def _aws_profile(settings: Settings) -> dict[str, object]:
    """Empty if the profile has no credentials."""
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.Session(profile=settings.option("profile"))
    for left_to_obstore in ("container-role", "iam-role"):
        session.get_component("credential_provider").remove(left_to_obstore)
    if session.get_credentials() is None:
        return {}
    provider = _on_demand(lambda: Boto3CredentialProvider(session, ttl=_AWS_TTL))
    keywords: dict[str, object] = {"credential_provider": provider}
    profile = session.get_scoped_config()
    if "region" in profile and not settings.get("region", "default_region"):
        keywords["region"] = profile["region"]
    if "endpoint_url" in profile and not settings.endpoint:
        keywords["endpoint"] = profile["endpoint_url"]
    return keywords


def _google(settings: Settings) -> dict[str, object]:
    if settings.get(*_GOOGLE_KEYS):
        return {}
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = settings.get("application_credentials")
    file = named or f"{folder}/application_default_credentials.json"
    if not named and not os.path.exists(file):
        return {}
    kind = None
    with suppress(OSError, ValueError, AttributeError):  # obstore will say what is wrong with it
        kind = json.loads(Path(file).read_bytes()).get("type")
    if kind in (None, "service_account", "authorized_user"):
        return {} if named else {"application_credentials": file}
    try:
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:
        raise StorageError(
            f"Google credentials of the type {kind!r} need zshard's 'gcs' extra"
        ) from None

    def make() -> Provider:
        if settings.option("application_credentials"):
            credentials, _ = google.auth.load_credentials_from_file(file, scopes=_GOOGLE_SCOPES)
        else:
            credentials, _ = google.auth.default(scopes=_GOOGLE_SCOPES)
        return GoogleCredentialProvider(credentials)

    return {"credential_provider": _on_demand(make)}


def _azure(settings: Settings) -> dict[str, object]:
    if settings.get(*_AZURE_CHOICES) or "IDENTITY_ENDPOINT" in os.environ:
        return {}
    try:
        from azure.identity import DefaultAzureCredential
        from obstore.auth.azure import AzureCredentialProvider
    except ImportError:
        return {}

    def make() -> Provider:
        chain = DefaultAzureCredential(managed_identity_client_id=settings.get("client_id"))
        return AzureCredentialProvider(chain)

    return {"credential_provider": _on_demand(make)}
