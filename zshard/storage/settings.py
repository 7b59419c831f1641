"""What `storage_options=` and the environment say about one bucket, as obstore will read them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Cloud: TypeAlias = Literal["aws", "google", "azure"]

_FSSPEC_NAMES = {"key": "access_key_id", "secret": "secret_access_key", "anon": "skip_signature"}
_PREFIX = re.compile(r"^(aws|google|azure_storage|azure)_")
_ENDPOINTS = ("endpoint_url_s3", "endpoint", "endpoint_url", "base_url")
_PUBLIC_OPTION = re.compile(
    r"region|endpoint|base_url|allow_|skip_|timeout|virtual_|container|bucket|account_name|profile"
)
_SECRET_VARIABLE = re.compile(r"(key|key_id|key_base64|secret|token)$")


def _short_names(values: Mapping[str, object]) -> dict[str, object]:
    return {_PREFIX.sub("", name.lower()): value for name, value in values.items()}


def _is_set(value: object) -> bool:
    return value is not None and str(value).lower() not in ("", "false", "0", "no", "n", "off")


class Settings:
    """Names are obstore's, without a cloud's prefix: `region` stands for AWS_REGION too."""

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        scheme, _, self.bucket_name = bucket.partition("://")
        self.cloud: Cloud = "aws" if scheme == "s3" else "google" if scheme == "gs" else "azure"
        renamed = _FSSPEC_NAMES if self.cloud == "aws" else {}
        # A key pasted or read from a file often ends in a newline.
        self.keywords: dict[str, Any] = {
            renamed.get(name, name): value.strip() if isinstance(value, str) else value
            for name, value in options.items()
        }
        self._options = _short_names({**(self.keywords.get("config") or {}), **self.keywords})
        if self.cloud == "aws":
            self.keywords.pop("profile", None)  # which is boto3's, and unknown to obstore
        prefix = f"{self.cloud.upper()}_"
        self._variables = _short_names(
            {name: value for name, value in os.environ.copy().items() if name.startswith(prefix)}
        )

    def option(self, *names: str) -> str | None:
        """The first of these that `storage_options=` sets."""
        return next((str(v) for v in map(self._options.get, names) if _is_set(v)), None)

    def get(self, *names: str) -> str | None:
        """The first of these that the options set, or else the environment."""
        variables = (self._variables.get(name) for name in names if name not in self._options)
        return self.option(*names) or next((str(v) for v in variables if _is_set(v)), None)

    @property
    def endpoint(self) -> str | None:
        return self.get(*_ENDPOINTS)

    def secrets(self) -> list[str]:
        values = [v for name, v in self._options.items() if not _PUBLIC_OPTION.search(name)]
        values += [v for name, v in self._variables.items() if _SECRET_VARIABLE.search(name)]
        return [value for value in values if isinstance(value, str) and len(value) > 3]
