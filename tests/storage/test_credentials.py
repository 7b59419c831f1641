"""Each cloud's usual credentials are found, against a mock of the cloud on loopback."""

import hashlib
import json
import os
import pickle
import re
import shlex
import sys
import threading
import time
import traceback
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import numpy as np
import pytest

import zshard
from tests import services
from tests.support import Place, assert_same
from zshard import StorageError
from zshard.storage import clients, credentials, retries
from zshard.storage.settings import Settings

SDKS = ["botocore.session", "google.auth", "azure.identity"]
AZURE = {"account_name": "account"}


def in_an_hour():
    return datetime.now(UTC) + timedelta(hours=1)


class Cloud(ThreadingHTTPServer):
    """An empty bucket that notes who calls. Other services answer from `replies`, by path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.replies, self.callers, self.bodies, self.region = {}, [], {}, None

    def caller(self, url, **options):
        """The key or token that a request to this bucket carries."""
        assert not Place(f"{url}/run", options).store.has("absent")
        return re.sub(r".*Credential=(\w+)/.*", r"\1", self.callers[-1])


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        cloud, path = self.server, self.path.partition("?")[0]
        cloud.bodies[path] = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = 404, ""
        if path in cloud.replies:
            status, reply = 200, cloud.replies[path]
        elif path.startswith("/bucket"):
            cloud.callers.append(caller := self.headers.get("Authorization", "nobody"))
            if cloud.region and f"/{cloud.region}/" not in caller:
                status = 301
        body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "application/json")
        if cloud.region:
            self.send_header("x-amz-bucket-region", cloud.region)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_PUT = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, on a machine with no cloud's tools, and no way out but to loopback."""
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, os.environ["AWS_METADATA_ENDPOINT"])  # which refuses
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG"):
        monkeypatch.delenv(name)
    for name in ("HOME", "PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.2)
    clients.forget_connections()
    yield tmp_path
    clients.forget_connections()


@pytest.fixture
def cloud(home, monkeypatch):
    with Cloud() as cloud:
        threading.Thread(target=cloud.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"):
            monkeypatch.setenv(name, cloud.url)
        yield cloud
        cloud.shutdown()


@pytest.fixture
def without_extras(monkeypatch):
    for module in SDKS:
        monkeypatch.setitem(sys.modules, module, None)


@pytest.fixture(params=["with extras", "without extras"])
def either_way(request):
    if request.param == "without extras":
        request.getfixturevalue("without_extras")


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def keys(name, secret="secret"):
    return f"aws_access_key_id = {name}\naws_secret_access_key = {secret}\n"


def failure_of(url, match, **options):
    """All that a failed load shows."""
    began = time.monotonic()
    with pytest.raises(StorageError, match=match) as caught:
        Place(f"{url}/run", options).load()
    assert time.monotonic() - began < 10
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("variables", "options", "caller"),
    [
        ({}, {}, "DEFAULT"),
        ({"AWS_PROFILE": "work"}, {}, "WORK"),
        ({"AWS_PROFILE": "work", "AWS_ACCESS_KEY_ID": "ENV"}, {}, "ENV"),
        ({"AWS_ACCESS_KEY_ID": "ENV"}, {"profile": "work"}, "WORK"),
        ({"AWS_PROFILE": "work"}, {"key": "OPTION", "secret": "secret"}, "OPTION"),
        ({}, {"config": {"AWS_ACCESS_KEY_ID": "OPTION", "aws_secret_access_key": "s"}}, "OPTION"),
        ({"AWS_PROFILE": "work"}, {"anon": True}, "nobody"),
        ({"AWS_PROFILE": "work"}, {"anon": False}, "WORK"),
    ],
)
def test_options_come_before_the_environment_and_then_profiles(
    cloud, home, monkeypatch, variables, options, caller
):
    write(home / ".aws/credentials", f"[default]\n{keys('DEFAULT')}[work]\n{keys('WORK')}")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if "AWS_ACCESS_KEY_ID" in variables:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert cloud.caller("s3://bucket", **options) == caller


def test_a_provider_of_the_users_own_is_kept(cloud, home):
    write(home / ".aws/credentials", f"[default]\n{keys('DEFAULT')}")
    own = {"access_key_id": "OWN", "secret_access_key": "secret", "expires_at": None}
    assert cloud.caller("s3://bucket", credential_provider=lambda: own) == "OWN"


def test_a_profile_with_its_own_endpoint_saves_and_loads(home, monkeypatch, s3):
    endpoint = f"endpoint_url = {s3.options['endpoint']}\n"
    write(home / ".aws/config", f"[profile lab]\n{endpoint}{keys(services.KEY, services.SECRET)}")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    place, state = Place(s3.url, {"profile": "lab"}), {"w": np.ones(3 << 19)}
    place.save(state)
    assert_same(place.load(), state)
    assert services.SECRET.encode() not in pickle.dumps(place.store)


def test_a_store_finds_its_credentials_where_it_is_unpickled(cloud, home):
    write(home / ".aws/credentials", f"[default]\n{keys('HERE')}")
    pickled = pickle.dumps(Place("s3://bucket/run", {}).store)
    clients.forget_connections()
    write(home / ".aws/credentials", f"[default]\n{keys('THERE')}")
    assert not pickle.loads(pickled).has("absent")
    assert "Credential=THERE/" in cloud.callers[-1]


@pytest.mark.parametrize("logged_in", [True, False])
def test_single_sign_on(cloud, home, monkeypatch, logged_in):
    start = f"{cloud.url}/start"
    settings = f"sso_start_url = {start}\nsso_region = us-east-1\nsso_account_id = 1\n"
    write(home / ".aws/config", f"[default]\n{settings}sso_role_name = trainer\n")
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(home))
    role = {"accessKeyId": "SSO", "secretAccessKey": "secret", "sessionToken": "token"}
    role["expiration"] = int(in_an_hour().timestamp() * 1000)
    cloud.replies["/federation/credentials"] = {"roleCredentials": role}
    if not logged_in:
        failure_of("s3://bucket", "no credentials.*SSOTokenLoadError.*aws sso login")
    login = {"accessToken": "token", "expiresAt": in_an_hour().isoformat()}
    write(home / f"{hashlib.sha1(start.encode()).hexdigest()}.json", login)
    assert cloud.caller("s3://bucket") == "SSO"


