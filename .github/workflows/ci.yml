name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  # The linters and the tests, on the version of torch that .ci/run pins
  pinned:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: bash .ci/run

  # The tests alone, since type hints differ between versions of torch
  versions:
    name: ${{ matrix.os }}, ${{ matrix.torch }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, torch: "torch==2.11.*" }
          - { os: ubuntu-latest, torch: "torch" }
          - { os: macos-latest, torch: "torch" }
          - { os: windows-latest, torch: "torch" }
    env:
      OMP_NUM_THREADS: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      # Torch's compiler needs cl.exe on the path there, and OpenMP on macOS.
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: runner.os == 'macOS'
        run: brew install libomp
      - run: python -m pip install --quiet --no-cache-dir "${{ matrix.torch }}" --editable ".[dev]"
      - run: python -m pytest --quiet --numprocesses auto --dist worksteal

  # The extras have no builds for this Python, so only the README's command runs on it.
  newest-python:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install --quiet . && rl_zoo3 train --algo double_dqn
