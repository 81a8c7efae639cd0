"""Runs once per node: fetches the pretrained model into the cache, so that the node's ranks need not each do so."""

import os
import sys

from huggingface_hub import snapshot_download

if not os.path.isdir(sys.argv[1]):
    snapshot_download(
        sys.argv[1], allow_patterns=["*.safetensors", "*.json", "*.txt", "*.model"], ignore_patterns="*/*"
    )
