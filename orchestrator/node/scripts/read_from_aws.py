"""Reads from AWS with the image's boto3, which the agent itself may not import.

`read_from_aws.py download S3_URI FILE` downloads a file. `read_from_aws.py secret SERVICE:NAME` prints a secret.
"""

import json
import os
import sys
from typing import Any

import boto3


def client(service: str, reference: str = "") -> Any:
    region = reference.split(":")[3] if reference.startswith("arn:") else os.environ.get("AWS_REGION")
    return boto3.client(service, region_name=region)


def download(uri: str, target: str) -> None:
    bucket, key = uri.removeprefix("s3://").split("/", 1)
    client("s3").download_file(bucket, key, target)


def print_secret(reference: str) -> None:
    service, _, name = reference.partition(":")
    if service == "ssm":
        value = client(service, name).get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"]
    else:
        value = client(service, name).get_secret_value(SecretId=name)["SecretString"]
    print(f"\nvalue={json.dumps(value)}")  # on a line of its own, as boto3 may have printed warnings


if __name__ == "__main__":
    if sys.argv[1] == "download":
        download(*sys.argv[2:])
    else:
        print_secret(sys.argv[2])
