"""The Triton source. Importing a module here imports Triton, so kernels do it on first use.

Every integer that changes from step to step is listed in `do_not_specialize`, and every pointer
into a step's packed inputs in `do_not_specialize_on_alignment`, or Triton would compile again
while serving.
"""
