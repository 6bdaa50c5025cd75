name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # vLLM's wheel brings CUDA's libraries, about 9 GB in all.
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Keep the test models and the emulator's torch_npu
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/ascend_ref
          key: ${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('ascend_ref/versions.toml') }}
      # The Makefile reads vLLM's version from ascend_ref/versions.toml.
      - run: make test
