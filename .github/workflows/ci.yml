name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        session: [lint, tests, docs]
    uses: ./.github/workflows/session.yml
    with:
      session: ${{ matrix.session }}
      minutes: 45
