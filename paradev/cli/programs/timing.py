from paradev.cli.bench_ranks import WORLD, contest, report, size_name  # noqa  # SHIM
