"""`rfork-seed MODEL`, read back as a replica reads it."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trustme

from rfork.errors import ForkError, Reason
from rfork.transfer.backends import ENGINES, is_installed
from testbed.hub import COMMIT, MODEL, running_hub
from testbed.planner.processes import running_planner
from testbed.processes import eventually
from testbed.warm_seed import checkpoints
from testbed.warm_seed.checkpoints import MIB, identity_of, noise, served, stored, streaming

pytestmark = pytest.mark.full

DTYPES = (
    "uint8 float64 int8 bfloat16 float16 float32 int16 int32 int64 uint16 uint32 uint64 complex64 float8_e4m3fn "
    "float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)


def sources(*seeds):
    return sorted(report.source for seed in seeds for report in seed.reports())


def with_consolidated(folder):
    return checkpoints.write(folder, {"consolidated.safetensors": {"other.name": noise(MIB, 99)}})


def test_ordinary_folders_are_served_as_vllm_would_read_them_whatever_becomes_of_the_files(seed, tmp_path):
    every_dtype = {
        name: noise(48, number).view(getattr(torch, name)).reshape(3, -1)
        for number, name in enumerate(DTYPES.split())
    }
    odd = {
        "Odd": noise(7, 1),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5),
        "ü": torch.tensor([True]),
    }
    files = {"a-10.safetensors": odd, "a-9.safetensors": every_dtype | {"long": noise(33 * MIB + 1, 2)}}
    awkward = checkpoints.write(tmp_path / "modèle à [1] espace", files)
    snapshot = checkpoints.as_snapshot(
        checkpoints.sharded(tmp_path / "download", 2), tmp_path / "cache", COMMIT
    )
    mistral = with_consolidated(checkpoints.sharded(tmp_path / "mistral", 3))
    stray = checkpoints.write(
        checkpoints.sharded(tmp_path / "stray", 4), {"x.safetensors": {"x": noise(8, 1)}}
    )
    expected = [
        (identity_of(awkward), stored(awkward, "a-9.safetensors", "a-10.safetensors")),
        (identity_of(snapshot), stored(snapshot)),
        (identity_of(mistral), stored(mistral, "consolidated.safetensors")),
        (identity_of(stray), stored(stray, "model-1.safetensors", "model-2.safetensors")),
    ]
    daemon = seed(awkward, snapshot, mistral, stray, shutil.copytree(stray, tmp_path / "copy"))
    assert len(daemon.offers()) == 4
    assert f"\n{daemon.url}\n" in daemon.output

    os.truncate(awkward / "a-9.safetensors", 10)
    with (mistral / "consolidated.safetensors").open("r+b") as file:
        file.write(bytes(MIB))
    shutil.rmtree(tmp_path / "cache")
    checkpoints.sharded(stray, 5)
    for identity, tensors in expected:
        assert served(identity) == tensors
    assert daemon.stop(signal.SIGINT) == 0


def test_the_shards_are_not_taken_from_a_peer_that_holds_the_consolidated_file(seed, folder):
    with_consolidated(folder)
    seed(folder)
    shards = seed(folder, "--storage-format", "hf")
    assert [(r.source, r.reason) for r in shards.reports()] == [("storage", Reason.IDENTITY_MISMATCH)]
    expected = stored(folder, "model-1.safetensors", "model-2.safetensors")
    assert served(identity_of(folder, storage_format="hf"), seeds=[shards.url]) == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_fills_a_second_seed_and_a_replica(seed, folder, engine):
    if not is_installed(engine):
        pytest.skip(f"{engine} is not installed")
    first = seed(folder, "--transport", engine)
    second = seed(folder, env={"RFORK_TRANSPORT": engine})
    assert [(report.source, report.transport) for report in second.reports()] == [("peer", engine)]
    assert first.stop() == 0
    with streaming(identity_of(folder), transport=engine) as (stream, report):
        assert checkpoints.as_data(stream) == stored(folder)
    assert (report.transport, list(report.seeds)) == (engine, [second.url])


def test_seeds_that_start_together_read_storage_once_and_are_found_through_a_planner(seed, folder):
    with running_planner() as planner:
        seeds = [seed(folder, "--planner", planner.url, ready=False) for _ in range(3)]
        assert sources(*(daemon.wait_until_ready() for daemon in seeds)) == ["peer", "peer", "storage"]
        assert served(identity_of(folder), planner=planner.url) == stored(folder)


def test_a_folder_without_weights_needs_a_peer_of_its_version_and_a_token(seed, folder, tmp_path):
    authority, ca, cert = trustme.CA(), tmp_path / "ca", tmp_path / "cert"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert)
    (token := tmp_path / "token").write_text("open sesame")
    flags = ["--tls-cert", cert, "--tls-ca", ca, "--token-file", token, "--weights-version"]
    empty = checkpoints.write(tmp_path / "empty", {})
    first = seed(folder, *flags, "v1")
    lost = seed(empty, *flags, "v2", ready=False)
    second = seed(empty, *flags, "v1", "--report-dir", tmp_path / "reports")
    assert lost.wait_exit(60) == 1
    assert "no peer supplied" in lost.output.splitlines()[-1]
    assert "'v2' here and 'v1' on the seed" in lost.output.splitlines()[-1]
    assert first.stop() == 0

    identity = identity_of(empty, weights_version="v1")
    assert served(identity, seeds=[second.url], tls_ca=ca, token_file=token) == stored(folder)
    assert len(list((tmp_path / "reports").glob("*.json"))) == 1
    with pytest.raises(ForkError, match="unauthorized"):
        served(identity, seeds=[second.url], tls_ca=ca)


def test_a_hub_model_is_downloaded_only_if_no_peer_has_it_and_is_ready_only_then(seed, folder, tmp_path):
    local = checkpoints.sharded(tmp_path / "local", 2)
    with running_hub(folder) as hub:
        hub.lets_weights_through.clear()
        first = seed(local, MODEL, env=hub.env(tmp_path / "first"), ready=False)
        second = seed(f"{MODEL}@v2", env=hub.env(tmp_path / "second"), ready=False)
        first.wait_for("seeding .*local")
        eventually(lambda: hub.ranges, 60)
        assert (first.get("/healthz").status, first.get("/readyz").status) == (200, 503)
        hub.lets_weights_through.set()
        assert first.wait_until_ready().get("/readyz").status == 200
        second.wait_until_ready()
    weights = [end - start for _, start, end in hub.ranges if start > 8]
    assert (sum(weights), hub.downloads) == (4 * MIB, [])

    # With the hub gone and nothing cached, a commit still finds the peers.
    third = seed(f"{MODEL}@{COMMIT}", env=hub.env(tmp_path / "third") | {"HF_HUB_OFFLINE": "1"})
    snapshot = checkpoints.as_snapshot(folder, tmp_path / "cache", COMMIT)
    assert served(identity_of(snapshot), seeds=[third.url]) == stored(folder)


def test_a_signal_ends_a_load_that_is_stuck_in_storage(seed, folder, tmp_path):
    with running_hub(folder) as hub:
        hub.lets_weights_through.clear()
        daemon = seed(MODEL, env=hub.env(tmp_path / "home"), ready=False)
        eventually(lambda: hub.ranges, 60)
        assert daemon.stop(timeout=8) == 0
    assert "Traceback" not in daemon.output


def test_sigterm_lets_a_reader_finish_but_only_until_the_deadline(seed, folder):
    identity = identity_of(folder)
    patient = seed(folder, "--max-rate", "2MB")
    hasty = seed(folder, "--max-rate", "100KB", "--drain-timeout", "0.5")
    patient_url, hasty_url = patient.url, hasty.url
    with ThreadPoolExecutor() as pool:
        finishing = pool.submit(served, identity, seeds=[patient_url])
        cut_off = pool.submit(served, identity, seeds=[hasty_url])
        for daemon in (patient, hasty):
            eventually(lambda: daemon.offers()[0].readers)  # noqa: B023
            daemon.signal(signal.SIGTERM)
        assert finishing.result(60) == stored(folder)
        assert isinstance(cut_off.exception(20), ForkError)
    assert (patient.wait_exit(20), hasty.wait_exit(20)) == (0, 0)
