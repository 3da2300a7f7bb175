#!/bin/sh
# Asks a running server over HTTP. Usage: curl.sh [HOST:PORT]
set -eu
model="http://${1:-127.0.0.1:8000}/v2/models/llm"

echo "One whole answer:"
curl -sS --fail-with-body "$model/generate" -d '{
  "text_input": "The capital of France is",
  "parameters": {"max_tokens": 16, "temperature": 0}
}'

# A list, such as "stop", has to travel inside the sampling_parameters string.
printf '\n\nA stream of server-sent events:\n'
curl -sS --fail-with-body --no-buffer "$model/generate_stream" -d '{
  "text_input": "Counting: one, two, three,",
  "stream": true,
  "return_finish_reason": true,
  "sampling_parameters": "{\"max_tokens\": 16, \"temperature\": 0, \"stop\": [\"seven\"]}"
}'
