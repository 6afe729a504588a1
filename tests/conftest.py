"""Fixtures that many tests share. The environment is set before any client library is imported."""

import os
import re
import shutil
import tempfile
import uuid
from functools import cache

_HOME = tempfile.mkdtemp(prefix="cocoshard-tests-")
os.environ.update(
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
from support.s3 import Bucket, s3_server  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@cache
def _uses_libraries(module):
    signs = r"datasets|load_dataset|CocoBuilder|fsspec|support\.(hub|stores|versions)"
    return bool(re.search(signs, module.read_text()))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_endpoint" in item.fixturenames:
            item.add_marker("s3")
        if item.get_closest_marker("s3") or _uses_libraries(item.path):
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


@pytest.fixture(scope="session")
def s3_endpoint():
    with s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint):
    bucket = Bucket(s3_endpoint, f"test-{uuid.uuid4().hex[:12]}")
    bucket.fs.mkdir(bucket.name)
    return bucket
