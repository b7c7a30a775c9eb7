# The checks that need only Linux. Each is a script that can also be run locally.
name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  RUSTUP_TOOLCHAIN: 1.100.1

jobs:
  script:
    name: ${{ matrix.script }}
    runs-on: ubuntu-26.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        script:
          - ci/lint
          - ci/cross
          - ci/features
          - ci/oldest-rust
          - ci/minimal-versions
          - ci/qemu
          - ci/lint-workflows
          - ci/install-check
          - ci/c-library
          - ci/layers
          - ci/net-check
          - ci/async-check
          - ci/real-programs
          - ci/bench-peers --smoke --all
    env:
      AE_TEST_NO_SKIP: 1
    steps:
      - uses: actions/checkout@v7.0.1
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --no-self-update --profile minimal -c clippy -c rustfmt
      - if: matrix.script == 'ci/lint-workflows'
        uses: mamba-org/setup-micromamba@v3.2.1
        with:
          micromamba-version: 2.9.0-0
      - run: ${{ matrix.script }}
