name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Debian packages Chromium; Ubuntu has only a snap
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        pins:
          - torch==2.11.0 triton==3.6.0 diffusers==0.44.0 # the lowest that are supported
          - "" # the newest that install
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
        env:
          PINS: ${{ matrix.pins }}
