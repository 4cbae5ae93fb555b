"""Everyday numpy expressions, each compared with numpy on data that differs by rank.

Run as a script under a launcher, it tries them on every rank, and then under `control`.
"""

import numpy as np
import scipy.special

import paradev

# v and w are vectors whose length differs by rank, as does the number of rows in m. i has small
# integers, b booleans and z complex numbers. s is positive definite, and p lies between 0 and 1.
EXPRESSIONS = """
    v + w * 2 - 1; v @ w; np.exp(-v**2); np.where(v > 0, v, 0); v.mean(); m.sum(axis=0); m.T @ m
    v[v > 0]; m[:, 1:]; np.sort(v); np.argsort(v); np.clip(v, -1, 1); np.cumsum(v); np.diff(v)
    np.concatenate([v, w]); np.stack([v, w]); m.reshape(-1); np.linalg.norm(v); np.linalg.inv(s)
    np.linalg.solve(s, m[0]); np.einsum("ij,ik->jk", m, m); np.round(v, 1); m.std(axis=1)
    np.outer(v, w); np.tile(v, 2); np.isclose(v, w); np.vstack([m, m]); np.trace(s); abs(z)
    np.median(v); np.median(m, axis=0); np.percentile(v, [25, 75]); np.quantile(v, 0.9)
    np.average(v, weights=p); np.nanmean(m, axis=1); np.nansum(v); np.nanmax(v); np.nanstd(v)
    np.nanargmax(v); np.nanmedian(v); np.cov(v, w); np.corrcoef(m.T); np.cumprod(p)
    np.histogram(v, bins=4); np.histogram2d(v, w, bins=2); np.bincount(i); np.digitize(v, [0, 1])
    np.unique(i); np.unique(i, return_counts=True); np.unique_inverse(i); np.isin(i, [1, 2])
    np.intersect1d(i, i + 1); np.union1d(i, [9]); np.setdiff1d(i, [0]); np.nonzero(m > 0)
    np.where(b); np.argwhere(m > 0); np.flatnonzero(b); np.searchsorted(np.sort(v), w)
    np.partition(v, 2); np.argpartition(v, 2); np.lexsort((v, i)); np.unravel_index(i, (2, 3))
    np.extract(b, v); np.compress(b, v); np.select([v > 1, v < 0], [v, w], 5.0)
    np.choose(i % 2, [v, w]); np.delete(v, 1); np.insert(v, 1, 9.0); np.resize(v, (2, 7))
    np.trim_zeros(i); np.flipud(m); np.fliplr(m); np.rot90(m); np.dstack([v, w])
    np.block([[s, s], [s, -s]]); np.hsplit(m, 3); np.atleast_3d(v); np.meshgrid(v, w)
    np.broadcast_arrays(m, m[0]); np.diagflat(v); np.vander(v, 3); np.kron(s, s)
    np.cross(m, m[0]); np.convolve(v, [1, 2, 1], "same"); np.correlate(v, w, "full")
    np.interp(p, [0, 0.5, 1], m[0]); np.gradient(v); np.gradient(m); np.trapezoid(v, p)
    np.ediff1d(v); np.polyfit(v, w, 2); np.polyval(m[0], v); np.polyder(v); np.sinc(v); np.i0(v)
    np.linspace(v[0], v[1], 5); np.trunc(3 * v); np.angle(z); np.real(z); np.imag(z); np.isreal(z)
    np.iscomplexobj(z); np.isposinf(v); np.packbits(b); np.empty_like(s).shape
    np.lib.stride_tricks.sliding_window_view(v, 3); np.triu_indices_from(s); np.emath.sqrt(v)
    np.cbrt(v); np.deg2rad(v); np.degrees(v); np.fmod(v, 0.7); np.fmax(v, w); np.copysign(v, w)
    np.heaviside(v, 0.5); np.float_power(p, v); np.signbit(v); np.gcd(i, 4); np.lcm(i, 6)
    np.logaddexp2(v, w); np.ldexp(v, i); np.nextafter(v, w); np.modf(v); np.frexp(v)
    np.divmod(i, 3); np.cbrt(v.astype("f4")) * 2; np.fmin(m, np.arange(3.0)); np.matvec(m, m[0])
    np.add.reduce(m); np.multiply.reduce(m, axis=1); np.maximum.accumulate(v)
    np.subtract.outer(v, w)
    np.logical_or.reduce(b); np.add.reduceat(v, [0, 2]); np.logaddexp.accumulate(v)
    np.linalg.eigh(s); np.linalg.eigvalsh(s); np.linalg.eig(s).eigenvalues; np.linalg.cholesky(s)
    np.linalg.svd(m, full_matrices=False); np.linalg.qr(m); np.linalg.pinv(m); np.linalg.cond(s)
    np.linalg.lstsq(m, v); np.linalg.matrix_rank(m); np.linalg.matrix_power(s, 3)
    np.linalg.norm(m, 2); np.linalg.multi_dot([m, s, s]); np.linalg.vector_norm(m, axis=1)
    np.fft.fft(v); np.fft.ifft(z); np.fft.irfft(np.fft.rfft(v)); np.fft.fft2(m); np.fft.fftshift(v)
    special.erf(v); special.expit(v); special.gammaln(p); special.xlogy(p, p); special.jv(1, v)
    special.ndtri(p); special.airy(v); special.beta(p, 2)
    z.real; z.imag; v.real; v.imag; z.conjugate(); p.cumprod(); i.nonzero(); v.argpartition(1)
    np.sort(v).searchsorted(0); m.compress(b, axis=0); (i % 2).choose([v, w]); v.view(np.int64)
    i.byteswap(); m.flat[4]; m.itemsize; s.nbytes; m.flatten("F"); v.astype("f4", copy=False)
    v.astype(int, casting="unsafe"); m.reshape(3, -1, order="F"); v.sum(where=b); v.max(initial=9)
    np.pad(v, 1, constant_values=7); np.pad(v, 2, "linear_ramp"); np.diff(v, prepend=0)
    np.take(v, [1, 99], mode="clip"); np.zeros_like(v, shape=2); np.nan_to_num(z)
    np.hstack([v, w], dtype="f4"); np.ones(2, like=v); np.array_equiv(v, v)
    np.apply_along_axis(lambda row: row.max() - row.min(), 1, m); np.piecewise(v, [b], [np.sin, 3])
    np.array2string(i[:0]); np.min_scalar_type(i.max()); np.unstack(s)
"""
EXPRESSIONS = [each.strip() for line in EXPRESSIONS.split("\n")[1:-1] for each in line.split(";")]
# A graph holds no function of the user's.
NOT_IN_A_GRAPH = ("np.apply_along_axis", "np.piecewise", "np.min_scalar_type")


