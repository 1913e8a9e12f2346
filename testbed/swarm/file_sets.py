"""Small sets of files, and nodes that offer and fetch them."""

from rfork.caches.cache import Cache
from rfork.caches.file_set import pack
from rfork.caches.key import CacheKey
from rfork.caches.manifest import files_identity
from rfork.errors import ForkError
from rfork.loading.files import FilesSink, as_cache_miss, fetch_files
from rfork.report.journal import CacheJournal

KEY = CacheKey("the cache key of the tests")
TREE = {
    "kernel/code.so": b"\x7fELF" * 400_000,
    "kernel/deep/meta.json": b"{}",
    "empty": b"",
    "plan.json": b"[1]",
}


def write_tree(folder, tree=TREE):
    for name, content in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read_tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def identity(key=KEY, content="graphs", **traits):
    return files_identity("compiled", key, content, traits)


def packed(folder, key=KEY, tree=TREE, **traits):
    return pack(identity(key, **traits), [Cache("kernels", write_tree(folder, tree))], key)


def fetched(node, key=KEY, **traits):
    """The set and its report, or None and the reason."""
    journal = CacheJournal("caches")
    try:
        fetch_files(sink := FilesSink(identity(key, **traits), key), node, journal)
    except ForkError as error:
        return None, as_cache_miss(error).reason
    return sink.files, journal.report
