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
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('pyproject.toml') }}
      - run: .ci/run
        env:
          # PyPI's torch for Linux brings gigabytes of CUDA, which a runner has no use for.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
