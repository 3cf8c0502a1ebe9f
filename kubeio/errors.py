"""Failures of the API server or of the way to it. Each reads as one line that names the cause."""


class KubeError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class CredentialsError(KubeError):
    """There is no usable kubeconfig or in-cluster account."""


class UnreachableError(KubeError):
    """The server gave no answer, or one that is not Kubernetes'."""


class CutOffError(UnreachableError):
    """A streamed answer began, and then broke or fell silent."""


class ApiError(KubeError):
    """The server answered with a failure.

    `retry_after` is the seconds that it asked us to wait. `resume` is the token that it offered in place of
    a list's expired one.
    """

    def __init__(
        self, status: int, reason: str, message: str, *, retry_after: float | None = None, resume: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.retry_after = retry_after
        self.resume = resume
