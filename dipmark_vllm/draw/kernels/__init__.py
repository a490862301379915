"""The draw of `scheme/` in Triton: four launches, no host sync, no sort, and no vLLM.

summary     one read of the logits: the peak and the mass of every chunk of 32 tokens; and beside it
            the history: each row's texture key, and whether the reply has had it before
nucleus     the cut that min-p, top-k and top-p make, searched in the few chunks that can hold it
particles   the survivors, or an unbiased sample of them where there are over 256
reweight    the particles' keyed values, the scheme's reweight, and the draw
"""
