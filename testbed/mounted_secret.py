"""A Secret's folder in one pod, which changes as the kubelet changes it."""

import shutil
import tempfile
from pathlib import Path


class MountedSecret:
    """Each name is a link through `..data`, and one rename swaps them all. `secret / name` is a file's path."""

    def __init__(self, folder, files):
        self.folder = folder
        folder.mkdir(parents=True)
        self.update(files)

    def __truediv__(self, name):
        return self.folder / name

    def update(self, files):
        data, version = self / "..data", Path(tempfile.mkdtemp(prefix="..", dir=self.folder))
        for name, content in files.items():
            (version / name).write_bytes(content.encode() if isinstance(content, str) else content)
        before = data.resolve() if data.exists() else None
        (self / "..data_tmp").symlink_to(version.name)
        (self / "..data_tmp").replace(data)
        linked = {path.name for path in self.folder.iterdir() if not path.name.startswith("..")}
        for name in files.keys() - linked:
            (self / name).symlink_to(f"..data/{name}")
        for name in linked - files.keys():
            (self / name).unlink()
        if before:
            shutil.rmtree(before)


def certificate(authority, **validity):
    """The files `tls.crt` and `tls.key`, from a `trustme.CA`."""
    issued = authority.issue_cert("seeds.test", **validity)
    return {"tls.crt": issued.cert_chain_pems[0].bytes(), "tls.key": issued.private_key_pem.bytes()}
