"""What can be checked without a container engine: that these files agree with the server."""

import json
import re
from pkgutil import resolve_name

import pytest
import yaml

from formwork.server.cluster.settings import ClusterSettings
from formwork.server.settings import Settings
from tests.operations.tools import DOCKER, ROOT, needs, run

SHUTDOWN_SECONDS = Settings.model_fields["shutdown_seconds"].default


def manifest(name):
    return next(yaml.safe_load_all((DOCKER / "kubernetes" / name).read_text()))


def test_every_variable_is_a_setting():
    files = [ROOT / "Dockerfile", *DOCKER.rglob("*.yaml")]
    names = {name.lower() for file in files for name in re.findall(r"FORMWORK_(\w+)", file.read_text())}
    assert names
    assert names <= Settings.model_fields.keys()


@needs("docker-compose")
@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.cuda.yaml"]])
def test_compose_builds_a_real_target_and_publishes_on_loopback(files):
    flags = [f"--file={DOCKER / file}" for file in files]
    services = json.loads(run("docker-compose", *flags, "config", "--format=json"))["services"]
    assert f" AS {services['formwork']['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert int(services["formwork"]["stop_grace_period"].removesuffix("s")) > SHUTDOWN_SECONDS


def test_kubernetes_leaves_time_to_drain():
    pod = manifest("formwork.yaml")["spec"]["template"]["spec"]
    pause = int(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + SHUTDOWN_SECONDS


def test_kuberay_arguments_are_settings_that_fit_its_workers():
    spec = manifest("rayservice.yaml")["spec"]
    settings = ClusterSettings(**yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"])
    workers = spec["rayClusterConfig"]["workerGroupSpecs"][0]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert settings.most_replicas <= workers["maxReplicas"]
    assert settings.cpus_per_replica <= int(limits["cpu"])
    assert settings.gpus_per_replica <= limits["nvidia.com/gpu"]


def test_every_kuberay_pod_has_the_api_key():
    cluster = manifest("rayservice.yaml")["spec"]["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        assert "FORMWORK_API_KEY" in [variable["name"] for variable in container["env"]]


def test_kuberays_import_path_names_the_application():
    (application,) = yaml.safe_load(manifest("rayservice.yaml")["spec"]["serveConfigV2"])["applications"]
    documented_by_303055d = "formwork.server.cluster.application:build"
    assert resolve_name(application["import_path"]) is resolve_name(documented_by_303055d)
