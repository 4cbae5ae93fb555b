"""Results that are right by the rules, and that a user could misread."""

import types

import numpy as np
import pytest

import paradev

pytestmark = [pytest.mark.job, pytest.mark.slow]


def big_sums():
    """Workers cannot import this module, and a local function is sent whole."""

    def run(device):
        import logging.handlers

        handler = logging.handlers.BufferingHandler(100)
        logging.getLogger("paradev").addHandler(handler)
        safe = device.all_reduce([2**62 - 1, np.int64(2**62)])[0], device.all_reduce(2**31, "prod")
        quiet = not handler.buffer
        for _ in range(2):
            device.all_reduce({"count": 2**62}), device.all_reduce(2**32, "prod")
        exact = sum(device.all_gather(2**70 + device.rank, parts=True))
        warned = [record.getMessage() for record in handler.buffer]
        return types.SimpleNamespace(safe=safe, quiet=quiet, exact=exact, warned=warned)

    return run


def test_shapes_attributes_variables_and_big_integers(caplog):
    rate = 2
    paradev.register_op("scale_by_variable")(lambda x: x * rate)
    paradev.register_op("scale_by_options")(lambda x, *, options: x * options.by)
    with paradev.spawn(2, timeout=60) as device:
        x = device.shard(np.ones(9))
        assert repr(x) == "ParallelTensor(dtype=float64, on 2 ranks, shapes (5,), (4,))"
        wide = x[:, None] * np.ones(3)
        device.sync()
        while "pending" in (shown := repr(wide)):
            device.sync()
        assert shown.endswith("on 2 ranks, shapes (5, 3), (4, 3))")
        broken = x.reshape(7)
        assert "shapes" not in repr(broken)
        with pytest.raises(paradev.InvalidArgumentError, match="reshape"):
            device.sync()
        assert "failed" in repr(broken)

        options = types.SimpleNamespace(by=2)
        traced = paradev.function(lambda x: device.execute("scale_by_options", x, options=options))
        early = device.start_execute("scale_by_options", x, options=options), traced(x)
        options.by = 3
        results = early[0].join(), early[1], traced(x)
        assert [result.max().item() for result in results] == [2, 2, 3]

        traced = paradev.function(lambda x: device.execute("scale_by_variable", x), name="outer")
        for rate in 2, 2, 3, 4:
            device.execute("scale_by_variable", x), traced(x)
            assert len(caplog.messages) == 2 * (rate != 2)
        assert "rate has changed since the op scale_by_variable was sent" in caplog.messages[0]

        for found in device.unpack(device.run(big_sums())):
            assert (found.safe, found.quiet, found.exact) == ((2**63 - 2, 2**62), True, 2**71 + 1)
            assert [text.split()[2] for text in found.warned] == ["sum", "prod"]
