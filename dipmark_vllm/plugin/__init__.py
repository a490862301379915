"""All that runs inside vLLM. The files at this level hold the names that vLLM loads.

deciding        what becomes of a request
front           what runs in the API process
engine          what runs in the workers
vllm_internals  all that these use of vLLM beyond its interface
"""
