"""The action that deletes a RayCluster, against a real kube-apiserver."""

import json
import os
from pathlib import Path

import pytest

import otel_ml
from support import kubernetes_api, wait_for
from support.alarms import events

CLUSTERS = "/apis/ray.io/v1/namespaces/ml/rayclusters"
RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces/ml"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with kubernetes_api.running(tmp_path_factory.mktemp("kubernetes")) as server:
        server.create("/api/v1/namespaces", "Namespace", "ml")
        # The role that docs/guides/cluster.md asks for.
        rule = {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["delete"]}
        server.create(f"{RBAC}/roles", "Role", "deleter", rules=[rule])
        binding = {"roleRef": {"kind": "Role", "name": "deleter"}}
        binding["subjects"] = [{"kind": "User", "name": "watcher"}]
        server.create(f"{RBAC}/rolebindings", "RoleBinding", "deleter", **binding)
        yield server


def fire(*targets, meanwhile=lambda: None):
    then = [f"delete_raycluster:{target}" for target in targets]
    with otel_ml.init(directory="data", alarms=otel_ml.Alarm("a", "step() > 0", then=then)) as ctx:
        meanwhile()
        ctx.report({"loss": 1}, step=1)
        wait_for(lambda: len(events("data", "action")) == len(targets), 240, pause_s=0.5)
    return [(one["action"], one["ok"], one["detail"]) for one in events("data", "action")]


def test_only_the_named_cluster_is_deleted_and_a_wrong_name_is_a_failure(server, monkeypatch):
    for name in ("sweep", "other"):
        server.create(CLUSTERS, "RayCluster", name)
    monkeypatch.setenv("KUBECONFIG", server.kubeconfig("watcher", namespace="ml"))

    deleted, misspelt, forbidden = fire("sweep", "ml/swep", "default/other")

    left = server.ask("GET", CLUSTERS).json()["items"]
    assert [one["metadata"]["name"] for one in left] == ["other"]
    assert deleted[:2] == ("delete_raycluster:sweep", True) and "ml/sweep" in deleted[2]
    assert misspelt[:2] == ("delete_raycluster:ml/swep", False)
    assert "there is no RayCluster swep in the namespace ml" in misspelt[2]
    assert not forbidden[1] and 'Allow "delete" on rayclusters.ray.io' in forbidden[2]


@pytest.mark.parametrize("name", ["", "ml/", "a/b/c", "../x", "Sweep", "--all", "a b"])
def test_a_name_that_kubernetes_would_refuse_is_refused_at_once(name):
    with pytest.raises(otel_ml.ConfigError, match="NAMESPACE/NAME"):
        otel_ml.Alarm("a", "step() > 0", then=f"delete_raycluster:{name}")


def test_without_a_cluster_to_ask_set_up_fails(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    with pytest.raises(otel_ml.ConfigError, match="Set KUBECONFIG"):
        otel_ml.init(alarms=otel_ml.Alarm("a", "step() > 0", then="delete_raycluster:sweep"))


def edit(path, change):
    change(config := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(config))


def test_the_context_is_the_one_that_kubectl_had_at_set_up(server, monkeypatch, tmp_path):
    server.create(CLUSTERS, "RayCluster", "pinned")
    first, second = server.kubeconfig("watcher", namespace="ml"), tmp_path / "second"
    other = {"name": "prod", "context": {"cluster": "test", "user": "watcher", "namespace": "prod"}}
    second.write_text(json.dumps({"contexts": [other], "current-context": "prod"}))
    monkeypatch.setenv("KUBECONFIG", f"{first}{os.pathsep}{second}")

    def switch(config):
        config["current-context"] = config["contexts"][0]["context"]["namespace"] = "prod"

    [(_, ok, detail)] = fire("pinned", meanwhile=lambda: edit(first, switch))

    assert ok and "ml/pinned" in detail


def test_a_context_that_has_come_to_mean_another_server_is_refused(server, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", path := server.kubeconfig("watcher", namespace="ml"))

    def move(config):
        config["clusters"][0]["cluster"]["server"] += "/elsewhere"

    [(_, ok, detail)] = fire("sweep", meanwhile=lambda: edit(path, move))

    assert not ok and "nothing was deleted" in detail and "/elsewhere" in detail


@pytest.mark.parametrize("text", ['users:\n- user:\n    token: "madeup0123', "contexts: []"])
def test_a_broken_kubeconfig_fails_set_up_and_is_not_quoted(monkeypatch, tmp_path, text):
    (path := tmp_path / "config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(path))

    with pytest.raises(otel_ml.ConfigError, match=r"kubeconfig .* cannot be used") as raised:
        otel_ml.init(alarms=otel_ml.Alarm("a", "step() > 0", then="delete_raycluster:sweep"))

    assert "madeup" not in str(raised.value)
