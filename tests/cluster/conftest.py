import pytest

from dev.control_plane import HAS_MUTATING_POLICY, MUTATING_POLICY_FLAGS, ControlPlane


@pytest.fixture(scope="session")
def plane():
    """Shared between tests: use names of your own, and remove whatever affects other writes."""
    with ControlPlane() as shared:
        yield shared


@pytest.fixture(scope="module")
def own_plane():
    """For a module that restarts the API server or looks at the whole cluster."""
    with ControlPlane() as own:
        yield own


@pytest.fixture(scope="module")
def gated_plane():
    """Like `own_plane`, and it serves MutatingAdmissionPolicy."""
    if not HAS_MUTATING_POLICY:
        pytest.skip("MutatingAdmissionPolicy needs Kubernetes 1.34")
    with ControlPlane(*MUTATING_POLICY_FLAGS) as own:
        yield own
