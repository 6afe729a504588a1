"""Fixtures that many tests share. The environment is set before any client library is imported."""

import gc
import inspect
import os
import re
import shutil
import tempfile
import uuid
from functools import cache

# In memory, a test neither waits for the disk at each flush nor pays for its journal.
_HAS_MEMORY = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 8 << 30
_PARENT = os.environ.get("TMPDIR") or ("/dev/shm" if _HAS_MEMORY else None)
_HOME = tempfile.tempdir = tempfile.mkdtemp(prefix="cocoshard-", dir=_PARENT)
os.environ.update(
    TMPDIR=_HOME,
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    # Closed loopback ports, so that a client which is given no endpoint reaches nothing.
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HOME=f"{_HOME}/huggingface",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    NO_GCE_CHECK="true",
    # With it, gcsfs asks a service that the emulator does not have what kind a bucket is.
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    AWS_CONFIG_FILE=f"{_HOME}/aws-config",
    COCOSHARD_CACHE=f"{_HOME}/cocoshard",
)
for _name in (
    *("HF_TOKEN", "HF_DATASETS_CACHE", "HF_HUB_CACHE", "AWS_PROFILE", "AWS_SESSION_TOKEN"),
    *("AWS_MAX_ATTEMPTS", "AWS_REQUEST_CHECKSUM_CALCULATION", "AZURE_STORAGE_CONNECTION_STRING"),
):
    os.environ.pop(_name, None)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import cocoshard  # noqa: E402
from cocoshard.commands.sample import sample as draw_sample  # noqa: E402
from support.hub import hub_client, hub_server  # noqa: E402
from support.s3 import Bucket, s3_server  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all the libraries' objects again.


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


# Any test of these files may reach another library, through a helper or through the product.
_ABOUT_LIBRARIES = re.compile(
    r"test_(builder|loading|subclass|repair|write_state|rows|rows_own|hub|stores|format_v\d)"
)
# Elsewhere a test names it, or names a helper or a fixture that uses it.
_LIBRARY_WORDS = re.compile(
    r"\bdatasets\.|load_dataset|CocoBuilder|fsspec|hub_client|\b(client|ftp|sftp|remote)\b"
    r"|\b(decoded|views)\("
)

_SERVERS = {"shared_hub", "browser", "ftp", "hiding_ftp", "sftp", "azure", "gcs"}


@cache
def _names_a_library(function):
    return bool(_LIBRARY_WORDS.search(inspect.getsource(function)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # A parameter may name a fixture, which the test then asks for.
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        named = values if "request" in item.fixturenames else ()
        fixtures = {*item.fixturenames, *(value for value in named if type(value) is str)}
        if "s3_endpoint" in fixtures:
            item.add_marker("s3")
        if item.get_closest_marker("s3") or fixtures & _SERVERS:
            item.add_marker("service")
        if (
            item.get_closest_marker("s3")
            or _ABOUT_LIBRARIES.fullmatch(item.path.stem)
            or _names_a_library(item.function)
        ):
            item.add_marker("libraries")
    # The longest first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture(scope="session")
def shared_sample(tmp_path_factory):
    """The sample source. Do not change it; use `sample` for that."""
    folder = tmp_path_factory.mktemp("shared") / "sample"
    draw_sample(folder)
    return folder


@pytest.fixture(scope="session")
def shared_dataset(shared_sample, tmp_path_factory):
    """The sample, built. Do not change it."""
    folder = tmp_path_factory.mktemp("shared") / "dataset"
    cocoshard.build(shared_sample, folder)
    return folder


@pytest.fixture
def sample(shared_sample, tmp_path):
    return shutil.copytree(shared_sample, tmp_path / "sample")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    """Relative paths are in the test's own folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def s3_endpoint():
    with s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint):
    bucket = Bucket(s3_endpoint, f"test-{uuid.uuid4().hex[:12]}")
    bucket.fs.mkdir(bucket.name)
    return bucket


@pytest.fixture(scope="session")
def shared_hub():
    with hub_server() as hub:
        yield hub


@pytest.fixture
def hub(shared_hub):
    """The stand-in for the Hub, with no repos."""
    shared_hub.reset()
    return shared_hub


@pytest.fixture(scope="session")
def client(shared_hub, tmp_path_factory):
    """A process whose clients talk to `hub`. There is one for all tests, as it is slow to start."""
    with hub_client(shared_hub, tmp_path_factory.mktemp("home")) as client:
        yield client


@pytest.fixture
def repo_id(hub):
    """Never used twice, because the clients remember which repos exist."""
    return f"acme/set-{uuid.uuid4().hex[:8]}"
