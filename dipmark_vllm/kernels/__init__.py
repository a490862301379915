"""The draw of `scheme/` in Triton: five launches, no host sync, no sort, and no vLLM.

history     each row's texture key, and whether the reply has had it before
summary     one read of the logits: the peak and the mass of every chunk of 32 tokens
nucleus     the cut that min-p, top-k and top-p make, searched in the few chunks that can hold it
particles   the survivors, or an unbiased sample of them where there are over 256, with their h
reweight    the scheme's reweight of the particles, and the draw
"""

from dipmark_vllm.kernels.drawer import TritonDrawer

__all__ = ["TritonDrawer"]
