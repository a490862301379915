# vLLM's own settings for one model over four GPUs. Every rank reads the key config and draws the same token.
#
#   dipmark serve --config dipmark.toml --vllm-config server/tensor-parallel.yaml
#
# Start it with `dipmark serve`, which refuses to run without a key config. Plain `vllm serve` would
# start and mark nothing.
model: Qwen/Qwen3-32B
tensor-parallel-size: 4
max-model-len: 32768
max-num-seqs: 256
reasoning-parser: qwen3
worker-cls: dipmark_vllm.plugin.worker.Worker  # naming it rules out the fallback to the CPU
