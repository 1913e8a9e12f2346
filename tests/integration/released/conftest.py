from contextlib import closing

import pytest
import requests

from tests.integration.released.trees import ROOT, Tree, check_out_release


@pytest.fixture(scope="session")
def release_root(tmp_path_factory):
    return check_out_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="package")
def _trees(release_root, tmp_path_factory):
    with (
        closing(Tree(release_root, tmp_path_factory.mktemp("old"))) as old,
        closing(Tree(ROOT, tmp_path_factory.mktemp("new"))) as new,
    ):
        yield {"old": old, "new": new}


@pytest.fixture
def trees(_trees):
    yield _trees
    for tree in _trees.values():
        tree.call("replica:close")
        strays = [
            file for file in tree.call("replica:imported_files") if not file.startswith(f"{tree.root}/")
        ]
        assert strays == []


@pytest.fixture
def old(trees):
    return trees["old"]


@pytest.fixture
def new(trees):
    return trees["new"]


@pytest.fixture(params=["old-to-new", "new-to-old"])
def pair(request, trees):
    """The seed's tree, and the other."""
    return [trees[name] for name in request.param.split("-to-")]


@pytest.fixture
def http():
    with requests.Session() as session:
        session.trust_env = False
        yield session
