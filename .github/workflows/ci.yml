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
      # Some tests run the last release, which they take from the history. Without git, checkout fetches none.
      - run: apt-get -qq update && apt-get -qq install --yes --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/cache@v4
        with:
          path: /var/cache/lab
          key: lab-${{ hashFiles('.ci/tools') }}
      - run: bash .ci/run
