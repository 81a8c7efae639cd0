name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Make room for the builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Allow the user namespaces that test hosts are made of
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # .ci/run wants Debian and root, and starts a Docker engine of its own, whose data cannot lie on an overlay.
      - name: Run .ci/run
        run: >-
          docker run --rm --init --privileged --shm-size 2g
          --volume "$PWD:/source:ro"
          --volume "$RUNNER_TEMP/bin/micromamba:/usr/local/bin/micromamba:ro"
          --volume /var/cache/orchestrator-rig
          python:3.11-bookworm sh -c 'cp -r /source /checkout && /checkout/.ci/run'
