# Runs the tests on real processors and real systems, which `.ci/run` can only emulate or link for.
# CONTRIBUTING.md says what each job adds, and what is left to `.ci/run`.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  # A fixed version, so that a new failure comes from the change or from the machine.
  RUSTUP_TOOLCHAIN: 1.95.0
  # A runner has little disk, and builds nothing twice.
  CARGO_INCREMENTAL: "0"
  CARGO_PROFILE_DEV_DEBUG: "false"

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Linux x86-64
            runner: ubuntu-24.04
            packages: --workspace
            machine-code: true
          - name: Linux arm64
            runner: ubuntu-24.04-arm
            packages: --workspace
            machine-code: true
          # The C programs, SOM and Lox's JIT need Linux.
          - name: Windows x64
            runner: windows-2025
            packages: --package picache --package picache-cranelift
            machine-code: true
          # The tests that need machine code or Linux compile to nothing here.
          - name: macOS arm64
            runner: macos-15
            packages: --workspace
            machine-code: false

    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false

      - name: Install Rust
        id: rust
        timeout-minutes: 10
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update

      # Runners with one label have processors of several makes, and a result counts only for its own.
      - name: Name the processor
        run: |
          case $RUNNER_OS in
          Linux) lscpu ;;
          Windows) echo "$PROCESSOR_IDENTIFIER" ;;
          macOS) sysctl machdep.cpu.brand_string ;;
          esac

      - name: Test
        timeout-minutes: 45
        run: cargo test --locked --no-fail-fast ${{ matrix.packages }}

      # The steps below run even if a test has failed, since each tells something of its own.
      - name: Run the quickstart and the tour
        if: ${{ !cancelled() && steps.rust.outcome == 'success' }}
        timeout-minutes: 10
        run: |
          cargo run --locked --example quickstart
          cargo run --locked --example tour

      - name: Link the C libraries with Microsoft's linker
        if: ${{ !cancelled() && steps.rust.outcome == 'success' && runner.os == 'Windows' }}
        timeout-minutes: 10
        run: cargo build --locked --package picache-capi

      - name: Patch under running threads
        if: ${{ !cancelled() && steps.rust.outcome == 'success' && matrix.machine-code }}
        timeout-minutes: 15
        run: cargo run --locked --release --example stress -- --seconds 60

      - name: Load and unload in waves
        if: ${{ !cancelled() && steps.rust.outcome == 'success' && matrix.machine-code }}
        timeout-minutes: 10
        run: cargo run --locked --release --example stress -- --waves 16
