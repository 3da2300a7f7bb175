"""GPU kernels in OpenAI's Triton language, which has nothing to do with Triton Inference Server.

The compiler makes a new variant of a kernel for each alignment of a pointer, and for integers that are one
or a multiple of 16. A request would wait while the variant compiles. So `do_not_specialize` lists the
arguments that change from step to step.
"""
