healthCheckTimeout: 200
globalTTL: 600
macros:
  llama: >
    /opt/llama-server-b9222 --port ${PORT}
  context: 4096
  usual: --ctx-size ${context}
models:
  big:
    macros: {context: 8192}
    cmd: |
      # It's the large one.
      ${llama} \
      --model ${env.HOME}/big.gguf
      ${usual} --chat-template-kwargs '{"a": "$b; c"}'
    env: [CUDA_VISIBLE_DEVICES=1]
    ttl: 300
  "org/small:q4":
    cmd: ${llama} --model /models/small.gguf ${usual}
    env: [CUDA_VISIBLE_DEVICES=1]
    aliases: [tiny]
    ttl: 0
  chat:
    cmd: |
      docker run --rm --name ${MODEL_ID} --gpus device=0 -p ${PORT}:8000
      vllm/vllm-openai:v0.25.0 --model org/chat --served-model-name ${MODEL_ID}
    cmdStop: docker stop ${MODEL_ID}
