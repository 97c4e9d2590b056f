# Process 1 of a container. It evaluates one request a line, answers each with the line in $reply, and ends
# the container when its input does. Nothing inside can signal process 1, and after `prepare` it uses only the
# shell's own commands, so an agent cannot replace anything that it depends on.
[ "$$" = 1 ] || { echo "the container has no process namespace of its own" >&2; exit 1; }
exec 8<&0 9>&1 </dev/null >/dev/null 2>&1
trap '' HUP INT PIPE QUIT TERM
nl='
'

# WORKDIR FOLDER...
prepare() {
    workdir=$1
    shift
    for folder; do
        case "$workdir/" in "$folder"/*) ;; *) [ ! -e "$folder" ] || rm -rf -- "$folder" ;; esac
    done
    [ -d "$workdir" ] || set -- "$workdir" "$@"
    [ $# = 0 ] || { mkdir -p -- "$@" && chmod 777 -- "$@"; } || reply=failed
}

# FILE: the kernel's boot id, if FILE is there
kernel() { [ -e "$1" ] && read -r reply </proc/sys/kernel/random/boot_id; }

# NAME or UID
home() {
    while IFS=: read -r name _ uid _ _ folder _; do
        case "$1" in "$name" | "$uid") reply=$folder && return ;; esac
    done </etc/passwd
}

# PATH PARENT...
kind() {
    if [ -L "$1" ]; then reply=link; elif [ -d "$1" ]; then reply=folder; elif [ -f "$1" ]; then reply=file
    elif [ -e "$1" ]; then reply=special; else reply=missing; fi
    shift
    for parent; do [ ! -L "$parent" ] || reply="$reply below-link"; done
}

# TYPE:PATH...: the positions of the paths where something else stands than a file, a folder or a way to a folder
in_the_way() {
    position=0
    for entry; do
        path=${entry#*:}
        case $entry in
        file:*) [ -d "$path" ] && [ ! -L "$path" ] ;;
        folder:*) [ -L "$path" ] || { [ -e "$path" ] && [ ! -d "$path" ]; } ;;
        way:*) [ ! -d "$path" ] && { [ -e "$path" ] || [ -L "$path" ]; } ;;
        esac && reply="$reply $position"
        position=$((position + 1))
    done
}

oom_kills() {
    for file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
        [ ! -r "$file" ] || while read -r name count; do [ "$name" != oom_kill ] || reply=$count; done <"$file"
    done
}

processes() { for process in /proc/[0-9]*; do reply="$reply ${process#/proc/}"; done; }

# PID: sets $parent, $session and $ignored, and fails if the process is dead
alive() {
    status=
    while IFS= read -r part; do status=$status$part; done <"/proc/$1/stat"
    set -- ${status##*") "}
    parent=${2:-} session=${4:-} ignored=${31:-0}
    [ "${1:-Z}" != Z ]
}

# The processes that have lost their parent, or show what `setsid`, `nohup` or a shell's `&` does to a process
services() {
    for process in /proc/[0-9]*; do
        alive "${process#/proc/}" && [ "$parent" != 0 ] || continue
        above=/proc/$parent own_session=$session own_ignored=$ignored
        if [ "$parent" = 1 ] || ! alive "$parent" || [ "$session" != "$own_session" ] ||
            [ $((own_ignored & ~ignored & 3)) != 0 ] || {
            [ "$process/fd/0" -ef /dev/null ] && [ ! "$above/fd/0" -ef /dev/null ] &&
                [ ! "$process/fd/1" -ef "$above/fd/1" ] && [ ! -p "$process/fd/1" ] && [ ! -S "$process/fd/1" ]
        }; then reply="$reply ${process#/proc/}"; fi
    done
}

# PID...: kills every process but these and their descendants. A stopped process can neither write nor fork.
kill_all_but() {
    kill -s STOP -- -1
    spared=" $* "
    more=yes
    while [ "$more" ]; do
        more= doomed=
        for process in /proc/[0-9]*; do
            pid=${process#/proc/}
            case " 1$spared" in *" $pid "*) continue ;; esac
            alive "$pid"
            [ "$parent" != 1 ] || parent=none
            case $spared in *" $parent "*) spared="$spared$pid " more=yes ;; *) doomed="$doomed $pid" ;; esac
        done
    done
    kill -s KILL $doomed
    kill -s CONT -- -1
    looks=0
    for pid in $doomed; do
        while [ $((looks += 1)) -lt 2000 ] && alive "$pid"; do :; done
    done
}

while IFS= read -r request <&8; do
    reply=
    eval "$request"
    printf '%s\n' "$reply" >&9
    jobs # makes dash reap the orphans that it has inherited
done
exit 0
