# Agent frameworks. They pin SDK releases of their own, so they stay out of the tests' environment.
# A newer pydantic-ai may word its requests otherwise: then run examples/support/record.py.
frameworks="$KBENCH_TEST_TOOLS/frameworks"
framework_packages="openai-agents==0.28.* pydantic-ai-slim[openai]==2.82.* langchain-openai==1.8.* langgraph==1.3.*"
if [ "$(cat "$frameworks/installed" 2>/dev/null)" != "$framework_packages" ]; then
    rm -rf "$frameworks"
    # shellcheck disable=SC2086
    (set -f; pip install --quiet --target "$frameworks" $framework_packages)
    echo "$framework_packages" >"$frameworks/installed"
fi

npm_install ai-sdk ai@6 @ai-sdk/openai@3 @ai-sdk/anthropic@3 zod@4
