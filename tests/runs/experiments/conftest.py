from tests.support.aws import account, no_backoff  # noqa: F401
