name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      # The tests make user namespaces from several programs, so a profile for one would not do.
      - name: Let this runner make user namespaces
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - name: Unpack Debian's kernels
        run: |
          mkdir -p target
          docker run --rm --volume "$PWD:/source" debian:bookworm sh -c 'apt-get update -qq && /source/scripts/kernel-matrix.sh --fetch'
      - run: .ci/run

  apparmor:
    name: doctor --fix on Ubuntu 24.04
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo build --locked
      - name: The barrier is named, and the cure works
        run: |
          sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=1
          target/debug/nemogate doctor | grep 'cause: AppArmor'
          sudo target/debug/nemogate doctor --fix
          target/debug/nemogate run -- true
