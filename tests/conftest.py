import os
from unittest import mock

import pytest
from absl import flags
from hypothesis import HealthCheck, settings

from grain_packing._src.io import clients, scheduler
from grain_packing._src.io.endpoint import RetryPolicy
from tests.range_server import RangeServer

# A script that configures JAX, which must happen before anything else uses it.
collect_ignore = ["on_meshes.py"]

# Grain 0.2.17 reads a flag in `mp_prefetch`.
flags.FLAGS.mark_as_parsed()

# No test or subprocess may use the developer's cloud setup or a metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    CLOUDSDK_CONFIG=os.devnull,
    NO_GCE_CHECK="true",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_storage_clients():
    # A port may be reused, and with it the window that an earlier test has shrunk.
    registry = clients._REGISTRY = clients._Registry()
    # Hedging depends on timing, so it would make request counts vary under load.
    with mock.patch.object(scheduler, "_MAX_CONCURRENT_ATTEMPTS", 1):
        yield
    # Leftover prefetches would otherwise retry, and log, during later tests.
    for endpoint in list(registry._endpoints.values()):
        endpoint.policy = RetryPolicy(max_retries=0)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An HTTP server for `tmp_path`, with a temporary cache for downloaded indices."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    with RangeServer(tmp_path).serve_in_thread() as range_server:
        yield range_server


@pytest.fixture(scope="session")
def s3():
    """The boto3 client and the `storage_options` of a mock S3 server on loopback."""
    import boto3
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    endpoint = "http://{}:{}".format(*moto.get_host_and_port())
    options = {"access_key_id": "dummy-key", "secret_access_key": "dummy-secret"}
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        **{f"aws_{key}": value for key, value in options.items()},
    )
    client.create_bucket(Bucket="corpus")
    yield client, options | {"endpoint": endpoint}
    moto.stop()