@pytest.mark.usefixtures("either_way")
def test_an_aws_machines_role(cloud, home, monkeypatch):
    write(home / ".aws/config", "[default]\nregion = us-east-1\n")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", cloud.url)
    role = {"AccessKeyId": "ROLE", "SecretAccessKey": "secret", "Token": "token"}
    roles = "/latest/meta-data/iam/security-credentials/"
    cloud.replies["/latest/api/token"] = "token"
    failure_of("s3://bucket", "no credentials were found")
    cloud.replies[roles] = "trainer"
    cloud.replies[f"{roles}trainer"] = role | {"Expiration": in_an_hour().isoformat()}
    assert cloud.caller("s3://bucket") == "ROLE"


def test_a_web_identity_is_left_to_obstore(home, monkeypatch):
    write(home / ".aws/credentials", f"[default]\n{keys('DEFAULT')}")
    assert credentials.keywords_for(Settings("s3://bucket", {}))
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(write(home / "token", "token")))
    assert not credentials.keywords_for(Settings("s3://bucket", {}))


def test_a_metadata_service_that_is_turned_off_is_not_asked(home):
    with pytest.raises(StorageError, match="no credentials were found"):
        credentials.keywords_for(Settings("s3://bucket", {"metadata_endpoint": None}))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("url", "options", "advice"),
    [
        ("s3://bucket", {}, r"AWS_PROFILE.*'s3' extra"),
        ("gs://bucket", {}, r"gcloud auth.*'gcs' extra"),
        ("az://bucket", AZURE, r"az login.*'azure' extra"),
    ],
)
def test_a_missing_credential_is_named_with_what_to_do(cloud, url, options, advice):
    failure_of(url, f"no credentials were found.*{advice}.*skip_signature", **options)
    assert cloud.caller(url, skip_signature=True, **options) == "nobody"


def test_a_profile_that_cannot_be_used_is_an_error(cloud, request):
    failure_of("s3://bucket", "no credentials.*ProfileNotFound", profile="absent")
    request.getfixturevalue("without_extras")
    failure_of("s3://bucket", r"'s3' extra", profile="absent")


def test_no_secret_of_a_failing_chain_is_shown(cloud, home, monkeypatch):
    secret = services.SECRET
    script = write(home / "helper.py", f"import sys; sys.exit({secret!r})")
    command = shlex.join([sys.executable, str(script)])
    write(home / ".aws/config", f"[default]\ncredential_process = {command}\n")
    assert secret not in failure_of("s3://bucket", "CredentialRetrievalError")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ENV")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    echo = OSError(f"403: <Error><Message>not {secret}</Message></Error>")
    assert Place("s3://bucket", {}).store.without_secrets(echo) == "403: not ***"


