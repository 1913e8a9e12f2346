"""Whom selectors, network policies and PodMonitors pick, by the rules in their API references."""

import re


def selects(selector, labels):
    def holds(key, operator, values=()):
        return {"Exists": key in labels, "In": labels.get(key) in values}[operator]

    expressions = selector.get("matchExpressions", ())
    return selector.get("matchLabels", {}).items() <= labels.items() and all(holds(**e) for e in expressions)


def open_ports(manifests, target, source, namespace=None, *, has_end_port=True):
    """What a pod labelled `source` reaches of one labelled `target`. `namespace` puts it in another one.

    A network plugin that lacks `endPort` opens only the first port of a range.
    """

    def admits(peer):
        if "namespaceSelector" in peer:
            if not selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace}):
                return False
        elif namespace:
            return False
        return selects(peer.get("podSelector", {}), source)

    def ports_of(rule):
        if not rule.get("ports"):
            return range(1, 65536)
        ends = ((span["port"], span.get("endPort") if has_end_port else None) for span in rule["ports"])
        return [port for first, last in ends for port in range(first, (last or first) + 1)]

    policies = [
        p["spec"] for p in manifests.of_kind("NetworkPolicy") if selects(p["spec"]["podSelector"], target)
    ]
    rules = [rule for policy in policies for rule in policy["ingress"]] if policies else [{}]
    return {
        port
        for rule in rules
        if not rule.get("from") or any(map(admits, rule["from"]))
        for port in ports_of(rule)
    }


def scraped(manifests, pod, worker_index=0):
    """The PodMonitor's endpoints that have a target in this Pod."""
    spec = manifests.one("PodMonitor")["spec"]
    meta = {"__meta_kubernetes_pod_label_leaderworkerset_sigs_k8s_io_worker_index": str(worker_index)}

    def keeps(rule):
        assert rule["action"] == "keep"
        return re.fullmatch(rule["regex"], ";".join(meta[name] for name in rule["sourceLabels"]))

    return [
        endpoint
        for endpoint in spec["podMetricsEndpoints"]
        if selects(spec["selector"], pod.labels)
        and endpoint["port"] in pod.ports
        and all(map(keeps, endpoint.get("relabelings", ())))
    ]
