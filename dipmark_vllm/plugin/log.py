"""The plugin's logger. It is under vLLM's name, so that vLLM's log settings apply."""

from vllm.logger import init_logger

logger = init_logger("vllm.dipmark")