@pytest.mark.parametrize("guess", [None, "variable", "profile"])
def test_the_buckets_region_is_found_once(cloud, home, monkeypatch, guess):
    region = "region = us-west-2\n" * (guess == "profile")
    write(home / ".aws/config", f"[default]\n{region}{keys('DEFAULT')}")
    if guess == "variable":
        monkeypatch.setenv("AWS_REGION", "us-west-2")
    cloud.region = "eu-north-1"
    assert cloud.caller("s3://bucket") == "DEFAULT"
    assert ("/us-west-2/" if guess else "/us-east-1/") in cloud.callers[0]
    cloud.callers.clear()
    assert cloud.caller("s3://bucket") == "DEFAULT"
    assert len(cloud.callers) == 1
    failure_of("s3://bucket", "region", region="us-west-2")


@pytest.mark.usefixtures("s3_port")  # which skips where there is no MinIO
def test_a_real_servers_region_is_found(tmp_path):
    with services.minio(tmp_path, MINIO_SITE_REGION="eu-north-1") as port:
        place = Place(f"s3://{services.BUCKET}/run", services.s3_options(port))
        del place.options["region"]
        place.save({"step": 1})
        assert place.load() == {"step": 1}


def external_account(cloud, home):
    return {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{cloud.url}/exchange",
        "credential_source": {"file": str(write(home / "identity", services.SECRET))},
    }


@pytest.mark.parametrize("named", [True, False])
def test_googles_default_credentials(cloud, home, monkeypatch, named):
    name = "named.json" if named else ".config/gcloud/application_default_credentials.json"
    file = write(home / name, external_account(cloud, home))
    if named:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    assert services.SECRET not in failure_of("gs://bucket", "no credentials.*gcloud auth")
    cloud.replies["/exchange"] = {"access_token": "FEDERATED", "expires_in": 3600}
    assert cloud.caller("gs://bucket") == "Bearer FEDERATED"
    assert parse_qs(cloud.bodies["/exchange"].decode())["subject_token"] == [services.SECRET]
    assert cloud.caller("gs://bucket", bearer_token="OPTION") == "Bearer OPTION"


@pytest.mark.usefixtures("without_extras")
def test_google_credentials_that_need_the_extra_say_so(cloud, home):
    file = write(home / "named.json", external_account(cloud, home))
    failure_of("gs://bucket", r"external_account.*'gcs' extra", application_credentials=str(file))


@pytest.mark.usefixtures("either_way")
def test_a_google_machines_identity(cloud, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_HOST", cloud.host)
    token = {"access_token": "MACHINE", "expires_in": 3600}
    cloud.replies["/computeMetadata/v1/instance/service-accounts/default/token"] = token
    assert cloud.caller("gs://bucket") == "Bearer MACHINE"


def test_azures_default_credentials(cloud, home, monkeypatch):
    # azure-identity's own metadata address stays pointed at the port that refuses.
    monkeypatch.delenv("AZURE_MSI_ENDPOINT")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "dev")
    failure_of("az://bucket", "no credentials.*az login", **AZURE)
    token = {"accessToken": "LOGIN", "expires_on": int(in_an_hour().timestamp())}
    write(home / "az", f"#!/bin/sh\necho '{json.dumps(token)}'\n").chmod(0o755)
    assert cloud.caller("az://bucket", **AZURE) == "Bearer LOGIN"
    assert cloud.caller("az://bucket", token="OPTION", **AZURE) == "Bearer OPTION"
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", services.AZURE_KEY)
    clients.forget_connections()
    assert cloud.caller("az://bucket", **AZURE).startswith("SharedKey account:")


@pytest.mark.parametrize("extra", [True, False])
def test_an_azure_machines_identity(cloud, monkeypatch, request, extra):
    path, expiry = "/metadata/identity/oauth2/token", str(int(in_an_hour().timestamp()))
    cloud.replies[path] = {"access_token": "MACHINE", "expires_on": expiry, "expires_in": "3600"}
    if extra:
        monkeypatch.delenv("AZURE_MSI_ENDPOINT")
        monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", cloud.url)
    else:
        request.getfixturevalue("without_extras")
        monkeypatch.setenv("AZURE_MSI_ENDPOINT", cloud.url + path)
    assert cloud.caller("az://bucket", **AZURE) == "Bearer MACHINE"


def test_a_container_that_does_not_exist_is_not_taken_for_an_absent_checkpoint(azure):
    with pytest.raises(StorageError, match="ContainerNotFound") as caught:
        zshard.open("az://absent/run", storage_options=azure.options)
    assert services.AZURE_KEY not in "".join(traceback.format_exception(caught.value))
