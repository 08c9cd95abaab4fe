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
    timeout-minutes: 45
    container:
      image: debian:12
      # The tests make namespaces and cgroups. Their overlay mounts can't lie on the container's own overlay.
      options: --privileged --cgroupns host --init --volume /tmp --volume /var/tmp --volume /var/cache/lab
    env:
      LAB_TOOLS: /var/cache/lab
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: /var/cache/lab
          key: lab-${{ hashFiles('.ci/tools') }}
      - run: bash .ci/run
