"""What sending a notification needs of AWS: SNS, and the secret that holds a webhook's address."""

from orchestrator.aws.clients import Aws


def publish(aws: Aws, topic: str, subject: str, text: str) -> None:
    """Publish once. A retry could repeat the message, so that is for the caller to decide."""
    aws.client("sns", topic.split(":")[3]).once("publish", TopicArn=topic, Subject=subject[:99], Message=text)


def has_subscriber(aws: Aws, topic: str) -> bool:
    """Return whether anyone has confirmed a subscription to the topic."""
    subscriptions = aws.client("sns").items("list_subscriptions_by_topic", "Subscriptions", TopicArn=topic)
    return any(subscription["SubscriptionArn"].startswith("arn:") for subscription in subscriptions)


def read_secret(aws: Aws, reference: str) -> str:
    """Return the value of `secretsmanager:NAME` or `ssm:/PATH`."""
    service, _, name = reference.partition(":")
    region = name.split(":")[3] if name.startswith("arn:") and name.count(":") > 3 else None
    if service == "ssm":
        return str(aws.client("ssm", region).get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"])
    return str(aws.client("secretsmanager", region).get_secret_value(SecretId=name).get("SecretString", ""))
