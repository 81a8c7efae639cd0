"""An AWS account on loopback: moto's server, and stand-ins for what moto lacks. Start with `account.py`."""

from tests.support.aws.account import Account, account, no_backoff

__all__ = ["Account", "account", "no_backoff"]
