"""The deployment trial, which scripts/test-deploy runs in namespaces of its own."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import control_plane
import fsspec
import numpy as np
import pandas as pd
import yaml
from containers import ROOT, Container, Image, Process, owned_by, require, run, wait_until
from control_plane import get, kubectl

import daskelm

DEPLOY = ROOT / "deploy"
S3 = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:5555",
    "AWS_ACCESS_KEY_ID": "trial",
    "AWS_SECRET_ACCESS_KEY": "trial",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
USER = 1000
N_ROWS = 300_000  # enough that a pass is under way when the job is killed


def main(tools: Path, work: Path) -> None:
    work.chmod(0o755)
    os.chdir(work)
    os.environ.update(S3)
    print("Building the image", flush=True)
    image = Image(tools / "base", work)
    kernels = image.kernel_files()
    require(
        kernels and all("x86-64-v3" in name for name in kernels), "the image lacks portable kernels"
    )

    print("Fitting locally", flush=True)
    sales().to_parquet("sales.parquet")
    Path("data").mkdir()
    run("daskelm", "convert", "sales.parquet", "--target=price", "-o", "data/sales.zarr")
    job = f"--config={DEPLOY}/job.yaml"
    run("daskelm", "train", "data/sales.zarr", job, "--checkpoint=progress", "-o", "local.elm")
    run(DEPLOY / "make-certificates", "tls")

    print("Running the Kubernetes job", flush=True)
    try_kubernetes(image, tools, work)
    print("Running compose's services", flush=True)
    try_compose(image, work)
    print("Running the image's other commands", flush=True)
    for command in (
        "report /data/sales.elm --data /data/sales.zarr -o /data/report.html",
        "export /data/sales.elm -o /data/sales.onnx",
        "demo",
    ):
        arguments, mount = ["daskelm", *command.split()], f"{work}/data:/data"
        container = Container(arguments[1], arguments, str(USER), mounts=[mount])
        image.start(container, hosts=[]).require_success()
    require(image.kernel_files() == kernels, "containers compiled kernels that the image lacks")
    print("Passed")


def sales(n_rows: int = N_ROWS) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n_rows, 6)), columns=list("abcdef"))
    table["shop"] = rng.choice(["north", "south", "west"], n_rows)
    signal = np.sin(table.a) + table.b * (table.shop == "west")
    return table.assign(price=signal + rng.normal(0, 0.3, n_rows))


def try_kubernetes(image: Image, tools: Path, work: Path) -> None:
    """Follow the manifest's own instructions, kill the job, and resume it."""
    moto = Process(work / "s3.log", "moto_server", "--host=127.0.0.1", "--port=5555")
    control_plane.start(tools / "operator", work)
    wait_until(lambda: "Running on" in moto.tail, "the S3 server")
    fsspec.filesystem("s3").mkdir("my-bucket")
    run("daskelm", "convert", "sales.parquet", "--target=price", "-o", "s3://my-bucket/sales.zarr")
    Path("s3.env").write_text("".join(f"{name}={value}\n" for name, value in S3.items()))
    shutil.copy(DEPLOY / "job.yaml", work)
    manifest = DEPLOY / "daskjob.yaml"
    for line in manifest.read_text().splitlines():
        if line.startswith("#   kubectl create"):
            run(*line.split("#")[1].split())
    n_pods = (
        2 + yaml.safe_load(manifest.read_text())["spec"]["cluster"]["spec"]["worker"]["replicas"]
    )

    def start() -> list[Process]:
        kubectl("apply", "--validate=strict", "--filename", manifest)
        wait_until(
            lambda: len(get("pods")["items"]) == n_pods, f"the operator to make {n_pods} pods"
        )
        pods = sorted(get("pods")["items"], key=lambda pod: "runner" not in pod["metadata"]["name"])
        for pod in pods:
            name = pod["spec"]["containers"][0]["image"]
            require(
                name == f"registry.example/daskelm:{daskelm.__version__}", f"the image is {name}"
            )
        hosts = _service_names(pods)
        return [image.start(control_plane.container_of(pod, work), hosts) for pod in pods]

    def end(has_succeeded: bool) -> None:
        control_plane.set_phase("daskelm-runner", "Succeeded" if has_succeeded else "Failed")
        wanted = "Successful" if has_succeeded else "Failed"
        wait_until(
            lambda: get("daskjob", "daskelm")["status"]["jobStatus"] == wanted,
            f"the status {wanted}",
        )
        wait_until(lambda: len(get("pods")["items"]) == 1, "the operator to remove the cluster")
        kubectl("delete", "--cascade=foreground", "--filename", manifest)

    kill_and_resume(start, end, "s3://my-bucket/sales")


