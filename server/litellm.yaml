# LiteLLM in front of a server that has tenants. docs/gateways.md says how to start it.
#
# Each tenant has a deployment of its own, which holds that tenant's API key. Do not use
# `trusted_tenant_header` with LiteLLM, because a client can replace that header through `extra_headers`.
model_list:
  - model_name: acme
    litellm_params:
      model: hosted_vllm/Qwen/Qwen3-8B
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/ACME_API_KEY  # from `dipmark tenants add acme`
  - model_name: bolt
    litellm_params:
      model: hosted_vllm/Qwen/Qwen3-8B
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/BOLT_API_KEY
  # For the canary, so that its requests are not counted as acme's own.
  - model_name: acme-probe
    litellm_params:
      model: hosted_vllm/Qwen/Qwen3-8B
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/ACME_PROBE_KEY  # from `dipmark tenants probe acme`

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
