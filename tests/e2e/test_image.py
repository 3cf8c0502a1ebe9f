def test_the_webhook_runs_unprivileged_on_a_read_only_root_from_bytecode(cluster, release):
    pod = cluster.ready_pod(release.namespace, "app.kubernetes.io/component=webhook")
    assert cluster.shell(pod, "id -u").strip() == "65532"
    assert cluster.shell(pod, "findmnt --noheadings --output VFS-OPTIONS /").startswith("ro")

    script = """python -c '
import os, sys, gpuwarden.commands.serve, nodeagent.commands.run
cached = [path for module in sys.modules.values() if (path := vars(module).get("__cached__"))]
print(len(cached) > 100, *(path for path in cached if not os.path.exists(path)))'"""
    assert cluster.shell(pod, script).split() == ["True"]
