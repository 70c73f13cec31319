name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # Both are Apple silicon. MLX's wheel for macOS 26 links differently from the earlier ones.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Build and install
        id: install
        run: make .venv/.dev
      - name: Check Metal against the CPU
        run: .venv/bin/pymlxc check --device gpu
      - name: Run the tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: make test
