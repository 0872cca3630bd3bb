"""kuberay.yaml against KubeRay's field definitions and rules, and against the autoscaler that will read it.

The fields are from ray-operator/apis/ray/v1/{rayjob,raycluster}_types.go, and the rules from
ray-operator/controllers/ray/utils/validation.go. Kubernetes drops or refuses a field that is not defined there.
"""

import re
import shlex
from pathlib import Path

import typer
import yaml

from framebank.cli import app

FOLDER = Path(__file__).parents[2] / "jobs/cluster"
TEXT = (FOLDER / "kuberay.yaml").read_text()
JOB = yaml.safe_load(TEXT)
CLUSTER = JOB["spec"]["rayClusterSpec"]

# The fields that a job of this kind may want, with their types. A pod template is Kubernetes' and not KubeRay's.
GROUP = {"template": dict, "rayStartParams": dict}
WORKER_GROUP = GROUP | {"groupName": str, "replicas": int, "minReplicas": int, "maxReplicas": int, "numOfHosts": int}
RAY_JOB_SPEC = {
    "activeDeadlineSeconds": int,
    "backoffLimit": int,
    "entrypoint": str,
    "runtimeEnvYAML": str,
    "shutdownAfterJobFinishes": bool,
    "submissionMode": str,
    "submitterPodTemplate": dict,
    "ttlSecondsAfterFinished": int,
    "rayClusterSpec": {
        "authOptions": {"mode": str, "secretName": str},
        "autoscalerOptions": {"idleTimeoutSeconds": int, "upscalingMode": str},
        "enableInTreeAutoscaling": bool,
        "headGroupSpec": GROUP | {"serviceType": str},
        "rayVersion": str,
        "workerGroupSpecs": [WORKER_GROUP],
    },
}


def assert_conforms(value, definition):
    if isinstance(definition, dict):
        for field in value:
            assert_conforms(value[field], definition[field])
    elif isinstance(definition, list):
        for item in value:
            assert_conforms(item, definition[0])
    else:
        assert type(value) is definition, value


def test_every_field_is_kuberays_and_has_its_type():
    assert (JOB["apiVersion"], JOB["kind"]) == ("ray.io/v1", "RayJob")
    assert_conforms(JOB["spec"], RAY_JOB_SPEC)
    for group in [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]:
        assert group["template"]["spec"]["containers"]
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())


def test_the_operator_knows_the_token():
    assert CLUSTER["authOptions"]["mode"] == "token"
    assert f"create secret generic {CLUSTER['authOptions']['secretName']} --from-literal=auth_token=" in TEXT
    # A container's variable would win over the token that the operator sends.
    assert "RAY_AUTH" not in TEXT
    assert tuple(map(int, CLUSTER["rayVersion"].split("."))) >= (2, 52, 0)
    assert re.findall(r"ray\[default\]==([\d.]+)", (FOLDER / "Dockerfile").read_text()) == [CLUSTER["rayVersion"]]


def test_rays_autoscaler_can_add_gpu_workers_and_puts_none_on_the_head():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    assert CLUSTER["enableInTreeAutoscaling"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": CLUSTER})
    head, workers = (config["available_node_types"][name] for name in (config["head_node_type"], "gpu"))
    assert head["resources"]["CPU"] == 0
    assert workers["resources"] == {"CPU": 16, "GPU": 1, "memory": 48 << 30}
    assert workers["min_workers"] <= CLUSTER["workerGroupSpecs"][0]["replicas"] < workers["max_workers"]


def test_the_entrypoint_parses():
    _, name, *words = shlex.split(JOB["spec"]["entrypoint"])
    options = typer.main.get_command(app).commands[name].make_context(name, words).params
    assert (options["device"], options["ray"]) == ("cuda", "auto")
    assert all(place.startswith("s3://") for place in (*options["sources"], options["store"]))
    assert re.findall(r"ARG MODELS=(.+)", (FOLDER / "Dockerfile").read_text()) == list(options["model"])


def test_no_volume_is_needed_and_every_node_has_the_buckets_credentials():
    assert '"/src[buckets,screen]"' in (FOLDER / "Dockerfile").read_text()
    for group in [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        assert "volumes" not in pod
        assert f"create secret generic {pod['containers'][0]['envFrom'][0]['secretRef']['name']} " in TEXT
