"""The example for Kubernetes, with a stand-in for what a cluster makes of a manifest: names, variables and commands."""

import os
import re
from typing import Any

import yaml
from jobs import greetings, lines

SECRETS = {("hello", "token"): "0123456789abcdef"}
INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def environment(container: dict[str, Any], index: int) -> dict[str, str]:
    variables = {"KUBERNETES_SERVICE_HOST": "kubernetes", "JOB_COMPLETION_INDEX": str(index)}
    for entry in container["env"]:
        if secret := entry["valueFrom"].get("secretKeyRef"):
            variables[entry["name"]] = SECRETS[secret["name"], secret["key"]]
        else:
            assert entry["valueFrom"]["fieldRef"]["fieldPath"] == INDEX_FIELD
            variables[entry["name"]] = str(index)
    return variables


def test_the_example(network, root, colligo_command) -> None:
    service, job = yaml.safe_load_all((root / "examples/cluster/kubernetes.yaml").read_text())
    name, spec, pod = job["metadata"]["name"], job["spec"], job["spec"]["template"]["spec"]
    # Only on these conditions do all pods run at once, with the names JOB-INDEX.SERVICE.
    assert spec["completionMode"] == "Indexed" and spec["parallelism"] == spec["completions"]
    assert service["spec"]["clusterIP"] == "None" and service["spec"]["selector"] == {"job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"] and pod["restartPolicy"] == "Never"
    [container] = pod["containers"]

    pods = [network.add_host(f"{name}-{index}") for index in range(spec["completions"])]
    full_names = {f"{host.name}.{pod['subdomain']}": host.address for host in pods}
    launchers = []
    # The last pod starts first. It knows only its own name, until pod 0 has been scheduled.
    for index, host in reversed(list(enumerate(pods))):
        host.know({host.name: host.address})
        env = environment(container, index)
        words = [*container["command"], *container["args"]]
        command = [re.sub(r"\$\((\w+)\)", lambda match, env=env: env[match[1]], word) for word in words]
        path = {"PATH": f"{colligo_command.parent}:{os.environ['PATH']}"}
        launchers.append(host.start(command, env | path, cwd=root / "build/examples"))
    for host in pods:
        host.know({host.name: host.address, **full_names})
    assert lines(*(launcher.finish() for launcher in launchers)) == greetings(8)
