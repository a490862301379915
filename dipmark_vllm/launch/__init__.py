"""`dipmark serve`: how vLLM is started, and the stand-ins that let its CUDA wheel run on a CPU."""
