# Runs the test suite on each supported kernel.
name: platforms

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
  native:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-26.04, ubuntu-26.04-arm, macos-26]
    env:
      AE_TEST_NO_SKIP: 1
    steps:
      - uses: actions/checkout@v7.0.1
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --no-self-update --profile minimal
      - run: ci/native-tests

  few-fds:
    name: a hard limit of 1,024 fds
    runs-on: ubuntu-26.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7.0.1
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --no-self-update --profile minimal
      - run: ulimit -n 1024 && ci/native-tests

  # A system's Rust package can be older than the workspace's `rust-version`, so these jobs use rustup.
  freebsd:
    runs-on: ubuntu-26.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7.0.1
      - uses: vmactions/freebsd-vm@v1
        with:
          release: "15.1"
          copyback: false
          envs: RUSTUP_TOOLCHAIN
          prepare: pkg install -y bash curl
          run: ci/rustup-tests

  netbsd:
    runs-on: ubuntu-26.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7.0.1
      - uses: vmactions/netbsd-vm@v1
        with:
          release: "11.0"
          copyback: false
          envs: RUSTUP_TOOLCHAIN
          prepare: /usr/sbin/pkg_add bash curl
          run: ci/rustup-tests

  illumos:
    runs-on: ubuntu-26.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7.0.1
      - uses: vmactions/omnios-vm@v1
        with:
          release: "r151058"
          copyback: false
          envs: RUSTUP_TOOLCHAIN
          prepare: pkg install build-essential
          run: CC=gcc ci/rustup-tests

  # rustup has no OpenBSD host, so the runner cross-compiles the tests.
  openbsd:
    runs-on: ubuntu-26.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7.0.1
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --no-self-update --profile minimal -c rust-src
      # This action leaves the virtual machine running, as the ssh destination `openbsd`.
      - uses: vmactions/openbsd-vm@v1
        with:
          release: "7.9"
          sync: "no"
      - run: ci/openbsd-tests openbsd
