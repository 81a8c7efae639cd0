"""Building, pushing and pulling a job's image with Docker, and describing its containers to Compose.

Start with `push.py`, which calls `build.py` and `registry.py`. `docker.py` runs the `docker` command for all of them.
"""
