"""emcee fits a line, with schwimmbad's pool of MPI workers. Rank 0 prints the chain."""

import json

import emcee
import numpy as np
from schwimmbad import MPIPool

random = np.random.default_rng(0)
x = np.linspace(0, 1, 30)
y = 2 * x - 1 + random.normal(scale=0.1, size=x.size)


def log_probability(line):
    return -0.5 * np.sum(((y - np.polyval(line, x)) / 0.1) ** 2)


with MPIPool() as pool:
    sampler = emcee.EnsembleSampler(12, 2, log_probability, pool=pool)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(random.normal(size=(12, 2)), 150)

np.testing.assert_allclose(sampler.get_chain(discard=100).mean((0, 1)), [2, -1], atol=0.2)
print(json.dumps(sampler.get_chain().tolist()))
