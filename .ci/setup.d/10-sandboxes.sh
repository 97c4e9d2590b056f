# bubblewrap, podman and two base images. No image registry is needed: the images come from debootstrap.
apt_install iproute2 bubblewrap podman buildah crun debootstrap

build_base_images() (
    set -euo pipefail
    images="$KBENCH_TEST_TOOLS/images-1" # raise the number, also in tests/support/containers.py, to rebuild
    [ -e "$images/ready" ] && exit
    rm -rf "$images"
    mkdir -p "$images"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    root="$work/root"

    unshare --mount debootstrap --variant=minbase --include=ca-certificates,procps,git bookworm "$root" \
        >"$work/log" || { tail "$work/log"; exit 1; }
    # Whatever this machine needs to trust its package mirrors, the images need too.
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"

    in_store() {
        unshare --mount podman --root "$images/store" --runroot "$work/run" --tmpdir "$work/tmp" \
            --storage-driver overlay --cgroup-manager cgroupfs --events-backend none "$@"
    }
    import_as() {
        rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/usr/share/{doc,man,locale}/*
        tar -C "$root" -cf "$work/root.tar" .
        in_store import --quiet --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
            --change 'ENV LANG=C.UTF-8' --change 'ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt' \
            "$work/root.tar" "$1" >/dev/null
    }
    import_as localhost/kbench-test-bare:latest

    chroot "$root" sh -c 'apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes \
        --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
        python3 python-is-python3 python3-pip python3-venv python3-pytest' >"$work/log" 2>&1 ||
        { tail "$work/log"; exit 1; }
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
    rm -f "$root"/usr/lib/python3*/EXTERNALLY-MANAGED # as in the official Python images
    import_as localhost/kbench-test-python:latest
    in_store tag localhost/kbench-test-python:latest docker.io/library/python:3.13-slim-bookworm
    touch "$images/ready"
)
build_base_images
