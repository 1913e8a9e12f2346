"""Directories and object stores give the bytes asked for, of one version, or say why not."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from rfork import ForkError, Reason
from rfork.checkpoint import ranges as remote_file
from rfork.checkpoint.locations import LocalFolder
from rfork.checkpoint.object_stores import ObjectFolder
from rfork.checkpoint.safetensors_file import CheckpointError
from testbed.stores import BUCKET, running_store

BODY = random.Random(0).randbytes(300_000)
NAME = "a b+c%20é#.safetensors"
KEY = f"model/{NAME}"
BUCKETS = ("s3", "gs", "az")


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(remote_file, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(remote_file, "_REQUEST_BYTES", 100_000)
    with running_store() as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        store.objects[KEY] = BODY
        yield store


@pytest.fixture
def open_file(store, tmp_path):
    def open_file(kind, timeout=30):
        if kind == "folder":
            (tmp_path / NAME).write_bytes(BODY)
            return LocalFolder(tmp_path).describe([NAME])[NAME].open()
        return ObjectFolder(f"{kind}://{BUCKET}/model/", timeout).describe([NAME])[NAME].open()

    return open_file


def refusal(file, reason, offset=0, nbytes=1000):
    with pytest.raises(ForkError) as caught:
        file.read_into(offset, memoryview(bytearray(nbytes)))
    assert caught.value.reason is reason
    assert NAME in caught.value.detail
    return caught.value.detail


@pytest.mark.parametrize("kind", [*BUCKETS, "folder"])
def test_threads_read_any_ranges(kind, open_file):
    file, chance = open_file(kind), random.Random(1)
    spans = [(0, len(BODY)), (5, 5), (len(BODY) - 1, len(BODY))]
    spans += [sorted(chance.sample(range(len(BODY)), 2)) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda span: file.read(span[0], span[1] - span[0]), spans))
    assert parts == [BODY[start:end] for start, end in spans]
    assert "truncated" in refusal(file, Reason.STORAGE_CHANGED, len(BODY) - 999)


@pytest.mark.parametrize("kind", [*BUCKETS, "folder"])
@pytest.mark.parametrize(
    "new", [BODY[::-1], BODY[:2000], BODY[:10], None], ids=["other", "short", "tiny", "gone"]
)
def test_another_version_is_never_read(kind, new, open_file, store, tmp_path):
    file = open_file(kind)
    assert file.read(0, 10) == BODY[:10]
    store.objects[KEY] = new
    (tmp_path / NAME).unlink(missing_ok=True)
    if new:
        (tmp_path / NAME).write_bytes(new)
    refusal(file, Reason.STORAGE_CHANGED, 100)
    store.obeys_conditions = False
    refusal(file, Reason.STORAGE_CHANGED, 100)


@pytest.mark.parametrize("kind", BUCKETS)
def test_a_request_is_tried_four_times(kind, open_file, store):
    file = open_file(kind)
    store.faults = [503, "cut", 429]
    assert file.read(7, 1000) == BODY[7:1007]
    store.faults = [500] * 5
    assert "500" in refusal(file, Reason.STORAGE_FAILED)
    assert store.faults == [500]


def test_a_silent_server_is_asked_again(open_file, store):
    file = open_file("gs", timeout=1)
    store.faults = ["silence"]
    assert file.read(7, 1000) == BODY[7:1007]
    assert len(store.requests) >= 2


@pytest.mark.parametrize("kind", BUCKETS)
def test_a_refusal_is_final(kind, open_file, store):
    file = open_file(kind)
    store.faults = [403, 403]
    refusal(file, Reason.STORAGE_FAILED)
    assert store.faults == [403]


@pytest.mark.parametrize("kind", BUCKETS)
def test_a_folder_is_its_own_objects_only(kind, store):
    store.objects |= {"model/": b"", "model-2/x.safetensors": b"x", "model/sub/y.safetensors": b"y"}
    folder = ObjectFolder(f"{kind.upper()}://{BUCKET}/model", 30)
    assert folder.names() == [NAME, "sub/y.safetensors"]
    assert folder.weight_files() == [NAME]
    assert folder.locate("sub/y.safetensors").read_bytes() == b"y"
    with pytest.raises(CheckpointError, match=f"cannot list {kind}://other/model"):
        ObjectFolder(f"{kind}://other/model", 30)


def test_a_profile_gives_s3_its_keys_and_its_region(store, open_file, monkeypatch, tmp_path):
    config = tmp_path / "config"
    config.write_text(
        "[profile p]\nregion=eu-west-1\naws_access_key_id=PROFILE\naws_secret_access_key=x\n"
        f"endpoint_url={store.url}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "p")
    assert open_file("s3").read(0, 4) == BODY[:4]
    assert all("Credential=PROFILE/" in sent and "/eu-west-1/s3/" in sent for sent in store.credentials)


def test_the_streamers_own_variables_reach_a_public_bucket(store, open_file, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{store.url}/elsewhere")
    monkeypatch.setenv("RUNAI_STREAMER_S3_ENDPOINT", store.url)
    monkeypatch.setenv("RUNAI_STREAMER_S3_UNSIGNED", "1")
    assert open_file("s3").read(0, 4) == BODY[:4]
    assert set(store.credentials) == {None}


@pytest.mark.filterwarnings("ignore:The load_credentials_from_file")
def test_a_key_file_opens_google_cloud_storage(store, open_file, monkeypatch, tmp_path):
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "test", "token_uri": f"{store.url}/token"}
    (tmp_path / "key.json").write_text(json.dumps(account | {"private_key": pem.decode(), "project_id": "p"}))
    monkeypatch.setenv("RUNAI_STREAMER_GCS_CREDENTIAL_FILE", str(tmp_path / "key.json"))
    assert open_file("gs").read(0, 4) == BODY[:4]
    assert set(store.credentials) == {"Bearer granted"}


def test_a_shared_access_signature_opens_azure_and_stays_out_of_errors(store, open_file, monkeypatch):
    connection = f"BlobEndpoint={store.url}/account;SharedAccessSignature=?sv=2024&sig=hush"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    file = open_file("az")
    store.faults = [500] * 4
    assert "hush" not in refusal(file, Reason.STORAGE_FAILED)
    assert set(store.credentials) == {"hush"}
