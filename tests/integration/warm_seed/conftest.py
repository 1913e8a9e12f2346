from testbed.warm_seed.fixtures import _no_remembered_hashes, folder, seed  # noqa: F401
