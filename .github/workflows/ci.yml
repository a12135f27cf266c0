name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm
      # The tests start Slurm's daemons, and vLLM in a network namespace of its own.
      options: --privileged --init --shm-size 4g
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2  # .ci/python makes both Pythons with it
        with:
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
