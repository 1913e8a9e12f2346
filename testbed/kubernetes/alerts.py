"""The chart's alerts, evaluated by promtool."""

import json

import yaml

from testbed.kubernetes.tools import run


def rules_of(manifests):
    (group,) = manifests.one("PrometheusRule")["spec"]["groups"]
    return group["rules"]


def series(name, labels):
    return (
        name
        + "{"
        + ",".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in labels.items())
        + "}"
    )


def check_queries(manifests, folder, samples, expected):
    """Raises Refused unless each query gives its values. `expected` has (minute, query, {labels: value}).

    `samples` has each series' values, a minute apart, in promtool's notation.
    """
    (folder / "rules.yaml").write_text(yaml.dump(manifests.one("PrometheusRule")["spec"]))
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in samples.items()],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in results.items()],
            }
            for minute, query, results in expected
        ],
    }
    (folder / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    run("promtool", "check", "rules", "--lint-fatal", folder / "rules.yaml")
    run("promtool", "test", "rules", folder / "test.yaml")


def firing(minute, *alerts):
    """For `expected`: exactly these fire."""
    query = 'max by (alertname) (ALERTS{alertstate="firing"})'
    return minute, query, {series("", {"alertname": alert}): 1 for alert in alerts}