def data_of(rank):
    rng, length = np.random.default_rng(rank), 5 + rank
    v, w = rng.normal(size=(2, length))
    m, i = rng.normal(size=(length, 3)), rng.integers(0, 5, length)
    b = np.arange(length) % 3 != rank % 3
    p = rng.uniform(0.1, 0.9, length)
    return {"v": v, "w": w, "m": m, "i": i, "b": b, "p": p, "z": v + 1j * w, "s": m.T @ m}


def evaluate(expression, data):
    return eval(expression, {"np": np, "special": scipy.special, **data})


def compare(device, found, everyones):
    expected = everyones[0]
    if isinstance(expected, np.ndarray | np.generic):
        for component, expected in zip(device.unpack(found), everyones, strict=True):
            assert component.dtype == expected.dtype
            np.testing.assert_allclose(component * 1, expected * 1, rtol=1e-12, strict=True)
    elif isinstance(expected, tuple | list):
        assert type(found) is type(expected)
        for item, *items in zip(found, *everyones, strict=True):
            compare(device, item, items)
    else:
        assert (type(found), found) == (type(expected), expected)


def failures(device, *, is_traced=False):
    everyones, found = [data_of(rank) for rank in range(device.size)], {}
    run, data = paradev.function(evaluate) if is_traced else evaluate, device.pack(everyones)
    for expression in EXPRESSIONS:
        if not (is_traced and expression.startswith(NOT_IN_A_GRAPH)):
            try:
                expected = [evaluate(expression, each) for each in everyones]
                compare(device, run(expression, data), expected)
            except Exception as error:
                found[expression] = repr(error)[:300]
    return found


if __name__ == "__main__":
    with paradev.ParallelDevice(timeout=60, streaming=False) as everyone:
        print(failures(everyone))
    paradev.control(lambda own: print(failures(own), failures(own, is_traced=True)), timeout=60)
