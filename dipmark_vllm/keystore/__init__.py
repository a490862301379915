"""Making and changing a key config. Reading one is `config.py`'s job."""

from dipmark_vllm.keystore.edits import NewKey, activate_key, add_keys, create_config, retire_key

__all__ = ["NewKey", "activate_key", "add_keys", "create_config", "retire_key"]
