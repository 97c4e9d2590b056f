# Docker's client, which the tests point at podman's API, and a registry for loopback. Neither starts a service.
if [ ! -x "$KBENCH_TEST_TOOLS/docker-cli/bin/docker" ]; then
    micromamba create --quiet --yes --prefix "$KBENCH_TEST_TOOLS/docker-cli" -c conda-forge 'docker-cli=28'
fi
if [ ! -x "$KBENCH_TEST_TOOLS/registry/usr/bin/docker-registry" ]; then
    (
        flock 9
        cd "$(mktemp -d)"
        apt-get update -qq
        apt-get download -qq docker-registry
        dpkg --extract docker-registry_*.deb "$KBENCH_TEST_TOOLS/registry"
    ) 9>"$KBENCH_TEST_TOOLS/apt.lock"
fi
