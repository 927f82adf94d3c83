name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # A pull request is checked out as a merge, whose first parent is its base.
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: .ci/run
      - name: Compare the kernels with the base branch's
        if: github.event_name == 'pull_request'
        run: |
          make benchmark-kernels BASE=HEAD^1
          cat build/benchmarks/kernels-compare.md >> "$GITHUB_STEP_SUMMARY"
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: kernel-benchmarks
          path: build/benchmarks
