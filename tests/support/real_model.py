"""A real small model behind llama.cpp, and the real LiteLLM proxy. scripts/real-model installs them."""

import contextlib
import json
import socket
import subprocess
import time

import httpx

from tests.support.outside import TOOLS, unavailable

KEY = "sk-not-a-real-key-0000"
CONTEXT_TOKENS = 4096


def llama_server(folder):
    """Gives its address. The model tests the wire and never quality."""
    options = ["--ctx-size", CONTEXT_TOKENS, "--parallel", 1, "--threads", 1, "--seed", 1, "--jinja"]
    argv = [TOOLS / "llama.cpp/bin/llama-server", "--model", TOOLS / "small-model/model.gguf", *options]
    return _serving(argv, folder, "/health")


def litellm_proxy(folder, models):
    """Gives its address. `models` has the `litellm_params` of each name."""
    config = {
        "model_list": [{"model_name": name, "litellm_params": params} for name, params in models.items()],
        "general_settings": {"master_key": KEY},
        "router_settings": {"num_retries": 0},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    return _serving([TOOLS / "litellm/bin/litellm", "--config", "litellm.yaml"], folder, "/health/liveliness")


@contextlib.contextmanager
def _serving(argv, folder, health):
    if not argv[0].exists():
        unavailable(f"{argv[0].name} is not installed: run scripts/real-model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", folder / f"{argv[0].name}.log"
    argv = [*map(str, argv), "--host", "127.0.0.1", "--port", str(port)]
    env = {"HOME": str(folder), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    with log.open("wb") as out, subprocess.Popen(argv, cwd=folder, env=env, stdout=out, stderr=out) as server:
        try:
            deadline = time.monotonic() + 300
            while not _answers(url + health):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
