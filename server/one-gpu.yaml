# vLLM's own settings for one GPU:
#
#   dipmark serve --config dipmark.toml --vllm-config server/one-gpu.yaml
#
# Start it with `dipmark serve`, which refuses to run without a key config. Plain `vllm serve` would
# start and mark nothing.
model: Qwen/Qwen3-8B
max-model-len: 32768
max-num-seqs: 256
reasoning-parser: qwen3
worker-cls: dipmark_vllm.plugin.worker.Worker  # naming it rules out the fallback to the CPU
