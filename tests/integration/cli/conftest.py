from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import trustme

import rfork
from testbed.cli import MODEL_BYTES, TOKEN, model, scrape, value
from testbed.processes import eventually


@pytest.fixture
def keep():
    """Enters a seed or a server, until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def token_file(tmp_path):
    path = tmp_path / "token"
    path.write_bytes(TOKEN.encode() + b"\r\n")
    return path


@pytest.fixture
def tls(tmp_path):
    """The three TLS settings."""
    authority = trustme.CA()
    leaf = authority.issue_cert("rfork.test")
    paths = {name: tmp_path / name for name in ("tls_ca", "tls_cert", "tls_key")}
    authority.cert_pem.write_to_path(paths["tls_ca"])
    leaf.cert_chain_pems[0].write_to_path(paths["tls_cert"])
    leaf.private_key_pem.write_to_path(paths["tls_key"])
    return paths


@pytest.fixture
def being_read():
    """Makes a seed with a reader that needs `seconds`. Gives the seed and the future of the reader's report."""
    with ThreadPoolExecutor() as threads, ExitStack() as stack:

        def start(seconds):
            patient = {"stall_timeout": 60}
            seed = stack.enter_context(
                rfork.serve(model(), "slow", max_rate=MODEL_BYTES / seconds, **patient)
            )
            reading = threads.submit(rfork.fork, model(), "slow", seeds=seed.url, **patient)
            eventually(lambda: value(scrape(seed.url), "rfork_readers") == 1)
            return seed, reading

        yield start
