"""Compiles a stretch of a network into convolutions and the fewest passes between them. It knows no framework.

operators/   build `values` from `Variable`s, and leave the rules that `autodiff` follows
epilogues    what a convolution does to its result before storing it
storage      which other values go through memory, and which of them the backward pass gets
placement    where in memory: channels-last, inside a concatenation, or in the caller's result
lowering     the problems that compute the stored values, in order
tasks        their schedules, with the work on weights gathered into a few launches
executable   allocates, launches and frees
compiled     all of that, for a forward pass and its backward passes
"""
