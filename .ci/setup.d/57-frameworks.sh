# Agent frameworks. They pin SDK releases of their own, so they stay out of the tests' environment.
frameworks="$KBENCH_TEST_TOOLS/frameworks"
framework_packages="openai-agents pydantic-ai-slim[openai] langchain langchain-openai langgraph"
if [ "$(cat "$frameworks/installed" 2>/dev/null)" != "$framework_packages" ]; then
    rm -rf "$frameworks"
    # shellcheck disable=SC2086
    (set -f; pip install --quiet --target "$frameworks" $framework_packages)
    echo "$framework_packages" >"$frameworks/installed"
fi

ai_sdk="$KBENCH_TEST_TOOLS/ai-sdk"
ai_sdk_packages="ai @ai-sdk/openai @ai-sdk/anthropic zod"
if [ "$(cat "$ai_sdk/installed" 2>/dev/null)" != "$ai_sdk_packages" ]; then
    mkdir -p "$ai_sdk"
    # shellcheck disable=SC2086
    npm install --prefix "$ai_sdk" --no-audit --no-fund --loglevel=error $ai_sdk_packages
    echo "$ai_sdk_packages" >"$ai_sdk/installed"
fi
