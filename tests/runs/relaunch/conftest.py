import pytest

from tests.support.aws import account, no_backoff  # noqa: F401
from tests.support.webhook import Webhook


@pytest.fixture
def webhook():
    with Webhook() as server:
        yield server
