# What a real Node agent uses: the OpenAI SDK, and OpenTelemetry's exporter.
npm_install node-agent openai@6 @opentelemetry/api@1 @opentelemetry/sdk-trace-base@2 @opentelemetry/exporter-trace-otlp-http@0
