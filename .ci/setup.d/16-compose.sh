# The compose tools of both engines, and what podman's networks need.
apt_install containernetworking-plugins iptables
if [ ! -x "$KBENCH_TEST_TOOLS/podman-compose/bin/podman-compose" ]; then
    python -m venv "$KBENCH_TEST_TOOLS/podman-compose"
    "$KBENCH_TEST_TOOLS/podman-compose/bin/pip" install --quiet 'podman-compose==1.6.*'
fi
if [ ! -d "$KBENCH_TEST_TOOLS/docker-compose" ]; then
    micromamba create --quiet --yes --prefix "$KBENCH_TEST_TOOLS/docker-compose" -c conda-forge docker-compose
fi
