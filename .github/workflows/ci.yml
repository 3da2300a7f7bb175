name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: bash .ci/run
        env:
          # torch-npu loads only beside the CPU build of torch. Set this repository variable to the index
          # that PyTorch's install page gives for that build.
          PIP_EXTRA_INDEX_URL: ${{ vars.PYTORCH_CPU_INDEX }}
