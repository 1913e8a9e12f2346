"""A throw-away kube-apiserver and etcd on loopback. No controller or kubelet runs, so no pod does."""

import json
import secrets
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testbed.kubernetes.chart import CHART, values_file
from testbed.kubernetes.tools import BIN, Refused, run
from testbed.processes import Process, eventually, free_port


class ApiServer:
    def __init__(self, folder):
        self.folder = folder

    def kubectl(self, *arguments, stdin=None):
        flags = [f"--cache-dir={self.folder}/cache", "--request-timeout=60s", "--warnings-as-errors"]
        return run("kubectl", *flags, *arguments, stdin=stdin, kubeconfig=self.folder / "kubeconfig")

    def apply(self, objects, *flags):
        """Refuses a field that the API does not have."""
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", "--validate=strict", "--filename=-", *flags, stdin=listed)

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", f"--namespace={namespace}", "--output=json", *what))

    def upgrade(self, namespace, values, helm="helm"):
        """Install or upgrade the release `qwen`."""
        command = [helm, "upgrade", "--install", "qwen", CHART, f"--namespace={namespace}", "--values=-"]
        return run(*command, stdin=values_file(values), kubeconfig=self.folder / "kubeconfig")


@contextmanager
def running_api_server(folder):
    """With the resources of crds.yaml."""
    port, token = free_port(), secrets.token_hex(16)
    clients, peers = f"http://127.0.0.1:{port + 1}", f"http://127.0.0.1:{port + 2}"
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certs/apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    commands = {
        "etcd": f"""--data-dir=etcd --unsafe-no-fsync --listen-client-urls={clients}
            --advertise-client-urls={clients} --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
            --initial-cluster=default={peers}""",
        "kube-apiserver": f"""--etcd-servers={clients} --cert-dir=certs --bind-address=127.0.0.1
            --advertise-address=127.0.0.1 --secure-port={port} --endpoint-reconciler-type=none
            --service-cluster-ip-range=10.96.0.0/24 --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-account-issuer=test --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key""",
    }
    server = ApiServer(folder)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(Process()).spawn([BIN / program, *flags.split()], cwd=folder)
            for program, flags in commands.items()
        ]

        def ready():
            assert all(each.alive for each in processes), [each.output[-2000:] for each in processes]
            try:
                return server.kubectl("get", "--raw=/readyz")
            except Refused:
                return False

        eventually(ready, 120)
        server.kubectl("apply", "--filename", Path(__file__).with_name("crds.yaml"))
        server.kubectl("wait", "--for=jsonpath={.status.acceptedNames.plural}", "crd", "--all")
        server.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield server
