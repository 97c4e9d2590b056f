"""Harbor task folders of our own making."""

import textwrap

ANYWHERE = "[metadata]\nkbench_runs_anywhere = true\n"
SOLVED_IF_DONE = 'if [ -e done ]; then echo 1; else echo 0; fi > "$logs/reward.txt"'
_PRELUDE = '#!/bin/bash\nlogs="${KBENCH_ROOT:-}/logs/verifier"\n'


def write_task(
    folder,
    *,
    toml="",
    test=SOLVED_IF_DONE,
    solve="touch done",
    dockerfile="FROM python:3.13-slim-bookworm\nWORKDIR /app\n",
    files=None,
    anywhere=True,
):
    """`test` has `$logs`, the reward folder. A content of None leaves that file out."""
    contents = {
        "task.toml": f"{textwrap.dedent(toml)}\n{ANYWHERE if anywhere else ''}",
        "instruction.md": "Make a file named done.\n",
        "environment/Dockerfile": dockerfile and textwrap.dedent(dockerfile),
        "tests/test.sh": f"{_PRELUDE}{textwrap.dedent(test)}\n",
        "solution/solve.sh": solve and f"{_PRELUDE}{textwrap.dedent(solve)}\n",
    } | (files or {})
    for name, content in contents.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def run_tasks(project, *options, dataset="tasks", run="run", **how):
    return project.pytest(
        "--kbench-benchmark=tb2", f"--kbench-dataset={dataset}", f"--kbench-run-dir={run}", *options, **how
    )


def outcomes(project, run="run"):
    """`(status, failureKind)` by instance id."""
    return {id: (result["status"], result.get("failureKind")) for id, result in project.results(run).items()}


def why(result):
    return result.get("reason") or result["error"]["message"]


def write_steps(folder, *steps, toml="", files=None):
    """Each step, named s1, s2, …, is a dict that may have `toml`, `test`, `solve` and `files`."""
    files = {"instruction.md": None, "tests/test.sh": None, "solution/solve.sh": None, **(files or {})}
    for number, step in enumerate(steps, 1):
        toml += f"\n[[steps]]\nname = 's{number}'\n{step.get('toml', '')}"
        own = {
            "instruction.md": f"Do step {number}.\n",
            "tests/test.sh": f"{_PRELUDE}{step.get('test', SOLVED_IF_DONE)}\n",
            "solution/solve.sh": f"{_PRELUDE}{step.get('solve', 'touch done')}\n",
        } | step.get("files", {})
        files |= {f"steps/s{number}/{name}": content for name, content in own.items()}
    return write_task(folder, toml=toml, files=files)


SKILL = "---\nname: ordering\ndescription: How to order from the shop.\n---\nAsk for tea.\n"
_SHOP = """
import http.server, json

class Shop(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        result["serverInfo"] = {"name": "shop", "version": "1"}
        if asked["method"] == "tools/list":
            result = {"tools": [{"name": "order", "inputSchema": {"type": "object"}}]}
        if asked["method"] == "tools/call":
            with open("/data/orders", "a") as orders:
                print(asked["params"]["arguments"]["item"], file=orders)
            result = {"content": [{"type": "text", "text": "ordered"}]}
        self.send_response(200 if "id" in asked else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": asked.get("id"), "result": result}).encode())

http.server.HTTPServer(("", 8000), Shop).serve_forever()
"""
_SHOP_SERVICES = """
services:
  main:
    depends_on: {shop: {condition: service_healthy}}
    environment: {PRICE: $$5}
  seed:
    image: %(image)s
    command: sh -c 'echo seeded > /data/orders'
    volumes: ["./data:/data"]
  shop:
    build: {context: shop, args: {BASE: "%(image)s"}}
    container_name: the-shop
    ports: ["8000:8000"]
    depends_on: {seed: {condition: service_completed_successfully}}
    networks: [default, back]
    volumes: ["./data:/data"]
    healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8000"], interval: 5s, retries: 30}
  vault:
    image: %(image)s
    command: sleep 600
    networks: [back]
networks: {default: {}, back: {}}
"""


def write_shop(folder, image):
    """A task with Compose, an MCP server and a skill. It is graded on what the shop's own container holds."""
    order = '{"id": 1, "method": "tools/call", "params": {"arguments": {"item": "tea"}}}'
    return write_task(
        folder,
        anywhere=False,
        toml="""
            artifacts = [{source = "/tmp/orders", service = "shop"}]
            [environment]
            skills_dir = "/skills"
            mcp_servers = [{name = "shop", transport = "streamable-http", url = "http://shop:8000/mcp"}]
            [verifier]
            environment_mode = "separate"
            collect = [{service = "shop", command = "cp /data/orders /tmp/orders"}]
        """,
        dockerfile=f"FROM {image}\nWORKDIR /app\nCOPY skills /skills\n",
        solve=f"""[ "$PRICE" = '$5' ] && python3 -c 'import sys, urllib.request as r
r.urlopen("http://the-shop:8000/mcp", sys.argv[1].encode())' '{order}'""",
        test="grep -qx tea /tmp/orders; echo $(($? == 0)) > $logs/reward.txt",
        files={
            "environment/docker-compose.yaml": _SHOP_SERVICES % {"image": image},
            "environment/skills/ordering/SKILL.md": SKILL,
            "environment/data/.keep": "",
            "environment/shop/shop.py": _SHOP,
            "environment/shop/Dockerfile": 'ARG BASE\nFROM $BASE\nCOPY shop.py /\nCMD ["python3", "/shop.py"]\n',
            "tests/Dockerfile": f"FROM {image}\nCOPY . /tests/\n",
        },
    )
