import subprocess
import sys
import sysconfig
import venv

from dev.pki import Pki
from dev.release import build_wheel
from dev.reviews import account_user, node_review
from dev.webhook import Webhook


def test_the_wheel_serves_from_outside_the_checkout(tmp_path, monkeypatch):
    wheel = build_wheel(tmp_path)
    monkeypatch.chdir(tmp_path)
    environment = tmp_path / "env"
    venv.create(environment)
    install = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps"]
    subprocess.run([*install, wheel], check=True)
    # Borrows the dependencies. The checkout stays out of reach, as its editable hook is not run this way.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert (
        subprocess.run([environment / "bin/python", "-c", "import dev"], capture_output=True).returncode == 1
    )
    for command, subcommand in [("gpuwarden", "audit"), ("gpuwarden-agent", "discover")]:
        assert subcommand in subprocess.check_output([environment / "bin" / command, "--help"], text=True)
    key = "nvidia.com/mig.config"
    with Webhook(tmp_path, Pki(tmp_path), command=environment / "bin/gpuwarden") as webhook:
        answer = webhook.post(
            "/mutate/nodes", node_review(account_user("gpu-operator"), {key: "a"}, {key: "b"})
        )
    assert answer.json()["response"]["status"]["code"] == 409
