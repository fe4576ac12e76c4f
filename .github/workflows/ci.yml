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

defaults:
  run:
    shell: bash

jobs:
  linux:
    name: Linux (lavapipe)
    runs-on: ubuntu-24.04
    # Debian 12, whose lavapipe and validation layers the scripts are known to pass with.
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y --no-install-recommends python3-venv
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
      - run: .ci/full neon

  desktop:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: macOS (Metal), os: macos-15, adapter: "metal:0" }
          - { name: "Windows (WARP, DXC)", os: windows-2025, adapter: "dx12:0", dxc: true }
          # What an app gets unless it ships dxcompiler.dll. It has no f16 and no subgroups, which users' kernels may ask for.
          - { name: "Windows (WARP, FXC)", os: windows-2025, adapter: "dx12:0", lacks: "--skip f16 --skip subgroup" }
    env:
      # The mock of CUDA's driver needs x86-64 Linux, so `cuda` is only linted here.
      FEATURES: cli,wgpu-31
      WGTENSOR_TEST_DOWNLOAD: 1
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy && rustup default 1.95
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make ONNX's node cases
        run: |
          python -m pip install 'onnx==1.22.*' onnxruntime
          python -X utf8 tests/onnx/make_cases.py "$RUNNER_TEMP/onnx-node"
          echo "WGTENSOR_TEST_ONNX_NODE=$RUNNER_TEMP/onnx-node" >>"$GITHUB_ENV"
      - name: Put the Windows SDK's DXC on the path
        if: matrix.dxc
        run: |
          library=$(printf '%s\n' '/c/Program Files (x86)/Windows Kits/10/bin'/*/x64/dxcompiler.dll | sort -V | tail -n 1)
          test -f "$library"
          cygpath -w "$(dirname "$library")" >>"$GITHUB_PATH"
      - run: cargo clippy --locked --all-targets --all-features -- -D warnings
      - name: Check the adapter
        run: cargo run --locked --features "$FEATURES" -- check --device ${{ matrix.adapter }}
      # `CI` is set, so a test that finds no adapter fails. Trials named `@vulkan` take this platform's first one.
      - name: Test
        if: ${{ !cancelled() }}
        run: cargo test --locked --features "$FEATURES" --no-fail-fast --test={cli,devices,files,models,onnx,ops}
      - name: Test users' kernels
        if: ${{ !cancelled() }}
        run: cargo test --locked --features "$FEATURES" --test kernels -- ${{ matrix.lacks }}
      # These skip by name what the platform lacks: spirv-val, lavapipe, and variants for other widths of subgroup.
      - name: Run the unit tests
        if: ${{ !cancelled() }}
        run: CI=false cargo test --locked --features "$FEATURES" --lib
