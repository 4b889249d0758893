name: Matrix

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # for the canary

permissions:
  contents: read

env:
  SIMDE_VERSION: 0.8.2

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      cells: ${{ steps.list.outputs.cells }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: echo "cells=$(ci/matrix --list)" >>"$GITHUB_OUTPUT"

  cell:
    name: ${{ matrix.cell }}
    needs: list
    runs-on: ubuntu-24.04
    container: ${{ matrix.cell == 'arm' && 'python:3.11-bookworm' || '' }}
    timeout-minutes: 60
    continue-on-error: ${{ matrix.cell == 'canary' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.cells) }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.cell != 'arm'
        uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Fetch SIMDe, since Ubuntu 24.04's is older than the build accepts
        run: git clone --depth 1 --branch "v$SIMDE_VERSION" https://github.com/simd-everywhere/simde "$RUNNER_TEMP/simde"
      - if: matrix.cell == 'clang'
        run: sudo apt-get update -qq && sudo apt-get install -y -qq clang
      - if: matrix.cell == 'arm'
        run: apt-get update -qq && apt-get install -y -qq g++-aarch64-linux-gnu qemu-user
      - run: ci/matrix "$CELL"
        env:
          CELL: ${{ matrix.cell }}
          CMAKE_INCLUDE_PATH: ${{ runner.temp }}/simde
