"""A Kubernetes control plane with the Dask operator, and a stand-in for the missing kubelet."""

import base64
import json
import os
import re
import secrets
import subprocess
from pathlib import Path
from typing import Any

from containers import Container, Process, require, run, wait_until

NAMESPACE = "restricted"
_ETCD = "http://127.0.0.1:2379"
_CONTROLLERS = (
    "deployment,replicaset,garbagecollector,serviceaccount,namespace,root-ca-cert-publisher"
)


def kubectl(*arguments: Any, **options: Any) -> str:
    return run("kubectl", *arguments, **options)


def get(*arguments: str) -> dict:
    return json.loads(kubectl("get", *arguments, "--output=json"))


def start(operator: Path, work: Path) -> None:
    """Start it all, with a namespace that enforces the "restricted" Pod Security Standard."""
    token, key = secrets.token_hex(), work / "service-accounts.pem"
    (work / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", key)
    Process(work / "etcd.log", "etcd", "--data-dir", work / "etcd")
    Process(
        work / "apiserver.log",
        "kube-apiserver",
        f"--etcd-servers={_ETCD}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--cert-dir={work}/apiserver",
        f"--token-auth-file={work}/tokens.csv",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=trial",
    )
    config = os.environ["KUBECONFIG"] = str(work / "kubeconfig")
    server = (
        "--server=https://127.0.0.1:6443",
        f"--certificate-authority={work}/apiserver/apiserver.crt",
    )
    wait_until((work / "apiserver/apiserver.crt").exists, "the API server's certificate")
    kubectl("config", "set-cluster", "trial", *server)
    kubectl("config", "set-credentials", "admin", f"--token={token}")
    kubectl(
        "config",
        "set-context",
        "trial",
        "--cluster=trial",
        "--user=admin",
        f"--namespace={NAMESPACE}",
    )
    kubectl("config", "use-context", "trial")
    wait_until(lambda: _succeeds("get", "--raw=/readyz"), "the API server")
    Process(
        work / "controllers.log",
        "kube-controller-manager",
        f"--kubeconfig={config}",
        f"--controllers={_CONTROLLERS}",
        "--leader-elect=false",
        "--secure-port=0",
    )
    kubectl("create", "--filename", next(operator.rglob("crds/daskjob.yaml")).parent)
    kubectl("wait", "--for=condition=established", "crd", "--all")
    kubectl("create", "namespace", NAMESPACE)
    kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
    wait_until(lambda: _succeeds("get", "serviceaccount", "default"), "the service account")
    module = "--module=dask_kubernetes.operator.controller"
    Process(
        work / "operator.log",
        operator / "bin/kopf",
        "run",
        module,
        f"--namespace={NAMESPACE}",
        "--standalone",
    )


def _succeeds(*arguments: str) -> bool:
    return subprocess.run(["kubectl", *arguments], capture_output=True).returncode == 0


def set_phase(pod: str, phase: str) -> None:
    patch = json.dumps({"status": {"phase": phase}})
    kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "--patch", patch)


def container_of(pod: dict, work: Path) -> Container:
    """Return what a kubelet would run for the pod, with its volumes written to folders."""
    name, spec = pod["metadata"]["name"], pod["spec"]
    (container,) = spec["containers"]
    environment = {}
    for source in container.get("envFrom", []):
        environment |= _secret(source["secretRef"]["name"])
    environment |= {entry["name"]: entry["value"] for entry in container.get("env", [])}

    security = spec["securityContext"]
    folders = {}
    for volume in spec["volumes"]:
        require("projected" not in volume, f"{name} mounts a service account's token")
        if "secret" in volume:
            source, files = volume["secret"], _secret(volume["secret"]["secretName"])
        else:
            source, files = (
                volume["configMap"],
                get("configmap", volume["configMap"]["name"])["data"],
            )
        folder = folders[volume["name"]] = work / pod["metadata"]["uid"] / volume["name"]
        folder.mkdir(parents=True)
        for file_name, content in files.items():
            (path := folder / file_name).write_text(content)
            path.chmod(source["defaultMode"])
            os.chown(path, 0, security.get("fsGroup", 0))
    arguments = [*container.get("command", []), *container["args"]]
    return Container(
        name=name,
        command=[
            re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], each) for each in arguments
        ],
        user=f"{security['runAsUser']}:{security.get('fsGroup', security['runAsUser'])}",
        environment=environment,
        mounts=[
            f"{folders[mount['name']]}:{mount['mountPath']}:ro"
            for mount in container["volumeMounts"]
        ],
    )


def _secret(name: str) -> dict[str, str]:
    data = get("secret", name)["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}
