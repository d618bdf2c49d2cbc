name: Tests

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
  oldest:
    name: Python 3.11, lowest versions
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: make test-oldest

  newest:
    name: Python 3.14, latest versions
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_NO_CACHE_DIR: "1" # torch's CUDA libraries would take their disk space twice
      TORCHDROP_ALL_CASES: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: make lint
      - run: make test
