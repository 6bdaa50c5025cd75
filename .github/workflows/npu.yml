# Needs a self-hosted runner labelled `ascend`, with an Atlas A2 or A3 card, its driver, the pinned
# CANN, Python 3.11 or later and a C compiler. The steps are those of docs/install.md.
name: npu

# Never on pull requests: a stranger's code must not run on a machine of our own.
on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: npu

jobs:
  card:
    # Without a runner the job would queue for a day, so pushes start it only once this is set.
    if: github.event_name == 'workflow_dispatch' || vars.NPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, ascend]
    timeout-minutes: 120
    env:
      ASCEND_REF_DEVICE: npu
      TORCH_CPU_INDEX: ${{ vars.TORCH_CPU_INDEX }}
      CANN_ENV: ${{ vars.CANN_ENV || '/usr/local/Ascend/cann/set_env.sh' }}
      # The backend imports torch_npu itself, and the emulator's chapters must start without it.
      TORCH_DEVICE_BACKEND_AUTOLOAD: "0"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Read the pinned versions
        run: |
          python3 - >> "$GITHUB_ENV" <<'END'
          import tomllib
          with open("ascend_ref/versions.toml", encoding="utf-8-sig") as file:
              for name, value in tomllib.loads(file.read()).items():
                  print(f"PINNED_{name.upper()}={value}")
          END
      - name: Install
        run: |
          python3 -m venv .venv
          source .venv/bin/activate
          pip install --upgrade pip
          pip install "torch==$PINNED_TORCH_VERSION" --index-url "${TORCH_CPU_INDEX:?}"
          pip install "setuptools<81" setuptools-scm setuptools-rust wheel jinja2 numpy
          VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE="$PINNED_VLLM_VERSION" pip install \
            --no-binary vllm --no-build-isolation --no-cache-dir "vllm==$PINNED_VLLM_VERSION"
          pip install -e ".[npu]" --group dev -r docs/requirements.txt
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Self-check
        id: selfcheck
        run: |
          # shellcheck source=/dev/null
          source "$CANN_ENV"
          ascend-ref selfcheck | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Notebooks
        if: ${{ !cancelled() && steps.selfcheck.outcome != 'skipped' }}
        run: |
          # shellcheck source=/dev/null
          source "$CANN_ENV"
          pytest --nbval notebooks
