# Runs the pull request's code, so it gets no secret and can write nothing. evals-comment.yml posts its report.
name: Evals

on: pull_request

permissions: {}

jobs:
  evals:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
    env:
      BASELINE: evals/baseline.json
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.13"
      - run: pip install -r requirements.txt # with pytest-kbench in it
      - id: gate
        run: pytest --kbench-benchmark=scenarios --kbench-replay=evals/recording --kbench-baseline="$BASELINE"
      - id: report
        if: ${{ !cancelled() }}
        run: |
          kbench report --baseline="$BASELINE" -o "$RUNNER_TEMP/report.md"
          cat "$RUNNER_TEMP/report.md" >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: kbench-report
          path: ${{ runner.temp }}/report.md
          overwrite: true
