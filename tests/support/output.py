"""Feeds bytes to the node's line splitter, on virtual time."""

from orchestrator.node.log.lines import LineSplitter
from orchestrator.node.log.redaction import Secrets


def splitter_hiding(*values):
    secrets = Secrets()
    secrets.hide(values)
    return LineSplitter(secrets)


def split(chunks, seconds_apart=0.0, secrets=()):
    """All that is shown. Like the relay, it also asks for what has been waiting at the end of each pause."""
    splitter, lines = splitter_hiding(*secrets), []
    for index, chunk in enumerate(chunks):
        lines += splitter.feed(chunk, index * seconds_apart) + splitter.feed(b"", (index + 1) * seconds_apart)
    return lines + splitter.close()


def bytewise(data):
    return [data[index : index + 1] for index in range(len(data))]


def cut_at_random(data, random):
    cuts = sorted(random.sample(range(len(data)), random.randint(0, min(len(data), 80))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
