"""Compiles each kernel for sm_90 as `TritonDrawer` launches it. It needs no GPU, and no TRITON_INTERPRET."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from dipmark_vllm.draw.triton_drawer import TritonDrawer
from dipmark_vllm.scheme import Request, Sampling, Watermark
from tests.support import SECRET

compiled = {}


def compile_instead(kernel, *arguments, grid, warmup, **options):
    signature, constants, attributes = {}, {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        signature[parameter.name] = "constexpr" if parameter.is_constexpr else mangle_type(value)
        if parameter.is_constexpr:
            constants[parameter.name] = value
        elif not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment):
            attributes[(parameter.num,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    compiled[kernel.__name__] = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    print(kernel.__name__, len(compiled[kernel.__name__].asm["cubin"]))


if __name__ == "__main__":
    JITFunction.run = compile_instead
    vocab = int(sys.argv[1])
    drawer = TritonDrawer(torch.zeros(2, 64, dtype=torch.int32), vocab, rows_per_request=4)
    drawer.admit(0, Request(Watermark(bytes.fromhex(SECRET)), Sampling(), 0, 0))
    drawer.flush()
    wide, narrow = torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int32)
    drawn = drawer.draw(torch.zeros(2, vocab, dtype=torch.bfloat16), wide, wide, narrow, narrow)
    drawer.force(torch.zeros(2, vocab), drawn)
