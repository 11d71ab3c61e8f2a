name: One nox session

on:
  workflow_call:
    inputs:
      session:
        type: string
        required: true
      minutes:
        type: number
        required: true

permissions:
  contents: read

jobs:
  nox:
    name: ${{ inputs.session }}
    runs-on: ubuntu-latest
    timeout-minutes: ${{ inputs.minutes }}
    env:
      # The CPU build of PyTorch is gigabytes smaller. The oldest session installs with uv.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      UV_TORCH_BACKEND: cpu
      SESSION: ${{ inputs.session }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The last is the default. The package session uses both.
          python-version: |
            3.13
            3.11
      - run: python dev.py -s "$SESSION"
