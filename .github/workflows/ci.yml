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
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # .ci/api compares with the released commit
      - uses: actions/setup-go@v6
        with:
          go-version: 1.26.x
          cache-dependency-path: "**/go.sum"
      - run: .ci/run
        env:
          # Ubuntu 24.04 lets Chrome set up its sandbox, but not the image's Chromium.
          SETTLE_TEST_CHROMIUM: /usr/bin/google-chrome

  image:
    runs-on: ubuntu-24.04 # it has Docker, kind, kubectl and Helm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/image
