name: Weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        session: [oldest, sweeps, optimizers, recipes, configs, fused, package]
    uses: ./.github/workflows/session.yml
    with:
      session: ${{ matrix.session }}
      minutes: 120
