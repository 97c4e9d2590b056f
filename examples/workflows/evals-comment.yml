# Keeps one comment on the pull request up to date. GitHub runs it from the default branch, with a token that
# can write. So it checks nothing out, takes the report as text alone, and asks GitHub which pull request it is of.
name: Evals comment

on: # zizmor: ignore[dangerous-triggers] it runs nothing of the pull request's
  workflow_run:
    workflows: [Evals]
    types: [completed]

permissions: {}

concurrency: # one at a time for each commit, so that a re-run makes no second comment
  group: evals-comment-${{ github.event.workflow_run.head_sha }}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      actions: read
      pull-requests: write
    steps:
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        continue-on-error: true # with no report, the comment must still stop showing the last one
        with:
          name: kbench-report
          path: ${{ runner.temp }}/kbench-report
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - id: comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
        shell: python
        run: |
          import itertools, json, os, pathlib, urllib.parse, urllib.request

          MARK = "<!-- kbench-report -->"
          env = os.environ

          def api(method, path, body=None):
              request = urllib.request.Request(
                  f"{env['GITHUB_API_URL']}/repos/{env['GITHUB_REPOSITORY']}/{path}",
                  body and json.dumps({"body": body}).encode(),
                  {"Authorization": f"Bearer {env['GITHUB_TOKEN']}", "Content-Type": "application/json"},
                  method=method,
              )
              with urllib.request.urlopen(request, timeout=60) as response:
                  return json.load(response)

          def listed(path, **query):
              for page in itertools.count(1):
                  found = api("GET", f"{path}?{urllib.parse.urlencode({**query, 'per_page': 100, 'page': page})}")
                  yield from found
                  if len(found) < 100:
                      return

          run = json.loads(pathlib.Path(env["GITHUB_EVENT_PATH"]).read_bytes())["workflow_run"]
          file = pathlib.Path(env["RUNNER_TEMP"], "kbench-report", "report.md")
          report = "There is no report: see the run's log."
          if file.is_file() and not file.is_symlink():
              with file.open("rb") as content:
                  report = content.read(60_000).decode(errors="replace")
          report = report.replace("@&#8203;", "@").replace("@", "@\u200b")[:64_000]  # notifies nobody
          body = (
              f"{MARK}\n[Evals]({run['html_url']}) of {run['head_sha']}: **{run['conclusion']}**. "
              f"The pull request's own code wrote what follows.\n\n{report}"
          )
          head = f"{run['head_repository']['owner']['login']}:{run['head_branch']}"
          for pull in listed("pulls", state="open", head=head):
              source = pull["head"]["repo"] or {}
              if (pull["head"]["sha"], source.get("id")) != (run["head_sha"], run["head_repository"]["id"]):
                  continue  # a later push has its own run
              comments = f"issues/{pull['number']}/comments"
              for comment in listed(comments):
                  if (comment["user"] or {}).get("login") == "github-actions[bot]" and comment["body"].startswith(MARK):
                      api("PATCH", f"issues/comments/{comment['id']}", body)
                      break
              else:
                  api("POST", comments, body)
