"""Counts what a step would cost on a Mac's GPU, on any machine. See docs/metal-meter.md.

The keys of `--json` are for the 0.6B model on an M4 Max, unless they say otherwise:

    step_speedup              mlx-lm-lora's modelled step over pmetal's, on-policy
    step_speedup_partial      the same with --partial-rollouts
    step_speedup_partial_m4   that on an M4
    decode_launches           of a decode pass of 32 sequences
    decode_host_ratio         the host time of all of `Engine.step`, over that of mlx-lm's model and
                              sampler alone, both measured in this run
    optimiser_launches        of one update
    models                    these keys for each model, with each part's cost on each chip
                              (`modelled`) and a Mac's seconds (`measured`)
    modelled_over_published   the check against the speeds that mlx-lm publishes

What a kernel reads twice is taken to come from the cache. So a prompt's KV is read once for its
group, and splitting attention over threadgroups earns nothing here but costs a launch.
"""

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
