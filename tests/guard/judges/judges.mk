# What others wrote for mpi4py, which the tests in this folder run under the guard: the test suite of
# the installed mpi4py, and two libraries. pylops-mpi installs packages named `tests` and `docs`, so
# they stay out of the venv, and take only numpy, scipy, matplotlib and mpi4py from it.

JUDGES := build/judges
JUDGE_LIBRARIES := pylops-mpi==0.8.0 pylops==2.9.0 pyproximal==0.13.0 \
	emcee==3.1.6 schwimmbad==0.4.2 dill==0.4.1 multiprocess==0.70.19
MPI4PY_VERSION = $$($(BIN)/python -c "import mpi4py; print(mpi4py.__version__)")

.PHONY: judges
judges: $(JUDGES)/installed

$(JUDGES)/installed: $(VENV)/installed tests/guard/judges/judges.mk
	rm -rf $(@D)
	$(BIN)/pip download --quiet --no-deps --no-build-isolation --no-binary mpi4py --dest $(@D) \
		mpi4py==$(MPI4PY_VERSION)
	tar --extract --no-same-owner --directory $(@D) --file $(@D)/mpi4py-*.tar.gz
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D)/libraries $(JUDGE_LIBRARIES)
	touch $@
