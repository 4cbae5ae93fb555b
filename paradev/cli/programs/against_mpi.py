from paradev.cli.bench_ranks import all_reduce, values  # noqa  # SHIM
