# Copy to .github/workflows/attnfuzz.yml. The kernels and their settings are in the project's attnfuzz.toml, and the
# accepted accuracy is in attnfuzz.baseline: see docs/ci.md.
name: attnfuzz

on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"

permissions:
  contents: read

jobs:
  attnfuzz:
    runs-on: ubuntu-24.04 # For a GPU kernel, a runner of your own.
    timeout-minutes: 330
    env:
      SEARCH_TIME: ${{ github.event_name == 'schedule' && '5h' || '3m' }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          ATTNFUZZ_WHEEL: ${{ vars.ATTNFUZZ_WHEEL }} # The path or URL of a wheel from scripts/wheel.
        run: pip install "$ATTNFUZZ_WHEEL" .

      # The database holds the corpus and the open findings, so each search goes on from the last night's.
      - uses: actions/cache/restore@v5
        with:
          path: attnfuzz.db
          key: attnfuzz-${{ github.run_id }}
          restore-keys: attnfuzz-

      - name: Pinned cases
        run: attnfuzz replay --junit junit/replay.xml --markdown "$GITHUB_STEP_SUMMARY"
      - name: Drift
        if: ${{ !cancelled() }}
        run: attnfuzz drift --baseline attnfuzz.baseline --junit junit/drift.xml --markdown "$GITHUB_STEP_SUMMARY"
      - name: Search # A runner has 14 GB of disk, which PyTorch shares.
        if: ${{ !cancelled() }}
        run: attnfuzz fuzz --time "$SEARCH_TIME" --max-db 2GB --junit junit/fuzz.xml --markdown "$GITHUB_STEP_SUMMARY"
      - name: Report # The cache holds 10 GB, and keeps each night's copy for a week.
        if: ${{ !cancelled() }}
        run: |
          attnfuzz report -o report.html
          attnfuzz findings --json > findings.json
          attnfuzz prune --older-than 0 --max-db 200MB

      - uses: actions/cache/save@v5
        if: ${{ !cancelled() && github.event_name == 'schedule' }}
        with:
          path: attnfuzz.db
          key: attnfuzz-${{ github.run_id }}
      # Artifacts may have as little as 500 MB, so the database stays out. `attnfuzz repro` takes a case of findings.json.
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: attnfuzz
          path: |
            junit/
            report.html
            findings.json
          retention-days: 14
