"""The model folder: what is restored after a restart, what is copied into it, and what each node leaves for upload.

Start at `folder.py`. The decisions that need all nodes' listings are in `leader/model_files.py`.
"""
