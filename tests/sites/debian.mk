# Debian's OpenSSH, Slurm and Open MPI, with whatever they need that this machine lacks. They are
# unpacked and not installed, so that no daemon starts. cluster.py lays them over /usr and /etc.

DEBIAN_PACKAGES := openssh-client openssh-server slurm-wlm munge openmpi-bin libpmix-dev
# With lists of its own, apt works on a new machine and changes nothing there.
APT = apt-get -qq -o Dir::State::Lists=$(abspath $(@D))/lists -o Dir::Cache=$(abspath $(@D))/cache \
	-o Debug::NoLocking=true -o APT::Sandbox::User=root

sites: $(SITES)/debian/installed

$(SITES)/debian/installed: tests/sites/debian.mk | sites-folder
	rm -rf $(@D) && mkdir -p $(@D)/lists/partial $(@D)/cache/archives/partial $(@D)/root/usr/lib
	$(APT) update
	$(APT) install --download-only --reinstall --no-install-recommends $(DEBIAN_PACKAGES)
	for package in $(@D)/cache/archives/*.deb; do dpkg -x $$package $(@D)/root || exit; done
	cp -a $(@D)/root/lib/. $(@D)/root/usr/lib
	cd $(@D)/root/usr/sbin && for daemon in *-wlm; do ln -s $$daemon $${daemon%-wlm}; done
	rm -r $(@D)/lists $(@D)/cache
	touch $@