def _service_names(pods: list[dict]) -> list[str]:
    """Return the names of the services, each of which must lead to a pod's port of its number."""
    services = get("services")["items"]
    for service in services:
        selector = service["spec"]["selector"].items()
        ports = {
            (port["name"], port["containerPort"])
            for pod in pods
            if selector <= pod["metadata"]["labels"].items()
            for port in pod["spec"]["containers"][0].get("ports", [])
        }
        for port in service["spec"]["ports"]:
            require((port["targetPort"], port["port"]) in ports, f"no pod serves {port}")
    return [service["metadata"]["name"] for service in services]


def try_compose(image: Image, work: Path) -> None:
    """Run the services as compose resolves them, kill them, and run them again."""
    shutil.copy(DEPLOY / "compose.yaml", work)
    owned_by(work / "tls", USER)
    owned_by(work / "data", USER)
    services = json.loads(run("docker-compose", "config", "--format=json"))["services"]

    def start() -> list[Process]:
        processes = []
        for name in sorted(services, key=lambda name: name != "train"):
            service = services[name]
            mounts = [
                f"{volume['source']}:{volume['target']}:{'ro' if volume.get('read_only') else 'rw'}"
                for volume in service["volumes"]
            ]
            for replica in range(service.get("deploy", {}).get("replicas", 1)):
                container = Container(
                    f"{name}-{replica}",
                    service["command"],
                    service["user"],
                    service["environment"],
                    mounts,
                )
                processes.append(image.start(container, list(services)))
        return processes

    kill_and_resume(start, lambda _: None, f"{work}/data/sales")


def kill_and_resume(
    start: Callable[[], list[Process]], end: Callable[[bool], None], stem: str
) -> None:
    """Kill a job after its first pass, start it again, and compare its model with the local one.

    ``start`` returns the client's process and then the cluster's. ``stem`` begins the files' names.
    """
    storage, path = fsspec.url_to_fs(stem, use_listings_cache=False)

    def saved_passes() -> dict:
        return {
            name: storage.modified(name) for name in storage.glob(f"{path}.checkpoint/pass-*.npz")
        }

    def has_saved_two_passes() -> bool:
        for process in processes:
            process.require_running()
        return len(saved_passes()) >= 2

    def has_finished() -> bool:
        for process in processes[1:]:
            process.require_running()
        return processes[0].has_ended()

    processes = start()
    wait_until(has_saved_two_passes, "a checkpoint", 300)
    for process in processes:
        process.kill()
    require(not storage.exists(f"{path}.elm"), "the job ended before it was killed")
    first_pass = min(saved_passes().items())
    end(False)

    processes = start()
    wait_until(has_finished, "the resumed job", 300)
    processes[0].require_success()
    require(min(saved_passes().items()) == first_pass, "the job began anew")
    for process in processes[1:]:
        require("tls://" in process.log.read_text(), f"{process.log.stem} did not use TLS")
        process.kill()
    end(True)

    X = sales(1000).drop(columns="price")
    difference = np.abs(
        daskelm.load(f"{stem}.elm").predict(X) - daskelm.load("local.elm").predict(X)
    )
    print(f"  The resumed job's predictions differ from the local fit's by {difference.max():.0e}")
    require(difference.max() < 1e-6, "the models differ")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
