# Look ahead: what would break if vLLM's main branch were released today?
name: vLLM main

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  look-ahead:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: vllm-project/vllm
          path: _build/vllm
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install the pinned release
        run: |
          make install
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          pinned=$(.venv/bin/python -c "from ascend_ref.versions import PINNED; print(PINNED.vllm_version)")
          # Main is untagged, so it is told to pass for the newest supported release.
          echo "VLLM_VERSION=$pinned" >> "$GITHUB_ENV"

      - name: Drift
        run: ascend-ref drift --from "$VLLM_VERSION" --to _build/vllm 2>&1 | tee _build/drift.txt

      - name: Tests
        if: ${{ !cancelled() }}
        run: |
          {
            VLLM_TARGET_DEVICE=empty uv pip install --python .venv/bin/python ./_build/vllm
            OMP_NUM_THREADS=1 pytest -n 2 --dist loadfile -q --tb=line -m "not emulator_only" tests/engine
          } 2>&1 | tee _build/tests.txt

      - name: Report
        if: ${{ !cancelled() }}
        run: |
          {
            echo "# vLLM main at $(git -C _build/vllm rev-parse --short HEAD)"
            for part in drift tests; do
              printf '\n## %s\n\n' "$part"
              # Indented, so that whatever was printed stays text.
              { tail -n 400 "_build/$part.txt" || echo "did not run"; } | sed 's/^/    /'
            done
          } >> "$GITHUB_STEP_SUMMARY"
