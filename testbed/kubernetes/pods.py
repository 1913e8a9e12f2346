"""What a kubelet, and LeaderWorkerSet's webhook, would make of a pod template."""

import base64
import re


def secrets_of(manifests):
    return {
        (secret["metadata"]["name"], key): base64.b64decode(value).decode()
        for secret in manifests.of_kind("Secret")
        for key, value in secret["data"].items()
    }


def _expand(text, env):
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


class Pod:
    """Its container's `command`, `pre_stop` and `env`, with secret and empty volumes laid out under `root`.

    `secrets` has the text for each (name, key). `given` is what `envFrom` or a webhook supplies, and `hosts`
    has an address for each Service.
    """

    def __init__(self, template, secrets, root, ip="10.0.0.7", given=None, hosts=None):
        self.ip, self.labels = ip, template["metadata"]["labels"]
        (self.container,) = template["spec"]["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        volumes = {volume["name"]: volume for volume in template["spec"].get("volumes", ())}
        moves = {f"{name}:": f"{address}:" for name, address in (hosts or {}).items()}
        for mount in self.container.get("volumeMounts", ()):
            folder = root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            moves[mount["mountPath"]] = str(folder)
            for source in volumes[mount["name"]].get("projected", {}).get("sources", ()):
                secret = source["secret"]
                for item in secret["items"]:
                    if (key := (secret["name"], item["key"])) in secrets or not secret.get("optional"):
                        (folder / item["path"]).write_text(secrets[key])

        def here(text):
            text = _expand(text, self.env)
            for there, moved in moves.items():
                text = re.sub(rf"(?<![\w-]){re.escape(there)}", moved, text)
            return text

        self.env = dict(given or {})
        for variable in self.container["env"]:
            match variable.get("valueFrom"):
                case None:
                    self.env[variable["name"]] = here(variable["value"])
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    self.env[variable["name"]] = ip
                case {"secretKeyRef": {"name": name, "key": key, **rest}}:
                    if (name, key) in secrets or not rest.get("optional"):
                        self.env[variable["name"]] = secrets[name, key]
                case unknown:
                    raise AssertionError(unknown)
        self.command = [here(word) for word in self.container["command"]]
        self.pre_stop = self.container.get("lifecycle", {}).get("preStop", {}).get("exec", {}).get("command")

    def url(self, port, path):
        return f"http://{self.ip}:{self.ports[port]}{path}"


def in_group(index):
    """The variables that LeaderWorkerSet gives a pod."""
    return {"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "qwen-replica-0.qwen-replica.ml"}
