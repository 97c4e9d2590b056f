# PROGRAM OUT [STDLIB]: copies an interpreter into OUT with its loader and libraries, so that it runs in any image.
set -eu
program=$1 out=$2 stdlib=${3:-}
case $program in
python3) stdlib=$(python3 -c 'import os; print(os.path.dirname(os.__file__))') program=$(command -v python3) ;;
node) program=$(command -v node) ;;
esac

mkdir -p "$out/libexec" "$out/libs"
cp -L "$program" "$out/libexec/program"
set -- "$program"
if [ "$stdlib" ]; then
    copy="$out/$(basename "$(dirname "$stdlib")")/$(basename "$stdlib")"
    mkdir -p "$copy"
    tar -C "$stdlib" -chf - --exclude=site-packages --exclude=dist-packages --exclude=test --exclude='config-*' \
        --exclude=idlelib --exclude='*.opt-?.pyc' --exclude='sitecustomize*' . | tar -C "$copy" -xf -
    set -- "$@" "$stdlib"/lib-dynload/*.so
fi

ldd "$@" 2>/dev/null | sed -n 's|^[[:space:]].*[[:space:]]\(/.*\) (0x.*|\1|p; s|^[[:space:]]\(/[^ ]*\) (0x.*|\1|p' |
    sort -u | while IFS= read -r library; do
    cp -Lf "$library" "$out/libs/"
    case ${library##*/} in
    ld-*) cp -Lf "$library" "$out/libexec/loader" ;;
    # glibc loads these by itself, and so do the programs that were linked before it took them in.
    # Wheels and Node's addons take the last two for granted.
    libc.so.6) for part in nss_files.so.2 nss_dns.so.2 resolv.so.2 pthread.so.0 dl.so.2 rt.so.1 util.so.1 gcc_s.so.1 stdc++.so.6; do
        [ ! -e "${library%/*}/lib$part" ] || cp -Lf "${library%/*}/lib$part" "$out/libs/"
    done ;;
    esac
done
chmod -R a+rX,u+w "$out"
